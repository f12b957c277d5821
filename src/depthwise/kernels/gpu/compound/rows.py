"""Loads and stores the rows of a thread's tile, in either layout and in global or shared memory.

A value is a vector with a lane for each of the thread's channels, whichever way the accesses run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from depthwise.ir import Bool, Builder, Expr, Int, Pointer, Scalar, cast, lane, pack
from depthwise.kernels.gpu.planes import covering_loads


class Piece(NamedTuple):
    """Holds what one access loaded from each tensor: so many places of one plane, or every channel of one place."""

    first: int
    length: int
    loaded: tuple[Expr, ...]


@dataclass(frozen=True)
class Rows:
    """Accesses one or more tensors with the same strides. Places and rows are counted from the pointers."""

    k: Builder
    pointers: tuple[Pointer, ...]
    channels: int
    row_step: Int
    column_step: int
    # In NCHW: the elements between planes, those in the widest access, and the place at which an aligned one begins.
    plane_step: Int | None = None
    width: int = 1
    aligned_at: int = 0

    def moved(self, rows: Int, columns: Int = 0) -> "Rows":
        index = self.k.let("distance", rows * self.row_step + columns * self.column_step)
        return replace(
            self,
            pointers=tuple(self.k.offset(f"{each.name.split('_at')[0]}_at", each, index) for each in self.pointers),
        )

    def _accesses(self, row: int, guards: Mapping[int, Bool]) -> list[tuple[int, int, Int, Bool]]:
        """List the first place, the places, the index and the guard of each. None straddles the end of a row."""
        start = row * self.row_step
        if self.plane_step is None:
            return [(place, 1, start + place * self.column_step, guard) for place, guard in guards.items()]
        return [
            (first, length, start + plane * self.plane_step + first, guards[min(at for at in guards if at >= first)])
            for plane in range(self.channels)
            for first, length in covering_loads(list(guards), self.aligned_at, self.width)
        ]

    def load(self, row: int, guards: Mapping[int, Bool]) -> list[Piece]:
        """Start the loads of a row's guarded places. Nothing waits for them until `values` is called."""
        pieces = []
        for first, length, index, guard in self._accesses(row, guards):
            lanes = self.channels if self.plane_step is None else length
            loaded = (self.k.load(f"in_y{row}_x{first}", each, index, lanes, guard) for each in self.pointers)
            pieces.append(Piece(first, length, tuple(loaded)))
        return pieces

    def values(self, pieces: Sequence[Piece], summed: Scalar) -> dict[int, list[Expr]]:
        """Return each tensor's value at each place, converted to `summed`."""
        found: dict[int, list[list[Expr]]] = {}
        for first, length, loaded in pieces:
            wide = [self.k.let(f"value_x{first}", cast(each, summed)) for each in loaded]
            for offset in range(length):
                own = wide if self.plane_step is None else [lane(each, offset) for each in wide]
                found.setdefault(first + offset, []).append(own)
        return {place: [pack(each) for each in zip(*planes, strict=True)] for place, planes in found.items()}

    def store(self, row: int, values: Mapping[int, Expr], guards: Mapping[int, Bool]) -> list[Piece]:
        """Round a row's values and store them in the first tensor. Return them as a load would."""
        pointer, pieces, accesses = self.pointers[0], [], self._accesses(row, guards)
        for number, (first, length, index, guard) in enumerate(accesses):
            plane = number * self.channels // len(accesses)
            is_planar = self.plane_step is not None
            whole = pack([lane(values[first + at], plane) for at in range(length)]) if is_planar else values[first]
            stored = self.k.let("out", cast(whole, pointer.scalar))
            self.k.store(pointer, index, stored, guard)
            pieces.append(Piece(first, length, (stored,)))
        return pieces
