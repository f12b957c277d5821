"""Spreads a tile's prefetches over its steps. Issued all at once, they would stall the loads that feed its sums."""

from collections.abc import Sequence
from typing import NamedTuple

from depthwise.ir import Bool, Builder, Int, Pointer, ceil_div


class Run(NamedTuple):
    """Names so many cache lines, `step` elements apart."""

    pointer: Pointer
    first: Int
    lines: int
    step: int


def prefetch_share(k: Builder, when: Bool, runs: Sequence[Run], turn: Int = 0, turns: int = 1) -> None:
    """Fetch the part of each run that falls to one turn of a loop."""
    with k.when(bool(runs) and when):
        for pointer, first, lines, step in runs:
            share = ceil_div(lines, turns)
            start = k.offset("ahead", pointer, first + turn * (share * step))
            for line in range(share):
                k.prefetch(start, line * step)
