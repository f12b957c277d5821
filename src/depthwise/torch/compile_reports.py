"""Records what the compiler back end did with each convolution. It is apart from it, since Inductor imports slowly."""

from typing import Literal, NamedTuple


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
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


entries: list[CompileEntry] = []


def compile_report() -> CompileReport:
    """Say what `backend="depthwise"` fused, replaced and left in each graph since `torch.compiler.reset()`."""
    return CompileReport(entries)
