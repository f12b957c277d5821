"""A GPU runs a few images in smaller tiles than many."""

import random
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import LAYOUTS, Case, on_host
from quantized_cases import QuantizedCase

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import compile, dispatch
from depthwise.kernels import Sizes
from depthwise.selection import results
from depthwise.selection.entries import Winner

LAYER = Case((14, 14), 96, (5, 5), padding=((2, 2), (2, 2)), batch=4)


def _groups_for_one_image(call, x):
    with trials._launches() as launched:
        call(x)
    [recipe] = launched
    return recipe.work(Sizes(1, 0, 0, 14, 14, 14, 14))


@pytest.fixture(autouse=True)
def no_calls_remembered():
    dispatch.forget()
    yield
    dispatch.forget()


@pytest.mark.parametrize("case", [LAYER, replace(LAYER, layout="NCHW"), QuantizedCase.like(LAYER, random.Random(0))])
def test_one_image_is_shared_among_more_groups(simulated, case):
    x, w, bias = case.operands()

    def call(images):
        case.check(case.convolve(images, w, bias, device=simulated), case.expected(images, w, bias))

    assert _groups_for_one_image(call, x[:1]) > _groups_for_one_image(call, x)


def test_a_plan_for_one_image_has_the_kernel_for_many_ready(simulated, monkeypatch):
    x, w, bias = LAYER.operands()
    plan = LAYER.plan(x[:1].shape, w, bias, device=simulated)
    monkeypatch.setattr(compile, "_load", lambda *arguments: pytest.fail("a kernel was compiled"))
    assert _groups_for_one_image(plan, x[:1]) > _groups_for_one_image(plan, x)


def test_a_plan_for_many_images_compiles_nothing_for_one(simulated, monkeypatch):
    x, w, bias = LAYER.operands()
    plan = LAYER.plan(x.shape, w, bias, device=simulated)
    monkeypatch.setattr(compile, "_load", lambda *arguments: pytest.fail("a kernel was compiled"))
    assert _groups_for_one_image(plan, x[:1]) == _groups_for_one_image(plan, x)


def test_one_long_sequence_gets_the_tiles_of_a_large_batch(simulated):
    w = np.ones((31, 512), np.float16)
    shapes = ((1, 500, 512), (1, 65536, 512), (64, 500, 512))
    short, long, many = (dw.plan(shape, w, layout="NLC", device=simulated).schedule for shape in shapes)
    assert short != long == many


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tiny_image_gets_no_schedule_of_last_resort(simulated, layout):
    case = Case((7, 7), 32, batch=1, layout=layout)
    assert case.plan(*case.operands(), device=simulated).schedule.name not in ("gather", "im2col")


def test_gradients_are_the_same_kernels_alone_and_together(simulated):
    """Otherwise tuning the one would not help the other."""
    case = replace(LAYER, batch=1)
    (x, w, _), grad = case.operands(), case.normal(trials.layer_of(case).out_shape)
    with trials._launches() as launched:
        case.input_gradient(grad, w, x.shape, device=simulated)
    assert [recipe.problem.is_lone for recipe in launched] == [False]


def test_a_result_for_a_small_batch_leaves_large_ones_alone(simulated, own_cache):
    x, w, bias = LAYER.operands()
    device, slow = runtimes.get(simulated).device, dw.Schedule("im2col")

    def planned(images):
        return LAYER.plan(images.shape, w, bias, device=simulated)

    def store(images, schedule):
        results.store(planned(images)._recipe.problem, device, Winner("rapid", 1, schedule, 1, 2, len(images), 5))

    store(x[:1], slow)
    assert planned(x[:1]).schedule.name == "im2col" != planned(x).schedule.name
    store(x, dw.Schedule("patches", unroll=0, lanes=4))
    assert [planned(each).schedule.name for each in (x[:1], x)] == ["im2col", "patches"]


@pytest.mark.parametrize("device", ["opencl", "gles"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_back_ends_run_the_small_tiles(device, layout, monkeypatch):
    runtime, case = runtimes.get(device), replace(LAYER, layout=layout, batch=1)
    monkeypatch.setattr(runtime, "device", replace(runtime.device, is_gpu=True))
    with trials._launches() as launched:
        case.verify(device)
    assert launched and all(recipe.problem.is_lone for recipe in launched)


@pytest.mark.parametrize("device", ["simulated", "cuda"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_float32_image_has_the_same_bits_in_any_batch(device, layout):
    case = replace(LAYER, layout=layout)
    x, w, bias = case.operands()
    alone, together = (on_host(case.convolve(dw.to_device(each, device), w, bias)) for each in (x[:1], x))
    np.testing.assert_array_equal(alone[0], together[0])
