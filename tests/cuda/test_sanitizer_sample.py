"""A quick sample of every schedule, with no framework loaded, to run under compute-sanitizer.

    compute-sanitizer --tool memcheck --padding 512 python -m pytest tests/cuda/test_sanitizer_sample.py

With --full, every kernel that the tuner may pick runs too, for random layers.
Each array is an allocation of its own exact size. Without the padding, a stray access may land unseen in the next one.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
import sweeps
import trials
from cases import Case
from quantized_cases import QuantizedCase
from simulator import HOPPER

import depthwise as dw
from depthwise import runtimes

SAME_7 = ((3, 3), (3, 3))
LAYERS = [
    Case((14, 14), 16),
    Case((13, 11), 5, (3, 5), batch=3, multiplier=2, stride=(2, 1), dilation=(1, 2), dtype="float16"),
    Case((28, 28), 16, (7, 7), padding=SAME_7, dtype="bfloat16", activation="relu"),
    Case((7, 7), 6, batch=19, dtype="bfloat16"),
    Case((9, 75), 3, (7, 7), padding=SAME_7, dtype="float16"),
]
CASES = [
    *(replace(layer, layout=layout) for layer in LAYERS for layout in ("NHWC", "NCHW")),
    Case((1, 256), 8, (1, 4), padding=((0, 0), (3, 0)), layout="NCL", dtype="bfloat16"),
    Case((1, 77), 3, (1, 5), layout="NCL"),
    Case((1, 77), 6, (1, 5), layout="NLC"),
]
QUANTIZED = [QuantizedCase.like(case, random.Random(turn)) for turn, case in enumerate(CASES)]
STRIDED = [Case((14, 14), 16, stride=(2, 2), layout=layout) for layout in ("NHWC", "NCHW")]


@pytest.fixture(autouse=True)
def no_pool(monkeypatch):
    """The driver's pool would lay the arrays side by side."""
    if "cuda" not in runtimes.missing_backends():
        monkeypatch.setattr(runtimes.get("cuda"), "_has_pools", False)


def _offers(device, name, job, cases):
    """The cases that a schedule takes, each with its candidates."""
    target = runtimes.get(device).target
    trials.skip_without_tensor_cores(target, name, job)
    offers = [(case, trials.offered(trials.layer_of(case, job).problem, target, name)) for case in cases]
    offers = [(case, recipes) for case, recipes in offers if recipes]
    assert offers
    return offers


@pytest.mark.parametrize(
    ("job", "name"), [(job, name) for job in ("forward", "quantized") for name in trials.schedules(HOPPER, job)]
)
def test_schedule(cuda, job, name):
    rng = random.Random(name)
    for turn, (case, recipes) in enumerate(_offers(cuda, name, job, CASES if job == "forward" else QUANTIZED)):
        x, w, bias = case.operands()
        expected = case.expected(x, w, bias)
        schedule = rng.choice(recipes).schedule if turn % 3 == 1 else name
        plan = case.plan(x, w, bias, device=cuda, schedule=schedule)
        out = dw.to_device(case.blank(expected.shape), cuda)
        case.check(plan(dw.to_device(x, cuda), out=out), expected, plan.schedule)


@pytest.mark.parametrize(
    ("job", "name"),
    [(job, name) for job in ("input_gradient", "weight_gradient") for name in trials.schedules(HOPPER, job)],
)
def test_gradient_schedule(cuda, job, name):
    rng = random.Random(name)
    for turn, (case, _) in enumerate(_offers(cuda, name, job, [*CASES, *STRIDED])):
        (x, w, _), grad = case.operands(), case.normal(trials.layer_of(case).out_shape)
        given = dw.to_device(grad, cuda)
        # In the layout's own order, for which the offers were made.
        axis, form = (-1, "HWC") if case.is_channels_last else (0, "CHW")
        stored = np.moveaxis(w, -1, axis).copy()
        with trials.forced(name, rng.choice if turn % 3 == 1 else trials.cheapest) as taken:
            if job == "input_gradient":
                result = case.input_gradient(
                    given, stored, x.shape, weight_layout=form, out=dw.to_device(case.blank(x.shape), cuda)
                )
                case.check_input_gradient(result, case.expected_input_gradient(grad, w), taken)
            else:
                grad_w, grad_bias = case.weight_gradient(
                    dw.to_device(x, cuda), given, stored.shape, weight_layout=form, bias=True
                )
                results = np.moveaxis(grad_w.numpy(), axis, -1), grad_bias
                case.check_weight_gradients(results, case.expected_weight_gradients(x, grad), grad, taken)


@pytest.fixture
def small_layers(monkeypatch):
    """A layer has up to hundreds of candidates, and the reference is computed for each."""
    monkeypatch.setattr(trials, "_MOST_PRODUCTS", 60_000)


def _run_every_candidate(layer, name=None):
    calls = [layer, *layer.resized(random.Random(0), 1)]
    recipes = [recipe for recipe in layer.contenders() if name in (None, recipe.name)]
    assert recipes
    print(len(recipes), "kernels for", layer)  # which -rP shows
    for recipe in recipes:
        for call in calls:
            call.run(recipe)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(25))
def test_every_candidate(cuda, seed, small_layers):
    _run_every_candidate(sweeps.layer(cuda, seed))


@pytest.mark.full
@pytest.mark.parametrize("device", ["cuda", "simulated"], indirect=True)
@pytest.mark.parametrize(
    ("job", "name"), [(job, name) for job in sweeps.JOBS for name in trials.schedules(HOPPER, job)]
)
def test_every_candidate_of_each_schedule(device, job, name, small_layers):
    """Few random layers suit some of the schedules."""
    trials.skip_without_tensor_cores(runtimes.get(device).target, name, job)
    _run_every_candidate(sweeps.layer_for(device, job, name, 20 + len(name)), name)
