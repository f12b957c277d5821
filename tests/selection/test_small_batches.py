"""A GPU runs a few images in smaller tiles than many."""

import random
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import LAYOUTS, Case, on_host
from quantized_cases import QuantizedCase

import depthwise as dw
from depthwise.engine import compile, dispatch
from depthwise.kernels import Sizes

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


@pytest.mark.parametrize("device", ["simulated", "cuda"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_float32_image_has_the_same_bits_in_any_batch(device, layout):
    case = replace(LAYER, layout=layout)
    x, w, bias = case.operands()
    alone, together = (on_host(case.convolve(dw.to_device(each, device), w, bias)) for each in (x[:1], x))
    np.testing.assert_array_equal(alone[0], together[0])
