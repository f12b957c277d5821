"""Every float schedule with each fused operation, against NumPy."""

from dataclasses import replace

import fused_trials
import numpy as np
import pytest
import trials
from cases import Case
from direct_calls import Call

from depthwise import Activation, runtimes
from depthwise.engine import compile, lower
from depthwise.executable import ExecutableBuilder
from depthwise.problem import fused
from depthwise.problem.fused import Activate, AddTensor, ScaleShift
from depthwise.selection import heuristics

BLOCK = (ScaleShift(), Activate(Activation("relu6"))), (AddTensor(),)


def _trials(device, one_in):
    """By default one in so many combinations of a job, a schedule and a chain runs, with one of the twists."""
    for turn, triple in enumerate(fused_trials.triples(trials.TARGETS[device])):
        for place, twist in enumerate(fused_trials.TWISTS):
            is_sampled = turn % one_in == 0 and place == turn // one_in % 4
            yield pytest.param(device, *triple, twist, turn + place, marks=() if is_sampled else pytest.mark.full)


@pytest.mark.parametrize(
    ("device", "job", "name", "chain", "twist", "seed"),
    [*_trials("cpu", 5), *_trials("opencl", 43), *_trials("gles", 17), *_trials("cuda", 1), *_trials("simulated", 7)],
    indirect=["device"],
)
def test_schedule(device, job, name, chain, twist, seed):
    runtime = runtimes.get(device)
    trials.skip_without_tensor_cores(runtime.target, name, job)
    # Separate launches round between the steps, which a test below covers for 16 bits.
    dtypes = ["float32"] if device == "gles" and chain != "norm" else runtime.device.dtypes
    call, recipe = fused_trials.find(runtime.target, job, name, chain, twist, seed, dtypes)
    call.verify(recipe, device)


@pytest.mark.parametrize("device", ["cpu", "gles", "cuda", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_padding_is_zero_after_the_prologue_whose_result_is_rounded(device, layout):
    call = Call(Case((4, 5), layout=layout, dtype="bfloat16", has_bias=False), prologue=(ScaleShift(),))
    # The shifted input is 1 + 15/4096, which rounds to 1. Unrounded, nine of them would round to more than 9.
    for name, value in {"x": 1, "w": 1, "input_scale": 15 / 4096, "input_shift": 1}.items():
        call.arrays[name][...] = value
    y = call.run(heuristics.choose(call.problem, runtimes.get(device).target), device)["y"]
    planes = np.moveaxis(y, -1, 1) if layout == "NHWC" else y
    assert (planes == np.outer([2, 3, 3, 2], [2, 3, 3, 3, 2])).all()


@pytest.mark.parametrize("device", ["cuda", "simulated"], indirect=True)
def test_half_arithmetic(device):
    call = Call(Case((5, 6), dtype="float16"), "forward", *BLOCK)
    for values in call.arrays.values():
        values[...] = np.rint(values)
    call.verify(heuristics.choose(replace(call.problem, sums_halves=True), runtimes.get(device).target), device)


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.full), "float16"])
def test_an_input_that_is_read_as_a_texture(opencl, dtype):
    call = Call(Case((5, 6), dtype=dtype), "forward", (AddTensor(), *BLOCK[0]), BLOCK[1])
    recipes = trials.offered(call.problem, runtimes.get(opencl).target, "registers")
    call.verify(next(recipe for recipe in recipes if recipe.input_image), opencl)


@pytest.mark.parametrize(("dtype", "layout"), [("float16", "NHWC"), ("bfloat16", "NCHW")])
def test_separate_launches_in_16_bits(gles, dtype, layout):
    chains = fused_trials.CHAINS["everything"](BLOCK[0][1], Activate(Activation("abs")))
    call = Call(Case((5, 7), 3, layout=layout, dtype=dtype), "forward", *chains, spare=3)
    for values in call.arrays.values():  # small integers survive every rounding
        values[...] = np.rint(values)
    call.verify(heuristics.choose(call.problem, runtimes.get(gles).target), gles)


@pytest.mark.parametrize(
    ("device", "has_bias", "chains", "kernels"),
    [
        ("cuda", True, BLOCK, ["registers"]),
        ("gles", True, BLOCK, ["separate_ops", "registers", "separate_ops"]),
        ("gles", False, BLOCK, ["separate_ops", "registers"]),
        ("gles", True, (BLOCK[0][1:], BLOCK[0][1:]), ["registers"]),
        ("gles", True, ((AddTensor(), ScaleShift()), ()), ["separate_ops", "separate_ops", "registers"]),
    ],
)
def test_only_what_a_device_cannot_bind_runs_separately(device, has_bias, chains, kernels):
    target, call = trials.TARGETS[device], Call(Case(has_bias=has_bias), "forward", *chains)
    into, stage = ExecutableBuilder(target), lower.Stage(heuristics.choose(call.problem, target), call.sizes)
    lower.layers([stage], list(call.arrays), None, into)
    executable = into.finish(lambda recipe: compile.write(recipe, "opencl", target))
    launched = [executable.programs[launch.program].kernel for launch in executable.launches]
    assert [kernel.name.removeprefix("depthwise_") for kernel in launched] == kernels
    assert all(len(kernel.pointers) <= target.arrays for kernel in launched)


def test_a_separate_prologue_of_images_that_overlap(gles):
    call = Call(Case((4, 4), 4, layout="NCHW"), prologue=BLOCK[0])
    x = call.arrays["x"]
    # The second image begins two planes into the first.
    call.sizes, recipe = call.sizes._replace(x_image=32), heuristics.choose(call.problem, runtimes.get(gles).target)
    y = call.run(recipe, gles)["y"]
    call.arrays["x"] = np.stack([x[0], np.concatenate([x[0, 2:], x[1, :2]])])
    call.case.check(y, call.expected()["y"])


def test_operands_are_named_by_their_side_and_numbered_if_they_repeat():
    call = Call(Case(dtype="float16"), "forward", BLOCK[0], (AddTensor(), ScaleShift(), AddTensor()))
    assert [operand[:3] for operand in call.problem.operands[3:-1]] == [
        ("input_scale", "float32", "input_channels"),
        ("input_shift", "float32", "input_channels"),
        ("output_residual", "float16", "output"),
        ("output_scale", "float32", "output_channels"),
        ("output_shift", "float32", "output_channels"),
        ("output_residual2", "float16", "output"),
    ]


def test_the_numpy_definitions():
    arrays = {"output_scale": [2, -3], "output_shift": [1, 0.5], "output_residual": [[10, 20], [30, 40]]}
    result = fused.evaluate(BLOCK[0] + BLOCK[1], "output", np.array([[1, -1], [4, 1]]), arrays)
    assert result.tolist() == [[13, 23.5], [36, 40]]
