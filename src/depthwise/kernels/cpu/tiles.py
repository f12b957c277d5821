"""Walks a CPU's register tiles along an axis, and sums their taps with each input loaded once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, groupby, pairwise
from typing import NamedTuple, TypeVar

from depthwise.ir import (
    Bool,
    Builder,
    Expr,
    Int,
    Name,
    all_of,
    as_expr,
    cast,
    ceil_div,
    iota,
    maximum,
    minimum,
    multiply_add,
)
from depthwise.kernels.common.builders import LayerBuilder
from depthwise.kernels.common.windows import origin
from depthwise.kernels.recipe import even_splits
from depthwise.problem.layer import Axis

# The most that a kernel stages for each thread, whatever the image's size.
SCRATCH_BYTES = 192 * 1024
# Beyond this many multiply-adds in specialised edge tiles, one guarded tile serves every edge.
_SPECIALISED_PRODUCTS = 2400
_SPECIALISED_TILES = 12
# Two multiply-add units with four cycles of latency each need this many independent sums.
SUMS_IN_FLIGHT = 8
CACHE_LINE = 64
L1_BYTES = 32768
_LAST_CACHE_BYTES = 16 << 20

IntT = TypeVar("IntT", int, Int)
Place = TypeVar("Place", bound=tuple[int, ...] | int)
Tap = TypeVar("Tap", bound=Hashable)


@dataclass(frozen=True)
class Walk:
    """Cuts an axis into tiles of consecutive outputs. Interior tiles are whole and touch no padding."""

    axis: Axis
    tile: int
    products_per_output: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.axis.nominal_outputs, self.tile)

    @property
    def expected_tiles(self) -> float:
        """Return the mean number of tiles. With run-time sizes, the last is half empty on average."""
        return self.tiles if self.axis.outputs else self.axis.typical / self.tile + 0.5

    @property
    def interior(self) -> range:
        axis, step = self.axis, self.tile * self.axis.stride // self.axis.spread
        first = min(max(0, ceil_div(axis.lead, step)), self.tiles)
        inside = (axis.nominal_size + axis.lead - axis.reach(self.tile)) // step + 1
        return range(first, max(first, min(inside, axis.nominal_outputs // self.tile)))

    @property
    def edges(self) -> int:
        return self.tiles - len(self.interior)

    @property
    def is_specialised(self) -> bool:
        """Say whether each edge tile gets code of its own, which omits the taps in the padding."""
        products = self.edges * self.tile * self.products_per_output
        is_small = self.edges <= _SPECIALISED_TILES and products <= _SPECIALISED_PRODUCTS
        return self.axis.size is not None and is_small

    def emit(
        self, k: Builder, size: Int, outputs: Int, first: Int, stop: Int, body: Callable[[Int, bool], None]
    ) -> None:
        """Run `body(first output, is interior)` for the tiles from `first` up to `stop`."""
        if not self.is_specialised:
            with k.loop("tile", first, stop) as tile:
                start = k.let("tile_start", tile * self.tile)
                source = origin(self.axis, start)
                inside = all_of(source >= 0, source + self.axis.reach(self.tile) <= size, start + self.tile <= outputs)
                if isinstance(inside, bool):
                    body(start, inside)
                    return
                with k.when(inside):
                    body(start, True)
                with k.otherwise():
                    body(start, False)
            return

        def edges(tiles: range) -> None:
            for tile in tiles:
                with k.when(all_of(first <= tile, stop > tile)):
                    body(tile * self.tile, False)

        interior = self.interior
        edges(range(interior.start))
        if interior:
            with k.loop("tile", maximum(first, interior.start), minimum(stop, interior.stop)) as tile:
                body(k.let("tile_start", tile * self.tile), True)
        edges(range(interior.stop, self.tiles))


class PhaseRun(NamedTuple):
    phases: range
    shift: int  # from a phase's first output to its first input
    axis: Axis  # what each of these phases computes


@dataclass(frozen=True)
class Phases:
    """Treats a dilated axis as `count` interleaved undilated ones, whose neighbouring outputs share inputs."""

    axis: Axis
    is_split: bool

    @property
    def count(self) -> int:
        axis = self.axis
        return (
            axis.dilation
            if self.is_split and axis.stride == axis.spread == 1 and axis.dilation < axis.nominal_outputs
            else 1
        )

    @property
    def first(self) -> Axis:
        return self.alike[0].axis

    @cached_property
    def alike(self) -> list[PhaseRun]:
        """List the phases in runs that can share code. There are at most four runs."""
        axis, count = self.axis, self.count
        if count == 1:
            return [PhaseRun(range(1), 0, axis)]
        cuts = {0, axis.pad % count, count}
        if axis.size is not None:
            cuts |= {(axis.size + axis.pad) % count, axis.nominal_outputs % count}
        runs = []
        for start, stop in pairwise(sorted(cuts)):
            before, source = divmod(start - axis.pad, count)
            size = None if axis.size is None else ceil_div(axis.size - source, count)
            outputs = None if axis.outputs is None else ceil_div(axis.outputs - start, count)
            phase = Axis(size, outputs, axis.taps, pad=-before, typical=axis.typical_in(count))
            runs.append(PhaseRun(range(start, stop), source - start, phase))
        return runs


def exceeds_caches(k: LayerBuilder) -> Expr:
    """Test whether a call's tensors come from main memory. Prefetching can halve the time then, but costs otherwise."""
    problem = k.problem
    image = k.input.pixels * problem.channels + k.out_depth * k.out_height * k.out_width * problem.out_channels
    return k.let("is_streaming", as_expr(k.batch * image) > _LAST_CACHE_BYTES // problem.itemsize)


def accumulate(
    k: Builder,
    products: Iterable[tuple[Name, Tap, Place]],
    weight: Callable[[Tap], Expr],
    value: Callable[[Place], Expr],
    is_inside: Callable[[Place], Bool] = lambda _: True,
) -> None:
    """Add weight(tap)·value(place) to each sum. The weights stay in registers as the values stream by.

    A branch skips each place in the padding, and its products with it. Neighbours may share one condition.
    """
    readers: Mapping[Place, list[tuple[Name, Tap]]] = defaultdict(list)
    for total, tap, place in products:
        readers[place].append((total, tap))
    conditions = {place: inside for place in sorted(readers) if (inside := is_inside(place)) is not False}
    loaded_weight = cache(weight)
    for _, alike in groupby(conditions, lambda place: id(conditions[place])):
        places = list(alike)
        if conditions[places[0]] is not True:
            for _, tap in chain.from_iterable(readers[place] for place in places):
                loaded_weight(tap)  # before the branch, since later places use it too
        with k.when(conditions[places[0]]):
            for place in places:
                loaded = value(place)
                for total, tap in readers[place]:
                    k.assign(total, multiply_add(loaded, loaded_weight(tap), total))


def generous_outputs(axis: Axis) -> int:
    """Return the outputs that strips and segments are cut for.

    With run-time sizes that is more than is typical, so that most images need just one.
    """
    return axis.outputs or 3 * axis.typical // 2


def tile_lengths(axis: Axis, largest: int) -> list[int]:
    """List the tile lengths that split the outputs evenly, largest first. A transposed layer's are whole strides."""
    total, most = ceil_div(axis.nominal_outputs, axis.spread), max(1, largest // axis.spread)
    steps = even_splits(total, most) if axis.outputs else range(min(total, most), 0, -1)
    return [count * axis.spread for count in steps]


def chunks(count: int, largest: int) -> list[range]:
    """Split `range(count)` into nearly equal parts."""
    size = ceil_div(count, ceil_div(count, largest))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def inputs_loaded(axis: Axis, outputs: int, taps_at_once: int) -> int:
    """Count the inputs that a tile of so many outputs loads, if it takes its taps in `chunks`."""
    size = ceil_div(axis.taps, ceil_div(axis.taps, taps_at_once))
    whole, rest = divmod(axis.taps, size)
    parts = [(whole, size), (1, rest)] if rest else [(whole, size)]
    return sum(count * min(outputs * taps, replace(axis, taps=taps).reach(outputs)) for count, taps in parts)


def blended(busy: float, waiting: float, norm: float) -> float:
    """Estimate the cycles of work that is bound by throughput, by latency, or partly by each."""
    longest = max(busy, waiting)
    return longest and longest * float(1 + (min(busy, waiting) / longest) ** norm) ** (1 / norm)


def first_lanes(count: Int, lanes: int) -> Expr:
    """Return a mask of the first `count` lanes. It compares in 32 bits, to fit one register."""
    limit = maximum(minimum(count, lanes), 0)
    return iota(lanes) < (cast(limit, "int32") if isinstance(limit, Expr) else limit)
