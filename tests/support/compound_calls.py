"""Calls with several results: y with its statistics, and both gradients through the norms on either side."""

import random
from dataclasses import replace

import numpy as np
import pytest
import trials
from direct_calls import Call, with_run_time_sizes
from views import View

from depthwise import Activation, dtypes
from depthwise.problem.derivatives import DIFFERENTIABLE, times_derivative
from depthwise.problem.fused import Activate, ChannelStatistics, NormGradient, ScaleShift
from depthwise.selection import heuristics

TASKS = ("statistics", "both_gradients")
TWISTS = (
    "plain",
    "other_weight_order",
    "float32_weights",
    "channel_slice",
    "any_size",
    "not_finite",
    "64_bit_offsets",
    "large_batch",
    "wide_image",
)
ACTIVATIONS = [Activation(name, **{"lower": -0.5, "upper": 1} if name == "clamp" else {}) for name in DIFFERENTIABLE]


class CompoundCall(Call):
    """With `after`, the gradient comes through a norm with that activation."""

    def __init__(self, case, task, prologue=(), after=None, seed=0, spare=0, **changes):
        case = replace(case, activation=None)
        if task == "statistics":
            super().__init__(case, "forward", prologue, (ChannelStatistics(),), seed, spare, **changes)
        else:
            changes |= {"computes": task, "grad_prologue": (NormGradient(after),) if after else ()}
            super().__init__(case, "weight_gradient", prologue, (), seed, spare, **changes)
        # With coarse values no rounding moves an argument across an activation's kink, and many lie on one.
        for each in self.problem.operands:
            if each.name == "x" or each.name.startswith(("input_", "output_")):
                values = self.arrays[each.name]
                values[...] = np.rint(values.astype(float) * 8) / 8
        self.pixel_axes = tuple(
            axis for axis in range(case.rank + 2) if axis != (case.rank + 1 if case.is_channels_last else 1)
        )

    def _per_channel(self, name):
        return np.expand_dims(self.arrays[name].astype(float), self.pixel_axes)

    def expected_with_scales(self, results):
        """Return each result in float64, with the sum of the magnitudes of its terms."""
        case, arrays, problem, axes = self.case, self.arrays, self.problem, self.pixel_axes
        x, w = arrays["x"].astype(float), arrays["w"].astype(float)
        a = self._chain(problem.prologue, "input", x).astype(arrays["x"].dtype).astype(float)
        if problem.task == "statistics":
            bias, stored = arrays.get("bias"), results["y"].astype(np.longdouble)
            return {
                "y": (case.expected(a, w, bias), case.expected(abs(a), abs(w), None if bias is None else abs(bias))),
                "output_mean": (stored.mean(axes), abs(stored).mean(axes)),
                "output_variance": (stored.var(axes), np.ptp(stored, axes) ** 2),
            }
        e = self._chain(problem.grad_prologue, "output", arrays["grad_y"])
        size = abs(e)
        if problem.grad_prologue:
            size += abs(arrays["grad_y"] * self._per_channel("output_scale")) + abs(self._per_channel("output_offset"))
            size += abs(arrays["output_saved"] * self._per_channel("output_slope"))
        sums = zip(case.expected_weight_gradients(a, e), case.expected_weight_gradients(abs(a), size), strict=True)
        expected = {name: pair for name, pair in zip(("grad_w", "grad_bias"), sums, strict=True) if name in arrays}
        d, size = case.expected_input_gradient(e, w), case.expected_input_gradient(size, abs(w))
        if problem.prologue and isinstance(last := problem.prologue[-1], Activate):
            d = times_derivative(d, last.activation, self._chain(problem.prologue[:-1], "input", x))
        if not problem.has_input_norm:
            return expected | {"grad_x": (d, size)}
        scale, centered = self._per_channel("input_scale"), x - self._per_channel("input_center")
        return expected | {
            "grad_x": (d * scale, size * abs(scale)),
            "grad_input_shift": (d.sum(axes, np.longdouble), size.sum(axes)),
            "grad_input_scale": ((d * centered).sum(axes, np.longdouble), (size * abs(centered)).sum(axes)),
        }

    def verify(self, recipe, device, view=View):
        """Check every result, allowing for the roundings of its terms, and return them all."""
        problem, results = self.problem, self.run(recipe, device, view)
        stored, summed = (
            float(dtypes.float_facts(each).eps) for each in (problem.dtype, dtypes.accumulator(problem.dtype))
        )
        with np.errstate(all="ignore"):
            for name, (wanted, scale) in self.expected_with_scales(results).items():
                got, is_finite = results[name].astype(float), np.isfinite(wanted)
                assert (np.isfinite(got) == is_finite).all(), (
                    f"{name} is not finite where it should be: {recipe.schedule} on {problem}"
                )
                # Nothing rounds to the data's type between a plain layer's products, or after y is stored.
                is_rounded = bool(problem.prologue or problem.grad_prologue) and not name.startswith("output_")
                own = dtypes.float_facts(results[name].dtype.name)
                allowed = np.nan_to_num(scale, nan=np.inf) * (24 * summed + 1.5 * stored * is_rounded)
                allowed += abs(wanted) * float(own.eps) + float(own.smallest_subnormal) + summed * summed
                worst = (abs(got - wanted) / allowed)[is_finite].max(initial=0)
                assert worst <= 1, f"{name} is off by {worst}: {recipe.schedule} on {problem}"
        return results


def offered(problem, target, name):
    kind = next(kind for kind in heuristics.kinds_for(problem, target) if kind.name == name)
    recipes = [] if kind.unsupported_reason(problem, target) else kind.candidates(problem, target)
    return [each for each in recipes if each.invalid_reason() is None]


def schedules(target, task):
    return [kind.name for kind in heuristics.kinds_for(CompoundCall(trials.Case(), task).problem, target)]


def find(target, task, name, twist, seed, is_volume=False):
    """Return a random call and one of the schedule's candidates for it. The twist is dropped if it has none."""
    rng = random.Random(f"{task} {name} {twist} {seed}")
    for attempt in range(2000):
        twist = twist if attempt < 200 else "plain"
        case = trials.random_case(rng, twist, is_volume=is_volume)
        prologue = rng.choice(
            [
                (),
                (ScaleShift(),),
                *[(ScaleShift(), Activate(rng.choice(ACTIVATIONS)))] * 3,
                (Activate(rng.choice(ACTIVATIONS)),),
            ]
        )
        after = rng.choice([None, ACTIVATIONS[0], rng.choice(ACTIVATIONS)])
        spare = rng.choice([1, 3, 8, 16]) if twist == "channel_slice" else 0
        changes = (
            {"weight_order": "channels" if case.is_channels_last else "taps"} if twist == "other_weight_order" else {}
        )
        if twist == "not_finite":  # activations differ in what they make of an infinity
            prologue, after = prologue[:1] * (prologue[:1] == (ScaleShift(),)), None
        call = CompoundCall(case, task, prologue, after, seed, spare, **changes)
        problem = with_run_time_sizes(call.problem) if twist == "any_size" else call.problem
        problem = replace(problem, access=replace(problem.access, wide=twist == "64_bit_offsets"))
        if recipes := offered(problem, target, name):
            for values in (call.arrays.get(each) for each in ("x", "grad_y") if twist == "not_finite"):
                if values is not None:
                    values.flat[[0, rng.randrange(values.size), -1]] = rng.sample([np.nan, np.inf, -np.inf], 3)
            return call, rng.choice(recipes)
    pytest.fail(f"schedule {name!r} took no layer")
