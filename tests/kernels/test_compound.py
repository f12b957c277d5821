"""Every schedule for y with its statistics, and for both gradients through the norms around a layer, against NumPy."""

from dataclasses import replace

import compound_calls
import numpy as np
import pytest
import trials
from cases import UNPADDED, Case
from compound_calls import ACTIVATIONS, TASKS, TWISTS, CompoundCall

from depthwise import Activation, ArgumentError, Schedule, reference, runtimes
from depthwise.engine import specialize
from depthwise.problem import backward
from depthwise.problem.derivatives import times_derivative
from depthwise.problem.fused import Activate, AddTensor, ScaleShift
from depthwise.runtimes.cpu.threads import num_threads
from depthwise.selection import heuristics, results
from depthwise.selection.entries import Winner

RELU6 = Activation("relu6")
NORM = (ScaleShift(), Activate(RELU6))


def _trials(device, one_in, seeds=4):
    """By default one in so many combinations of a task, a schedule and a twist runs, with its first seed."""
    names = [(task, name) for task in TASKS for name in compound_calls.schedules(trials.TARGETS[device], task)]
    for turn, (task, name) in enumerate(names):
        for place, twist in enumerate(TWISTS):
            for seed in range(seeds):
                is_sampled = seed == 0 and (turn + place) % one_in == 0
                yield pytest.param(device, task, name, twist, seed, marks=() if is_sampled else pytest.mark.full)


@pytest.mark.parametrize(
    ("device", "task", "name", "twist", "seed"),
    [*_trials("cpu", 3), *_trials("simulated", 3), *_trials("opencl", 23, 1), *_trials("cuda", 1)],
    indirect=["device"],
)
def test_schedule(device, task, name, twist, seed):
    call, recipe = compound_calls.find(runtimes.get(device).target, task, name, twist, seed)
    call.verify(recipe, device)


