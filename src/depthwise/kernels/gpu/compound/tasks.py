"""Emits what a thread computes at each of its pixels: y and its statistics, or both gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import product
from operator import add
from typing import NamedTuple, TypeAlias

from depthwise.ir import (
    Bool,
    Expr,
    Int,
    Name,
    Type,
    all_of,
    cast,
    is_nan,
    lane,
    minimum,
    multiply_add,
    pack,
    select,
    shuffle,
    within,
)
from depthwise.kernels.common.accessors import lanes_of
from depthwise.kernels.common.compound import CompoundBuilder, bias_tap_index
from depthwise.kernels.common.non_finite import add_pixel_term
from depthwise.kernels.common.norms import PIVOT_SAMPLES, PrologueGradient, Statistics, pivot_of, pivot_sample
from depthwise.kernels.gpu.compound.base import StripRecipe, is_turned
from depthwise.kernels.gpu.compound.rows import Piece, Rows
from depthwise.kernels.gpu.memory import Copier, access_width, load_run

# For each column of a row of pixels: the window's values that it meets, by the flattened index of their taps.
Terms: TypeAlias = Mapping[int, Mapping[int, Expr]]
# This loops over a thread's pixels, and yields the image, the row and the column of each. It stops early unless the
# variable that it is given is a number.
EachPixel: TypeAlias = Callable[[Name], AbstractContextManager[tuple[Int, Int, Int]]]


class PixelRow(NamedTuple):
    """Holds a row of a tile: where its results go, which of its pixels exist, and any of x that was loaded there."""

    results: Rows
    row: int
    guards: Mapping[int, Bool]
    loaded: Sequence[Piece]


class Task(ABC):
    """Holds a thread's weights and sums. Its vectors have a lane for each filter, or for each channel of x."""

    def __init__(self, k: CompoundBuilder, recipe: StripRecipe, part: Int, slot: Int) -> None:
        self.k, self.recipe, self.problem, self.part = k, recipe, k.problem, part
        channels, inputs = self.problem.channels, recipe.inputs
        wanted = k.let("wanted", (part * recipe.span + slot) * inputs)
        self.has_channel: Bool = channels % (recipe.span * inputs) == 0 or k.let_condition(
            "has_channel", wanted < channels
        )
        # A thread beyond the last channel reads that channel's operands, and uses none of them.
        self.channel = wanted if self.has_channel is True else k.let("channel", minimum(wanted, channels - inputs))
        self.filter = k.let("filter", self.channel * self.problem.multiplier)
        self.weights = self._load_weights()

    def _load_weights(self) -> list[Expr]:
        k, recipe, problem = self.k, self.recipe, self.problem
        w, filters, taps = k.arrays["w"], recipe.filters, problem.taps
        size, alignment = Type(w.scalar).itemsize, problem.access.weight_alignment
        if problem.weight_order == "taps":
            width = access_width(size, alignment, filters)
            runs = [load_run(k, "w", w, k.weight_index(self.filter, tap), filters, width) for tap in range(taps)]
            return [k.let(f"w_tap{tap}", pack(run)) for tap, run in enumerate(runs)]
        first: Int = self.filter * taps
        if count := recipe.staged_weights:
            start, staged = k.let("first_weight", self.part * count), k.allocate("staged_w", w.scalar, count, "shared")
            copier, total = Copier(k, recipe.target), problem.filters * taps
            present = count if total % count == 0 else k.let("weights_here", minimum(total - start, count))
            width = access_width(size, alignment, count, total)
            copier.copy_flat(staged, k.offset("w_part", w, start), present, count, width)
            copier.finish()
            w, first = staged, first - start
        run = load_run(
            k,
            "w",
            w,
            k.let("own_weights", first),
            filters * taps,
            access_width(size, alignment, filters * taps, filters),
        )
        return [k.let(f"w_tap{tap}", pack(run[tap::taps])) for tap in range(taps)]

    def for_filters(self, value: Expr) -> Expr:
        """Repeat each channel of x for each of its filters."""
        return shuffle(value, [each // self.problem.multiplier for each in range(self.recipe.filters)])

    def convolve(self, terms: Terms, start: Expr) -> dict[int, Expr]:
        """Return each column's sum. The columns take turns, so that no multiply-add waits for the one before."""
        sums = {column: self.k.variable(f"acc_x{column}", start) for column in terms}
        for tap, column in product(range(self.problem.taps), terms):
            if tap in terms[column]:
                self.k.assign(sums[column], multiply_add(terms[column][tap], self.weights[tap], sums[column]))
        return dict(sums)

    @abstractmethod
    def window_value(self, loaded: Sequence[Expr], inside: Bool) -> Expr:
        """Run the fused operations on one place of the window, which was loaded as zeros unless it is inside."""

    @abstractmethod
    def add_row(self, terms: Terms, pixels: PixelRow) -> None:
        """Compute and store a row of pixels, and add it to the sums."""

    @abstractmethod
    def finish(self, split: Int, is_first_member: Bool, each_pixel: EachPixel) -> None:
        """Add up the sums of the group's threads, and store them."""

    def _store_sums(self, split: Int, table: Sequence[tuple[str, Sequence[Expr]]]) -> None:
        """Each result comes with a vector for each tap, or with just one."""
        k, recipe, filters, reduction = self.k, self.recipe, self.recipe.filters, self.recipe.reduction
        # The sums for x's channels are filled up with zeros, which are never stored.
        lines = [(lanes_of(each) + [k.zero()] * filters)[:filters] for _, vectors in table for each in vectors]
        values = [each for line in (lines if reduction.run else zip(*lines, strict=True)) for each in line]

        def put(owner: Int, index: Int, total: Expr) -> None:
            own, entry = (
                (index % filters, index // filters) if reduction.run else (index // len(lines), index % len(lines))
            )
            own, entry, thread = (
                k.let("own", own),
                k.let("entry", entry),
                k.let("thread", self.part * recipe.span + owner),
            )
            first = 0
            for name, vectors in table:
                lanes = vectors[0].type.lanes
                exists = all_of(own < lanes, thread < self.problem.channels // recipe.inputs)
                with k.when(all_of(within(entry - first, len(vectors)), exists)):
                    channel = thread * lanes + own
                    k.put(split, name, k.weight_index(channel, entry) if name == "grad_w" else channel, total)
                first += len(vectors)

        reduction.write(k, values, put)


class Forward(Task):
    """Computes y from a window of x, and sums its statistics."""

    def __init__(self, k: CompoundBuilder, recipe: StripRecipe, part: Int, slot: Int, member: Int) -> None:
        super().__init__(k, recipe, part, slot)
        self.operands = k.input.for_channels(self.channel, recipe.inputs)
        self.start = k.let("start", pack(k.output.initial_each(self.filter, recipe.filters)))
        self.statistics = Statistics(k, self._pivot(slot, member), recipe.filters)

    def _pivot(self, slot: Int, member: Int) -> Expr:
        """Have the first threads of each channel compute a sample each, and give all of them the median."""
        k, recipe, filters = self.k, self.recipe, self.recipe.filters
        shared = k.allocate("samples", k.accumulator, PIVOT_SAMPLES * recipe.span * filters, "shared")
        own = k.offset("own_samples", shared, slot * (PIVOT_SAMPLES * filters))
        with k.loop("sample", member, PIVOT_SAMPLES, recipe.member_count) as which:
            image, _, row, column = pivot_sample(k, which)
            for index, each in enumerate(lanes_of(self._output_at(image, row, column))):
                k.store(own, which * filters + index, each)
        k.barrier()
        loaded = [k.load("sample", own, index) for index in range(PIVOT_SAMPLES * filters)]
        return pivot_of(k, [pack(loaded[first : first + filters]) for first in range(0, len(loaded), filters)])

    def _output_at(self, image: Int, row: Int, column: Int) -> Expr:
        k, x, rows, cols = self.k, self.k.input, self.problem.rows, self.problem.cols
        top, left = k.let("top", row * rows.stride - rows.pad), k.let("left", column * cols.stride - cols.pad)
        corner, terms = k.offset("x_sample", k.x, x.element(image, self.channel, top, left)), {}
        for tap, (ky, kx) in enumerate(product(range(rows.taps), range(cols.taps))):
            down, across = ky * rows.dilation, kx * cols.dilation
            inside = k.let_condition("inside", all_of(within(top + down, x.height), within(left + across, x.width)))
            if inside is not False:
                loaded = k.load("around", corner, x.element(0, 0, down, across), self.recipe.inputs, inside)
                terms[tap] = self.for_filters(self.window_value([k.widen("around", loaded)], inside))
        return k.widen("sample", k.let("rounded", cast(self.convolve({0: terms}, self.start)[0], self.problem.dtype)))

    def window_value(self, loaded: Sequence[Expr], inside: Bool) -> Expr:
        k = self.k
        if not self.problem.prologue:
            return loaded[0]
        padded = k.let("padded", select(inside, k.input.apply(loaded, self.operands), 0.0))
        return k.widen("convolved", k.let("rounded", cast(padded, self.problem.dtype)))

    def add_row(self, terms: Terms, pixels: PixelRow) -> None:
        spread = {column: {tap: self.for_filters(each) for tap, each in own.items()} for column, own in terms.items()}
        stored = pixels.results.store(pixels.row, self.convolve(spread, self.start), pixels.guards)
        for column, (value,) in pixels.results.values(stored, self.k.accumulator).items():
            self.statistics.add(value, pixels.guards[column])

    def finish(self, split: Int, is_first_member: Bool, each_pixel: EachPixel) -> None:
        with self.k.when(all_of(split < 1, is_first_member, self.has_channel)):
            for own, pivot in enumerate(lanes_of(self.statistics.pivot)):
                self.k.put_pivot(self.filter + own, pivot, True)
        self._store_sums(split, [(name, [total]) for name, total in self.statistics.sums.items()])


class Backward(Task):
    """Computes x's gradient from a window of y's, whose values each also meet x in the weights' gradient."""

    def __init__(self, k: CompoundBuilder, recipe: StripRecipe, part: Int, slot: Int) -> None:
        super().__init__(k, recipe, part, slot)
        problem, filters = self.problem, recipe.filters
        self.operands = k.grad.for_channels(self.filter, filters)
        self.prologue = PrologueGradient.of(k, self.channel, recipe.inputs, recipe.inputs)
        self.sums = [
            [k.variable(f"sum_tap{tap}_c{own}", k.zero()) for own in range(filters)] for tap in range(problem.taps)
        ]
        self.bias = k.variable("sum_bias", k.zero(filters)) if problem.bias_dtype else None

    def window_value(self, loaded: Sequence[Expr], inside: Bool) -> Expr:
        if not self.problem.grad_prologue:
            return loaded[0]
        return self.k.let("padded", select(inside, self.k.grad.apply(loaded, self.operands), 0.0))

    def add_row(self, terms: Terms, pixels: PixelRow) -> None:
        k, problem, prologue, results = self.k, self.problem, self.prologue, {}
        inputs = pixels.results.values(pixels.loaded, k.accumulator)
        for column, total in self.convolve(terms, k.zero(self.recipe.filters)).items():
            exists, forward = pixels.guards[column], prologue.forward(k.let("x_pixel", inputs[column][0]))
            convolved = prologue.convolved(forward)
            convolved = k.let("x_term", select(exists, convolved, 0.0)) if problem.prologue else convolved
            for tap, grad in terms[column].items():
                for own, each in enumerate(self.sums[tap]):
                    k.assign(each, multiply_add(lane(grad, own), lane(convolved, own // problem.multiplier), each))
            if self.bias and (counted := terms[column].get(bias_tap_index(problem))):
                k.assign(self.bias, self.bias + counted)
            shares = [
                shuffle(total, range(own, total.type.lanes, problem.multiplier)) for own in range(problem.multiplier)
            ]
            results[column] = prologue.backward(k.let("grad_convolved", reduce(add, shares)), forward, exists)
        pixels.results.store(pixels.row, results, pixels.guards)

    def finish(self, split: Int, is_first_member: Bool, each_pixel: EachPixel) -> None:
        self._recompute_nans(each_pixel)
        table: list[tuple[str, Sequence[Expr]]] = [("grad_w", [pack(line) for line in self.sums])]
        table += [("grad_bias", [self.bias])] if self.bias else []
        self._store_sums(split, table + [(name, [total]) for name, total in self.prologue.sums.items()])

    def _recompute_nans(self, each_pixel: EachPixel) -> None:
        """Add up again, without the zeros that stand for the padding, each of the weights' sums that is a NaN."""
        k, every = self.k, [total for line in self.sums for total in line]
        probe = k.variable("probe", k.zero())
        for total in every:
            k.assign(probe, probe + total)
        with k.when(is_nan(probe)), k.loop("entry", 0, len(every)) as entry:
            for number, total in enumerate(every):
                k.assign(probe, select(within(entry - number, 1), total, probe))
            with k.when(is_nan(probe)):
                own, tap = k.unflatten(entry, own=self.recipe.filters)
                k.assign(probe, k.zero())
                with each_pixel(probe) as (image, down, across):
                    iy, ix = (across, down) if is_turned(self.problem) else (down, across)
                    add_pixel_term(k, probe, image, self.filter + own, tap, iy, ix)
                for number, total in enumerate(every):
                    k.assign(total, select(within(entry - number, 1), probe, total))
