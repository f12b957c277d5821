"""Consoles and progress bars. Results go to stdout, and everything else to stderr."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

Item = TypeVar("Item")

# A file or pipe has no width, and Rich's guess of 80 columns would fold tables.
_UNLIMITED_WIDTH = 1000


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def console() -> Console:
    """Markup is off, since names of files may contain square brackets."""
    result = Console(markup=False, highlight=False, emoji=False)
    if not result.is_terminal:
        result.width = _UNLIMITED_WIDTH
    return result


@contextmanager
def progress(items: Sequence[Item], name: Callable[[Item], str]) -> Iterator[Iterator[Item]]:
    """The items, with a bar that is drawn between them: a drawing thread would disturb timings."""
    stderr = Console(stderr=True, soft_wrap=True)
    bar = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        console=stderr,
        auto_refresh=False,
        transient=True,
        # Lines that are printed meanwhile then appear above the bar.
        redirect_stdout=sys.stdout.isatty(),
        disable=not stderr.is_terminal,
    )
    task = bar.add_task("starting", total=len(items))

    def advancing() -> Iterator[Item]:
        for done, item in enumerate(items):
            bar.update(task, completed=done, description=name(item), refresh=True)
            yield item

    with bar:
        yield advancing()
