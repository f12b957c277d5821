"""Records what the compiler back end did with each convolution. It is apart from it, since Inductor imports slowly."""

from typing import Literal, NamedTuple

from depthwise.text import table_lines


class CompileEntry(NamedTuple):
    """One convolution of a compiled graph."""

    name: str  # the path of its module, or else the place of its call
    status: Literal["fused", "replaced", "left"]
    before: tuple[str, ...] = ()  # the operations that were fused into it, in order
    after: tuple[str, ...] = ()
    reason: str = ""  # why it was left, or why a neighbour was


class CompileReport(tuple[CompileEntry, ...]):
    """A `CompileEntry` for each convolution. It prints as a table."""

    def __str__(self) -> str:
        rows = [
            (
                each.name,
                each.status,
                " > ".join((*each.before, "conv", *each.after)) * (each.status != "left"),
                each.reason,
            )
            for each in self
        ]
        return "\n".join(table_lines(rows))


entries: list[CompileEntry] = []


def compile_report() -> CompileReport:
    """Say what `backend="depthwise"` fused, replaced and left in each graph since `torch.compiler.reset()`."""
    return CompileReport(entries)
