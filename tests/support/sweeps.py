"""Runs a layer with every kernel that the tuner may pick, on arrays with no room around them."""

import math
import random
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from unittest import mock

import numpy as np
import trials
from cases import Case
from guarded import guarded

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import placement, specialize
from depthwise.selection import heuristics
from depthwise.tuning import efforts
from depthwise.tuning.shortlist import shortlist

JOBS = (*trials.JOBS, "quantized")


def contenders(problem, target):
    """The default, all that any effort would race against it, and every other legal candidate."""
    default = heuristics.choose(problem, target)
    rivals = [recipe for level in efforts.LEVELS.values() for recipe in shortlist(default, level)]
    return list(dict.fromkeys([default, *rivals, *heuristics.candidates(problem, target)]))


def one_of_each(recipes, rng):
    """A random candidate of each schedule."""
    return list({recipe.name: recipe for recipe in rng.sample(recipes, len(recipes))}.values())


def strangers(recipes, rng, count):
    """Legal options that no schedule offers, such as an imported tuning result may hold."""
    found = {}
    for recipe in rng.choices(recipes, k=20 * count):
        names = rng.sample(options := recipe.options_for(recipe.problem), min(2, len(options)))
        changes = {name: rng.choice([0, 1, 2, 3, 4, 5, 7, 8, 12, 16, 33, 64]) for name in names}
        schedule = dw.Schedule(recipe.name, **dict(recipe.schedule.options) | changes)
        with suppress(dw.ArgumentError):
            found[heuristics.choose(recipe.problem, recipe.target, schedule)] = None
    return [recipe for recipe in found if recipe not in recipes][:count]


class ExactView:
    """As `views.View`, in an allocation that ends where the view does. On the CPU, one end has a guard page."""

    def __init__(self, values, device, end, filler, shift, axis, spare):
        wider = list(values.shape)
        wider[axis] += spare
        self._shape, self._strides = values.shape, np.empty(wider, values.dtype).strides
        last = sum((size - 1) * stride for size, stride in zip(self._shape, self._strides, strict=True))
        self._skipped = 0 if end == "front" else shift * values.itemsize
        self._initial = np.full((self._skipped + last) // values.itemsize + 1, filler, values.dtype)
        self._inside(self._initial)[...] = values
        if end:
            self._buffer = guarded(self._initial, end)
            self.array = self._inside(self._buffer)
        else:
            self._buffer = dw.to_device(self._initial, device)
            whole = self._buffer._tensor
            moved = replace(whole, address=whole.runtime.advance(whole.address, self._skipped), owner=whole)
            self.array = dw.DeviceArray(moved.viewed(self._shape, self._strides))

    def _inside(self, flat):
        return np.ndarray(self._shape, flat.dtype, flat.view(np.uint8), self._skipped, self._strides)

    def read(self):
        flat = np.array(self._buffer)
        values = self._inside(flat).copy()
        self._inside(flat)[...] = self._inside(self._initial)
        is_intact = flat.tobytes() == self._initial.tobytes()
        assert is_intact, "memory between the view's elements was written"
        return values


class _ProblemFound(Exception):
    pass


@dataclass(frozen=True)
class Layer:
    """A call whose arrays have the same values and strides each time."""

    device: str
    case: Case
    job: str
    twist: str
    # The height and width that a size-generic kernel is chosen for.
    typical: tuple[int, int] | None = None

    @cached_property
    def problem(self):
        def stop(problem, target):
            raise _ProblemFound(problem)

        try:
            self._call(stop, None, None)
        except _ProblemFound as found:
            return found.args[0]

    def contenders(self):
        return contenders(self.problem, runtimes.get(self.device).target)

    def run(self, recipe, end=None):
        """Check a candidate's results against the reference."""
        choose = heuristics.choose
        self._call(lambda problem, target: choose(problem, target, recipe.schedule), end, recipe.schedule)

    def _call(self, pick, end, note):
        def meet(problem, runtime):
            return (
                specialize.generic(problem, runtime, *self.typical) if self.typical and problem.cols.size else problem
            )

        def view(values, device, filler, shift, axis, spare):
            return ExactView(values, device, end, filler, shift, axis, spare)

        trial = trials._Trial(self.device, self.case, self.job, self.twist, random.Random(self.case.channels))
        special = {"weight_gradient": trial.correlate, "quantized": trial.convolve_quantized}
        with (
            trials.choosing(pick),
            mock.patch.object(
                placement, "_NARROW_OFFSETS", 0 if self.twist == "64_bit_offsets" else placement._NARROW_OFFSETS
            ),
            mock.patch.object(specialize, "meet", meet),
            mock.patch.object(trials, "View", view),
        ):
            special.get(self.job, trial.convolve)(0, [note])

    def resized(self, rng, count):
        """Calls that share this one's kernels: with another batch and, where it is not compiled in, another size."""
        case, found = self.case, []
        axes = zip(case.taps, case.dilation, case.padding, strict=True)
        least = [max(1, (taps - 1) * dilation + 1 - sum(pads)) for taps, dilation, pads in axes]
        is_open = (bool(self.typical) and case.rank > 1,) * (len(case.size) - 1) + (
            bool(self.typical) or case.rank == 1,
        )
        for _ in range(count if any(is_open) else 1):
            size = [
                rng.choice([low, low + rng.randrange(9), rng.randint(low, own + 9)]) if varies else own
                for low, own, varies in zip(least, case.size, is_open, strict=True)
            ]
            found.append(replace(self, case=replace(case, size=tuple(size), batch=rng.choice([1, 2, 3]))))
        return [each for each in found if each != self and each.problem == self.problem]


def _enlarged(case, rng):
    """Perhaps with many channels or rows, which kernels take in blocks and strips."""
    height, width = case.size[-2:]
    changes = [{}, {}, {"channels": rng.choice([40, 65, 128, 256, 515])}]
    if case.rank == 2:
        changes += [{"size": (height + rng.choice([56, 300]), width)}, {"size": (height + 50, width + 50)}]
    larger = replace(case, **rng.choice(changes))
    if larger != case:
        larger = replace(larger, batch=min(case.batch, 2))
    return larger if math.prod((*larger.shape, *case.taps, case.multiplier)) <= trials._MOST_PRODUCTS else case


def layer(device, seed, is_volume=False):
    """Jobs take turns, and each goes through its twists. One layer in three has size-generic kernels."""
    rng, supported = random.Random(f"sweep {seed}"), runtimes.get(device).device.dtypes
    turn, job = seed // len(JOBS), JOBS[seed % len(JOBS)]
    twists = [twist for twist in trials.TWISTS[job] if (device, twist) != ("cpu", "64_bit_offsets")]
    twist = twists[(turn + seed % len(JOBS)) % len(twists)]
    case = trials.random_case(rng, twist, job, is_volume)
    while case.dtype not in supported:
        case = trials.random_case(rng, twist, job, is_volume)
    typical = (rng.choice([10, 20, 80]), rng.choice([10, 20, 80])) if rng.random() < 1 / 3 else None
    return Layer(device, _enlarged(case, rng), job, twist, typical if case.rank > 1 else None)


def layer_for(device, job, name, seed=0, is_volume=False):
    """The first such layer, from a seed on, that a schedule takes."""
    layers = (layer(device, turn * len(JOBS) + JOBS.index(job), is_volume) for turn in range(seed, seed + 2000))
    target = runtimes.get(device).target
    return next(each for each in layers if trials.offered(each.problem, target, name))
