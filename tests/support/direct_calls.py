"""Runs a chosen recipe on seeded arrays for all its problem's operands, which may include fused operations'."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import trials
from simulator import HOPPER
from views import View

from depthwise import dtypes, reference, runtimes
from depthwise.arrays import inspect
from depthwise.arrays.device import allocate_lasting
from depthwise.engine import lower, specialize
from depthwise.engine.constants import Constants
from depthwise.kernels import Sizes
from depthwise.problem import fused


def with_run_time_sizes(problem):
    """Return the size-generic form of a problem."""
    if problem.cols.size is None:
        return problem
    rows, cols, depth = problem.rows.outputs, problem.cols.outputs, problem.depth.outputs
    return specialize.generic(problem, SimpleNamespace(target=HOPPER), rows, cols, depth)


class Call:
    """One job on a case. With `spare`, the images are slices of tensors that have so many more channels."""

    def __init__(self, case, job="forward", prologue=(), epilogue=None, seed=0, spare=0, **changes):
        self.case, self.job, self.spare = case, job, spare
        layer = trials.layer_of(case, job)
        problem = replace(layer.problem, prologue=prologue, **changes)
        problem = problem if epilogue is None else replace(problem, epilogue=epilogue)
        wider = problem.channels + spare, problem.out_channels + spare
        steps = wider[0] * int(np.prod(layer.size)), wider[1] * int(np.prod(layer.out_size))
        self.sizes = Sizes.of(layer, *steps)
        starts = [
            spare // 2 * (1 if case.is_channels_last else step // n) for step, n in zip(steps, wider, strict=True)
        ]
        access = replace(
            problem.access, alignment=int(np.gcd.reduce([16, *(n * problem.itemsize for n in (*steps, *starts))]))
        )
        if spare and case.is_channels_last:
            access = replace(access, x_pitch=wider[0], y_pitch=wider[1])
        self.problem, rng = replace(problem, access=access), np.random.default_rng(seed)
        shape_of = {
            "input": trials.source_shape(case, job),
            "output": layer.out_shape,
            "weights": (*case.taps[-case.rank :], problem.filters),
            "input_channels": (problem.channels,),
            "output_channels": (problem.out_channels,),
        }
        self.arrays = {}
        for each in self.problem.operands:
            values = rng.standard_normal(shape_of[each.extent])
            if each.extent == "weights":  # rounding is judged at the result's scale, so a clamp must hide no large sum
                values /= np.sqrt(problem.taps)
            # With these coarse values a prologue's arithmetic is exact, up to its rounding to the data's type.
            values = np.rint(values * 64) / 64 if prologue and each.extent.startswith("input") else values
            self.arrays[each.name] = values.astype(dtypes.NUMPY[each.dtype])

    def _chain(self, chain, side, value):
        channels = (-1,) if self.case.is_channels_last else (-1, *(1,) * self.case.rank)
        arrays = {name: each.reshape(channels) if each.ndim == 1 else each for name, each in self.arrays.items()}
        return fused.evaluate(chain, side, value, arrays)

    def expected(self):
        """Compute each result in float64."""
        case, arrays, problem = replace(self.case, activation=None), self.arrays, self.problem
        with np.errstate(all="ignore"):
            x = self._chain(problem.prologue, "input", arrays["x"]).astype(arrays["x"].dtype)
        if self.job == "weight_gradient":
            results = dict(
                zip(("grad_w", "grad_bias"), case.expected_weight_gradients(x, arrays["grad_y"]), strict=True)
            )
            return {name: each for name, each in results.items() if name in arrays}
        if self.job == "input_gradient":
            sums = case.expected_input_gradient(x, arrays["w"])
        else:
            sums = (case.expected if self.job == "forward" else case.expected_transposed)(
                x, arrays["w"], arrays.get("bias")
            )
        return {"y": self._chain(problem.epilogue, "output", sums)}

    def run(self, recipe, device, view=View):
        """Return the arrays that the recipe writes, by name."""
        views, is_moved = {}, self.problem.weight_order == "channels"
        for each in self.problem.operands:
            values = np.full_like(self.arrays[each.name], np.nan) if each.is_written else self.arrays[each.name]
            values = np.moveaxis(values, -1, 0) if each.extent == "weights" and is_moved else values
            axis = 1 if each.is_image and not self.case.is_channels_last else -1
            views[each.name] = view(
                values, device, 77 if each.is_written else np.nan, 0, axis, self.spare * each.is_image
            )
        _launch(
            recipe,
            self.sizes,
            runtimes.get(device),
            {name: inspect(each.array, name).address for name, each in views.items()},
        )
        results = {each.name: views[each.name].read() for each in self.problem.operands if each.is_written}
        return {
            name: np.moveaxis(each, 0, -1) if name == "grad_w" and is_moved else each for name, each in results.items()
        }

    def verify(self, recipe, device, view=View):
        problem, results = self.problem, self.run(recipe, device, view)
        is_gradient = self.job == "weight_gradient"
        terms = self.arrays["grad_y"].size // problem.filters if is_gradient else problem.taps * problem.fan_in
        for name, wanted in self.expected().items():
            ratio = reference.error_ratio(results[name], wanted, results[name].dtype.name, terms)
            assert ratio <= 1, f"{name} is off by {ratio}: {recipe.schedule} on {problem}"


def _launch(recipe, sizes, runtime, addresses):
    stages, names = [lower.Stage(recipe, sizes)], list(addresses)
    executable = lower.build(lambda into: lower.layers(stages, names, None, into), runtime)
    workspace = allocate_lasting(runtime, executable.workspace_bytes) if executable.workspace_bytes else None
    Constants(runtime).load(executable, workspace).run(runtime.default_stream, *addresses.values())