def _each_schedule(call, device):
    """Yield the cheapest candidate of every schedule that takes the call."""
    target = runtimes.get(device).target
    for kind in heuristics.kinds_for(call.problem, target):
        if recipes := compound_calls.offered(call.problem, target, kind.name):
            yield min(recipes, key=lambda recipe: recipe.cost())


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_mean_far_from_zero_leaves_the_variance_accurate(device, layout):
    call = CompoundCall(Case((12, 12), layout=layout, padding=UNPADDED), "statistics")
    call.arrays["bias"][...] = 1e4
    call.arrays["x"] += 1e4
    for recipe in _each_schedule(call, device):
        found = call.verify(recipe, device)
        wanted = found["y"].astype(float).var(call.pixel_axes)
        np.testing.assert_allclose(found["output_variance"], wanted, rtol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
def test_no_single_outlier_spoils_the_variance(device):
    call = CompoundCall(Case((24, 24), 2, batch=1, layout="NCHW"), "statistics")
    for recipe in _each_schedule(call, device):
        for place in (6, 12, 18):  # where the pivot is sampled
            call.arrays["x"][...] = 0
            call.arrays["x"][..., place, place] = 1e3
            found = call.run(recipe, device)
            wanted = found["y"].astype(float).var(call.pixel_axes)
            np.testing.assert_allclose(found["output_variance"], wanted, rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
def test_one_value_for_each_channel_has_no_variance(device):
    call = CompoundCall(Case((1, 1), batch=1, dtype="bfloat16"), "statistics")
    for recipe in _each_schedule(call, device):
        found = call.run(recipe, device)
        assert (found["output_mean"] == found["y"].ravel()).all()
        assert not found["output_variance"].any()


@pytest.mark.parametrize("device", ["cpu", "simulated", "cuda"], indirect=True)
def test_an_empty_batch_has_zero_gradients(device):
    call = CompoundCall(Case(batch=1), "both_gradients", NORM, RELU6)
    call.sizes = call.sizes._replace(batch=0)
    for recipe in _each_schedule(call, device):
        assert not any(each.any() for name, each in call.run(recipe, device).items() if name != "grad_x")


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", "float64"), ("simulated", "bfloat16"), ("cuda", "float16")], indirect=["device"]
)
@pytest.mark.parametrize(
    "activation", [pytest.param(each, marks=pytest.mark.full) for each in ACTIVATIONS[1:]], ids=repr
)
def test_each_activation_on_both_sides(device, dtype, activation):
    call = CompoundCall(Case((6, 7), dtype=dtype), "both_gradients", (ScaleShift(), Activate(activation)), activation)
    call.arrays["input_scale"][0] = call.arrays["output_scale"][1] = 0
    for recipe in _each_schedule(call, device):
        call.verify(recipe, device)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_the_numpy_derivatives_match_finite_differences(activation):
    x, step = np.arange(-7, 7, 0.25) + 0.1, 1e-6
    slopes = (reference.activate(x + step, activation) - reference.activate(x - step, activation)) / (2 * step)
    np.testing.assert_allclose(times_derivative(np.full_like(x, 3), activation, x), 3 * slopes, atol=1e-7)


def test_kinks_have_pytorchs_derivatives():
    kinks = {
        "relu": ([0], [0]),
        "relu6": ([0, 6], [0, 0]),
        "leaky_relu": ([0], [0.01]),
        "hard_swish": ([-3, 3], [0, 1]),
    }
    for name, (x, wanted) in kinks.items():
        assert times_derivative(np.ones(len(x)), Activation(name), np.array(x)).tolist() == wanted


@pytest.mark.parametrize("layout", ["NHWC", "NCL"])
def test_the_parts_are_the_problems_that_the_gradient_functions_make(layout):
    """Stored tuning results are found by these problems."""
    case = Case(stride=(2, 2), multiplier=2, layout=layout)
    weights, inputs = (trials.layer_of(case, job).problem for job in ("weight_gradient", "input_gradient"))
    assert backward.parts(replace(weights, computes="both_gradients")) == (weights, inputs)


@pytest.mark.parametrize("prologue", [(AddTensor(),), NORM[::-1], (Activate(Activation("sqrt")),)])
def test_a_chain_with_no_fused_gradient_is_refused(prologue):
    with pytest.raises(ArgumentError, match="cannot be fused"):
        heuristics.choose(CompoundCall(Case(), "both_gradients", prologue).problem, trials.TARGETS["cpu"])


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("task", TASKS)
def test_every_run_gives_the_same_bits(device, task):
    call = CompoundCall(Case((28, 28), 24, batch=16), task, NORM, RELU6)
    for recipe in _each_schedule(call, device):
        with num_threads(1):
            first = call.run(recipe, device)
        for _ in range(3):
            assert all(each.tobytes() == first[name].tobytes() for name, each in call.run(recipe, device).items())


def test_a_gradient_that_was_tuned_on_its_own_keeps_its_schedule(own_cache):
    runtime, problem = runtimes.get("cpu"), CompoundCall(Case((56, 56), 96), "both_gradients").problem
    assert specialize.loaded_choice(problem, runtime, None).name == "packed"
    tuned = Schedule("direct", run=64)
    results.store(backward.parts(problem)[0], runtime.device, Winner("rapid", 1.0, tuned, 1.0, 2.0, 1, 2))
    assert specialize.loaded_choice(problem, runtime, None).parts[0].schedule == tuned
    # A result for both gradients at once has raced against that one.
    whole = heuristics.choose(problem, runtime.target).schedule
    results.store(problem, runtime.device, Winner("rapid", 1.0, whole, 1.0, 2.0, 1, 2))
    assert specialize.loaded_choice(problem, runtime, None).schedule == whole


@pytest.mark.parametrize(("taps", "name"), [(3, "strips"), (13, "separate")])
def test_the_cost_model_fuses_small_filters_alone(taps, name):
    case = Case((28, 28), 64, (taps, taps), batch=1, dtype="bfloat16", has_bias=False)
    for task in TASKS:
        assert heuristics.choose(CompoundCall(case, task, NORM, RELU6).problem, trials.TARGETS["cuda"]).name == name


@pytest.mark.parametrize("device", ["simulated", "cuda"], indirect=True)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", ["strips", "staged_strips"])
@pytest.mark.parametrize("ahead", [0, 1])
def test_threads_that_take_several_rounds_of_several_steps(device, task, name, ahead):
    layout = "NHWC" if name == "strips" else "NCHW"
    call = CompoundCall(Case((11, 6), 8, batch=13, layout=layout, stride=(1 + ahead, 1)), task, NORM, RELU6)
    target = replace(runtimes.get(device).target, units=1, groups_per_unit=2)
    group = {"members": 4, "lanes": 2} if name == "strips" else {"steps": 2, "images": 2}
    options = Schedule(name, rows=2, columns=2, span=4, registers=128, ahead=ahead, **group)
    recipe = heuristics.choose(call.problem, target, options)
    division = recipe.estimate_for(call.sizes).division
    assert division.rounds > 2 and division.steps > 1
    call.verify(recipe, device)
