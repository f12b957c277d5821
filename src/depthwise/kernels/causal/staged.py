"""CPU and GPU, any width: tiles are staged with their edges, so that the arithmetic has no edges to mind.

A tile is (steps, channels) in the accumulator's type, in a CPU thread's scratch memory or a GPU group's shared
memory. Where time is innermost it has one channel. Either way it is one flat array, along which a tap is a shift.
A CPU takes its positions a vector at a time, and a GPU a thread each.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from depthwise.dtypes import ITEMSIZE
from depthwise.ir import (
    GROUP,
    THREAD,
    WORK_BEGIN,
    WORK_END,
    Bool,
    Expr,
    Int,
    Kernel,
    Name,
    Pointer,
    Scalar,
    all_of,
    broadcast,
    cast,
    ceil_div,
    differs,
    minimum,
    select,
    within,
)
from depthwise.kernels.causal.frame import Causal, CausalFrame, CausalRecipe, CausalSizes, Split, add_product
from depthwise.target import CpuTarget, Target

_GROUP = 128
# The taps that are unrolled in a filter's loop, and the taps whose gradients are summed together.
_UNROLLED = 8
_SUMMED_TOGETHER = 4
# What a tile should fit in: a CPU's L2 cache with room to spare, or a quarter of a GPU unit's shared memory.
_CPU_BYTES = 128 * 1024
_GPU_BYTES = 56 * 1024


def _round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


@dataclass(frozen=True)
class CausalStaged(CausalRecipe[Target]):
    channels: int  # a tile's channels
    steps: int  # and its steps: a multiple of `stride`

    name = "staged"

    @classmethod
    def default(cls, problem: Causal, target: Target, dim: int) -> Self:
        is_cpu = isinstance(target, CpuTarget)
        recipe = cls(problem, target, 1, 0)
        fewest = recipe.lanes if problem.is_channels_last else 1
        channels = (128 if is_cpu else 32) if problem.is_channels_last else 1
        while channels > fewest and _round_up(dim, channels) > dim * 1.125:
            channels //= 2
        room = _CPU_BYTES if isinstance(target, CpuTarget) else min(_GPU_BYTES, target.shared_bytes)
        while True:
            recipe = replace(recipe, channels=channels)
            steps = max(2048 * (2 if is_cpu else 1) // channels, 64 if is_cpu else 128, 2 * problem.filter.history)
            recipe = replace(recipe, steps=_round_up(steps, recipe.stride))
            if recipe.nbytes <= room:
                return recipe
            if channels == fewest:
                return recipe if is_cpu else replace(recipe, steps=recipe.stride)
            channels //= 2

    @property
    def lanes(self) -> int:
        size = ITEMSIZE[self.problem.filter.accumulator]
        return self.target.vector_bytes // size if isinstance(self.target, CpuTarget) else 1

    @property
    def chains(self) -> int:
        """The independent sums that a thread has under way, all on the same channels."""
        return 4 if isinstance(self.target, CpuTarget) or self.channels < 16 else 8

    @property
    def spread(self) -> int:
        """The positions that the lanes or the threads cover with one chain each."""
        return max(self.channels, self.lanes) if isinstance(self.target, CpuTarget) else _GROUP

    @property
    def stride(self) -> int:
        """The steps that one pass over the chains covers."""
        return self.chains * self.spread // self.channels

    @property
    def slots(self) -> int:
        """The running sums for each tap: enough to occupy the lanes or the threads."""
        if isinstance(self.target, CpuTarget):
            return self.spread
        return max(self.channels, min(32, 1 << (1024 // (self.problem.filter.width + 1)).bit_length()))

    def arrays(self) -> dict[str, int]:
        """The elements of each staged array."""
        problem, width = self.problem, self.problem.filter.width
        halo = _round_up(problem.filter.history, self.stride)
        rows = self.steps + halo * (2 if problem.is_backward else 1)
        counts = {"weights": (width + 1) * self.channels, "xs": rows * self.channels, "ids": rows * problem.has_ids}
        if problem.is_backward:
            counts |= {"slopes": (self.steps + halo) * self.channels, "sums": (width + 1) * self.slots}
        return counts

    @property
    def nbytes(self) -> int:
        id_bytes, size = self.problem.id_bytes, ITEMSIZE[self.problem.filter.accumulator]
        return sum(count * (id_bytes if name == "ids" else size) + 16 for name, count in self.arrays().items())

    @property
    def lead(self) -> int:
        """The steps before the line that have a result: the initial states' gradients."""
        return self.problem.filter.history * (self.problem.is_backward and self.problem.has_initial)

    def split(self, sizes: CausalSizes) -> Split:
        blocks, tiles = ceil_div(sizes.dim, self.channels), sizes.batch * ceil_div(sizes.length + self.lead, self.steps)
        # The number of CPU threads has no say in this, so it has none in the order of the sums.
        wanted = 256 if isinstance(self.target, CpuTarget) else 64 * self.target.units
        share = max(1, min(tiles * blocks // wanted, tiles, 64))
        parts = ceil_div(tiles, share)
        return Split(parts * blocks, parts, ceil_div(tiles, parts))

    def build(self) -> Kernel:
        k = CausalFrame(self)
        if isinstance(self.target, CpuTarget):
            with k.loop("item", WORK_BEGIN, WORK_END) as item:
                _Item(self, k, item).write()
        else:
            k.kernel.group_size = _GROUP
            _Item(self, k, cast(GROUP, k.index.scalar)).write()
        return k.kernel


class _Item:
    """Writes one item of work: some tiles of the same channels."""

    # The tile being written: its image, its first step, and how many steps it has.
    image: Int
    first: Int
    count: Int

    def __init__(self, recipe: CausalStaged, k: CausalFrame, item: Int) -> None:
        self.recipe, self.k = recipe, k
        self.channels, self.lanes, self.history = recipe.channels, recipe.lanes, k.filter.history
        self.is_cpu = isinstance(recipe.target, CpuTarget)
        # Whether a vector's lanes are steps, rather than channels.
        self.is_along_time = not k.problem.is_channels_last
        self.staged = {
            name: self.allocate(name, k.ids.scalar if name == "ids" else k.filter.accumulator, count)
            for name, count in recipe.arrays().items()
            if count
        }
        block, self.part = k.unflatten(item, block=k.let("blocks", ceil_div(k.dim, self.channels)))
        self.channel = k.let("first_channel", block * self.channels)

    def write(self) -> None:
        k, recipe = self.k, self.recipe
        self.stage_weights()
        per_line = k.let("per_line", ceil_div(k.length + recipe.lead, recipe.steps))
        begin = k.let("first_tile", k.share * self.part)
        with k.loop("tile", begin, minimum(begin + k.share, k.batch * per_line)) as tile:
            number, self.image = k.unflatten(tile, number=per_line)
            self.first = k.let("first", number * recipe.steps - recipe.lead)
            self.count = k.let("count", minimum(k.length - self.first, recipe.steps))
            (self.backward if k.problem.is_backward else self.forward)()
            self.barrier()
        if k.problem.is_backward:
            self.store_sums()

    def forward(self) -> None:
        self.stage_inputs(self.whole(self.count) + self.history)
        self.barrier()
        with self.positions(self.count) as places:
            for place, total in zip(places, self.totals(places), strict=True):
                self.store(place, select(self.is_padding(place), 0.0, self.k.activated(total)))

    def backward(self) -> None:
        k, slopes = self.k, self.staged["slopes"]
        # The tile's inputs reach outputs beyond it, whose slopes are computed here as well as in the next tile.
        reached = k.let("reached", self.whole(self.count) + self.history)
        self.stage_inputs(self.whole(reached) + self.history)
        self.stage(slopes, k.dy, k.dy_strides, self.first, reached)
        self.barrier()
        if k.filter.has_silu or k.problem.has_ids:
            with self.positions(reached) as places:
                totals = self.totals(places) if k.filter.has_silu else []
                for chain, place in enumerate(places):
                    slope = k.load("dy", slopes, place, self.lanes)
                    slope = k.through_silu(slope, totals[chain]) if totals else slope
                    k.store(slopes, place, select(self.is_padding(place), 0.0, slope))
            self.barrier()
        with self.positions(self.count) as places:
            for place, total in zip(places, self.input_gradients(places), strict=True):
                self.store(place, total)
        self.accumulate()

    def allocate(self, name: str, scalar: Scalar, count: int) -> Pointer:
        return self.k.allocate(name, scalar, count, "scratch" if self.is_cpu else "shared")

    def barrier(self) -> None:
        if not self.is_cpu:
            self.k.barrier()

    def whole(self, steps: Int) -> Int:
        return ceil_div(steps, self.recipe.stride) * self.recipe.stride

    @contextmanager
    def each(self, name: str, count: Int, lanes: int = 1) -> Iterator[Int]:
        """Every index below `count`: `lanes` at a time on a CPU, and shared among a GPU's threads."""
        with self.k.loop(name, 0, count, lanes) if self.is_cpu else self.k.loop(name, THREAD, count, _GROUP) as index:
            yield index

    def chain_offsets(self, index: Int, spread: int, is_adjacent: bool) -> tuple[Int, int]:
        """Where the chains of one of `spread` lanes or threads begin in a pass, and how far apart they are.

        On adjacent steps, they read mostly the same values; but a few channels would then share banks.
        """
        channels = self.channels
        if self.is_cpu or not is_adjacent or 1 < channels < 16:
            return index, spread
        return index // channels * (self.recipe.chains * channels) + index % channels, channels

    @contextmanager
    def positions(self, steps: Int, is_adjacent: bool = True) -> Iterator[list[Int]]:
        """Every position of so many steps, rounded up to whole passes, as one for each chain."""
        k, spread, chains = self.k, self.recipe.spread, self.recipe.chains
        first, apart = self.chain_offsets(0 if self.is_cpu else THREAD, spread, is_adjacent)
        with (
            k.loop("base", 0, self.whole(steps) * self.channels, chains * spread) as base,
            k.loop("along", 0, spread if self.is_cpu else 1, self.lanes) as along,
        ):
            place = k.let("place", base + along + first)
            yield [place + chain * apart for chain in range(chains)]

    def taps(self) -> Iterator[Int]:
        """Every tap in order. What the caller writes for a wide filter's goes into a loop."""
        width = self.k.filter.width
        looped = width - width % _UNROLLED
        if looped:
            with self.k.loop("taps", 0, looped, _UNROLLED) as first:
                yield from (first + tap for tap in range(_UNROLLED))
        yield from range(looped, width)

    def weight(self, tap: Int, place: Int) -> Expr:
        """A position's weight; the one after the last tap is the bias."""
        index = tap * self.channels + (place % self.channels if self.channels > 1 else 0)
        return broadcast(self.k.load("w", self.staged["weights"], index, self.across_lanes), self.lanes)

    @property
    def across_lanes(self) -> int:
        return 1 if self.is_along_time else self.lanes

    def id(self, place: Int, shift: Int) -> Expr:
        """The id of a position's step less the filter's history, plus `shift`."""
        return self.k.load("id", self.staged["ids"], place // self.channels + shift, self.lanes // self.across_lanes)

    def is_padding(self, place: Int) -> Bool:
        return self.k.problem.has_ids and self.id(place, self.history) < 0

    def filtered(self, places: Sequence[Int], start: Expr, source: Pointer, is_reversed: bool) -> list[Name]:
        k = self.k
        totals = [k.variable("sum", start) for _ in places]
        own = [self.id(place, self.history) for place in places if k.problem.has_ids]
        for tap in self.taps():
            weight = self.weight(k.filter.width - 1 - tap if is_reversed else tap, places[0])
            shift = tap * k.filter.dilation
            for chain, (place, total) in enumerate(zip(places, totals, strict=True)):
                value = k.load("value", source, place + shift * self.channels, self.lanes)
                is_apart = bool(own) and differs(self.id(place, shift + self.history * is_reversed), own[chain])
                k.assign(total, add_product(total, value, weight, is_apart))
        return totals

    def totals(self, places: Sequence[Int]) -> list[Name]:
        return self.filtered(places, self.weight(self.k.filter.width, places[0]), self.staged["xs"], False)

    def input_gradients(self, places: Sequence[Int]) -> list[Name]:
        return self.filtered(places, self.k.zero(self.lanes), self.staged["slopes"], True)

    def accumulate(self) -> None:
        """Add the tile's terms to the running sums. Slopes past the line's end are zero."""
        k, slots, width, lanes = self.k, self.recipe.slots, self.k.filter.width, self.lanes
        together, chains, sums = min(width, _SUMMED_TOGETHER), self.recipe.chains, self.staged["sums"]
        with self.each("running", ceil_div(width, together) * slots, lanes) as running:
            slot, block = k.unflatten(running, slot=slots)
            taps = [block * together + tap for tap in range(together)]
            totals, bias = [k.variable("dw", k.zero(lanes)) for _ in taps], k.variable("dbias", k.zero(lanes))
            first, apart = self.chain_offsets(slot, slots, True)
            with k.loop("base", 0, self.whole(self.count) * self.channels, chains * slots) as base:
                for place in (base + first + chain * apart for chain in range(chains)):
                    slope = k.load("slope", self.staged["slopes"], place, lanes)
                    k.assign(bias, bias + slope)
                    for tap, total in zip(taps, totals, strict=True):
                        k.assign(total, self.with_term(total, slope, place, tap))
            # The last block may have taps too many, and every block has the bias.
            wanted = [*(tap < width for tap in taps), block < 1]
            for row, total, is_wanted in zip([*taps, width], [*totals, bias], wanted, strict=True):
                with k.when(is_wanted):
                    k.store(sums, row * slots + slot, k.load("earlier", sums, row * slots + slot, lanes) + total)

    def with_term(self, total: Expr, slope: Expr, place: Int, tap: Int) -> Expr:
        shift = tap * self.k.filter.dilation
        is_left_out: Bool = False
        if self.k.problem.has_ids:
            own = self.id(place, self.history)
            is_left_out = (own < 0) | differs(self.id(place, shift), own)
        value = self.k.load("value", self.staged["xs"], place + shift * self.channels, self.lanes)
        return add_product(total, value, slope, is_left_out)

    def store_sums(self) -> None:
        k, slots = self.k, self.recipe.slots
        with self.each("folded", (k.filter.width + 1) * self.channels) as folded:
            column, tap = k.unflatten(folded, column=self.channels)
            terms = [
                k.load("term", self.staged["sums"], tap * slots + column + at) for at in range(0, slots, self.channels)
            ]
            channel = self.channel + column
            k.store_partial(self.part, tap, channel, sum(terms[1:], terms[0]), channel < k.dim)

    def stage_weights(self) -> None:
        k, width = self.k, self.k.filter.width
        with self.each("weighted", (width + 1) * self.channels) as index:
            column, tap = k.unflatten(index, column=self.channels)
            channel = k.let("channel", minimum(k.dim - 1, self.channel + column))
            weight = k.widen("w", k.load("w", k.w, channel * width + tap, 1, tap < width))
            k.store(self.staged["weights"], index, select(tap < width, weight, k.start_of(channel)))
        if k.problem.is_backward:
            with self.each("cleared", (width + 1) * self.recipe.slots, self.lanes) as index:
                k.store(self.staged["sums"], index, k.zero(self.lanes))

    def stage_inputs(self, steps: Int) -> None:
        k = self.k
        first, steps = self.first - self.history, k.let("staged_steps", steps)
        self.stage(self.staged["xs"], k.x, k.x_strides, first, steps)
        if k.problem.has_ids:
            with self.each("row", steps) as row:
                k.store(self.staged["ids"], row, k.id_at(self.image, first + row))

    def locate(self, place: Int, first: Int) -> tuple[Int, Int]:
        """A position's channel and step."""
        column, row = self.k.unflatten(place, column=self.channels)
        return self.k.let("channel", self.channel + column), self.k.let("t", first + row)

    def is_inside(self, channel: Int, t: Int, lanes: int) -> Bool:
        k = self.k
        if self.is_along_time:
            return all_of(t >= 0, k.length >= t + lanes)
        return all_of(within(t, k.length), k.dim >= channel + lanes)

    @contextmanager
    def each_lane(self, channel: Int, t: Int) -> Iterator[tuple[Int, Int, Int]]:
        """The lanes of a vector at an edge, with their channels and steps, as far as the tensor's ends."""
        k = self.k
        with k.when(all_of(t < k.length, t + self.lanes > -self.history * k.problem.has_initial)):
            left = k.length - t if self.is_along_time else k.dim - channel
            with k.loop("lane", 0, minimum(left, self.lanes)) as index:
                yield (index, channel, t + index) if self.is_along_time else (index, channel + index, t)

    def element(self, tensor: Pointer, strides: Sequence[Expr], channel: Int, t: Int) -> Expr:
        k = self.k
        stored = k.load("one", tensor, k.place(strides, self.image, channel, t), 1, self.is_inside(channel, t, 1))
        if tensor is k.x and k.problem.has_initial:
            return select(t < 0, k.state(self.image, channel, t, channel < k.dim), k.widen("one", stored))
        return k.widen("one", stored)

    def stage(self, staged: Pointer, tensor: Pointer, strides: Sequence[Expr], first: Int, steps: Int) -> None:
        """Copy steps from `first` on, with x's initial states, and zeros where there is nothing."""
        k = self.k
        if not self.is_cpu:
            with self.positions(steps, is_adjacent=False) as places:
                values = [self.element(tensor, strides, *self.locate(place, first)) for place in places]
                for place, value in zip(places, values, strict=True):
                    k.store(staged, place, value)
            return
        with self.each("place", self.whole(steps) * self.channels, self.lanes) as place:
            channel, t = self.locate(place, first)
            with k.when(self.is_inside(channel, t, self.lanes)):
                stored = k.load("whole", tensor, k.place(strides, self.image, channel, t), self.lanes)
                k.store(staged, place, k.widen("whole", stored))
            with k.otherwise():
                k.store(staged, place, k.zero(self.lanes))
                with self.each_lane(channel, t) as (index, *where):
                    k.store(staged, place + index, self.element(tensor, strides, *where))

    def store(self, place: Int, value: Expr) -> None:
        k = self.k
        channel, t = self.locate(place, self.first)
        result = k.let("rounded", cast(value, k.filter.dtype))
        with k.when(self.is_inside(channel, t, self.lanes)):
            k.store(k.out, k.place(k.out_strides, self.image, channel, t), result)
        with k.otherwise():
            if not self.is_cpu:
                k.store_state_gradient(self.image, channel, t, result, channel < k.dim)
                return
            spilled = self.allocate("spilled", k.filter.dtype, self.lanes)
            k.store(spilled, 0, result)
            with self.each_lane(channel, t) as (index, lane_channel, lane_t):
                one = k.load("one", spilled, index)
                k.store(k.out, k.place(k.out_strides, self.image, lane_channel, lane_t), one, lane_t >= 0)
                k.store_state_gradient(self.image, lane_channel, lane_t, one)
