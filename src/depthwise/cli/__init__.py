"""The `depthwise` command."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from depthwise import __version__
from depthwise.cli import bench, cache, check, devices, explain, export, run, tune
from depthwise.errors import Error

# 1 is a wrong result, and 2 is also what Typer gives to a bad option.
_CANNOT_RUN = 2
# What a shell reports of a program that SIGPIPE ended.
_CLOSED_PIPE = 141

app = typer.Typer(
    help="Fast depthwise convolution for CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(devices.devices)
app.command()(check.check)
app.command()(run.run)
app.command()(export.export)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(explain.explain)
app.add_typer(cache.app, name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"depthwise {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has the locale's encoding, which may lack "µ"
        sys.stdout.reconfigure(errors="replace")
    try:
        _run(arguments)
    except (BrokenPipeError, SystemExit) as stop:
        # Typer and Rich answer a closed pipe by exiting with 1, which here would mean a wrong result.
        if not any(isinstance(each, BrokenPipeError) for each in (stop, stop.__context__)):
            raise
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_CLOSED_PIPE)


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, prog_name="depthwise")
    except (Error, MemoryError) as error:
        print(f"error: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        sys.exit(_CANNOT_RUN)
    finally:
        print(end="", flush=True)
