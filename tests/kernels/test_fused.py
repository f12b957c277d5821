"""Every float schedule with each fused operation, against NumPy."""

from dataclasses import replace

import fused_trials
import numpy as np
import pytest
import trials
from cases import Case
from direct_calls import Call

from depthwise import Activation, runtimes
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
    [*_trials("cpu", 3), *_trials("opencl", 43), *_trials("cuda", 1), *_trials("simulated", 5)],
    indirect=["device"],
)
def test_schedule(device, job, name, chain, twist, seed):
    runtime = runtimes.get(device)
    trials.skip_without_tensor_cores(runtime.target, name, job)
    call, recipe = fused_trials.find(runtime.target, job, name, chain, twist, seed, runtime.device.dtypes)
    call.verify(recipe, device)


@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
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
