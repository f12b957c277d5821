"""Divides images of any size among the groups of the `spans` schedule, so that each group's part fits its room."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

from depthwise.ir import Int, ceil_div
from depthwise.problem.layer import Problem

IntT = TypeVar("IntT", int, Int)


class Division(NamedTuple, Generic[IntT]):
    """Says what each group takes of an image. A band is a row of tiles in each phase of the dilation."""

    planes: IntT  # output channels; more than one only if they are whole
    down: IntT  # rows of tiles, in whole bands
    across: IntT  # tiles along a row
    chunks: IntT  # groups along the channels
    strips: IntT  # groups down a plane
    segments: IntT  # groups along a row
    # The elements between staged rows, if those are copied one by one, and otherwise 0.
    x_pitch: IntT
    y_pitch: IntT


# The fields that the kernel divides by.
DIVISORS = ("down", "across", "chunks", "strips", "segments")


def reciprocal(divisor: int) -> int:
    """Return the multiplier that divides any 31-bit number exactly, with the shift that follows it from bit 32 up."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | ceil_div(1 << shift, divisor)


@dataclass(frozen=True)
class Room:
    """Holds the most that one group can take."""

    planes: int
    phases: int  # of the dilation
    tiles: int  # in each phase
    band: int  # a band's rows of outputs
    columns: int  # a tile's
    x: int  # staged elements
    y: int
    vector: int  # elements in each copy


def _even(total: int, most: int) -> int:
    """Return the least size of part that cuts a total into as few parts as `most` does."""
    return ceil_div(total, ceil_div(total, most))


@lru_cache(maxsize=64)
def divide(problem: Problem, room: Room, height: int, width: int, out_height: int, out_width: int) -> Division[int]:
    """Give each group whole planes if they fit, or else whole rows, or else parts of rows."""
    down, along = ceil_div(out_height, room.band), ceil_div(out_width, room.columns)
    overhang = 2 * room.vector  # of the aligned vectors that cover a run

    def bands_within(rows: int, across: int) -> int:
        """Count the bands that have a thread for each tile, and whose windows fit in so many rows of the input."""
        counts = range(1, min(down, room.tiles // across) + 1)
        return bisect_right(counts, rows, key=lambda count: min(problem.rows.reach(count * room.band), height))

    def taking(planes: int, bands: int, across: int, x_pitch: int = 0, y_pitch: int = 0) -> Division[int]:
        groups = ceil_div(problem.out_channels, planes), ceil_div(down, bands), ceil_div(along, across)
        return Division(planes, bands * room.phases, across, *groups, x_pitch, y_pitch)

    def in_parts(across: int) -> Division[int] | None:
        x_pitch, y_pitch = problem.cols.reach(across * room.columns) + overhang, across * room.columns + overhang
        # A staged row keeps the alignment that it has in the image.
        x_pitch += (width - x_pitch) % room.vector
        y_pitch += (out_width - y_pitch) % room.vector
        bands = min(bands_within(room.x // x_pitch, across), room.y // y_pitch // room.band)
        return taking(1, bands, across, x_pitch, y_pitch) if bands else None

    rows = (room.x - overhang) // max(1, width)
    if (sources := rows // max(1, height)) and down * along <= room.tiles:
        # A group's planes may begin at an input channel's last filter.
        most = min(room.planes, room.tiles // (down * along), (sources - 1) * problem.multiplier + 1)
        return taking(_even(problem.out_channels, most), down, along)
    parts = [in_parts(across) for across in {_even(along, most) for most in range(1, min(room.tiles, along) + 1)}]
    if bands := bands_within(rows, along):
        parts.insert(0, taking(1, _even(down, bands), along))
    return min(filter(None, parts), key=lambda each: each.strips * each.segments)
