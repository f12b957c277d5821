"""A quick sample of every schedule, with no framework loaded, to run under compute-sanitizer.

    compute-sanitizer --tool memcheck python -m pytest tests/cuda/test_sanitizer_sample.py

Each array is an allocation of its own exact size, so that a stray access falls outside it.
"""

import random
from dataclasses import replace

import pytest
import trials
from cases import Case

import depthwise as dw
from depthwise import runtimes

SAME_7 = ((3, 3), (3, 3))
LAYERS = [
    Case((14, 14), 16),
    Case((13, 11), 5, (3, 5), batch=3, multiplier=2, stride=(2, 1), dilation=(1, 2), dtype="float16"),
    Case((28, 28), 16, (7, 7), padding=SAME_7, dtype="bfloat16", activation="relu"),
    Case((9, 75), 3, (7, 7), padding=SAME_7, dtype="float16"),
]
CASES = [
    *(replace(layer, layout=layout) for layer in LAYERS for layout in ("NHWC", "NCHW")),
    Case((1, 256), 8, (1, 4), padding=((0, 0), (3, 0)), layout="NCL", dtype="bfloat16"),
    Case((1, 77), 3, (1, 5), layout="NCL"),
    Case((1, 77), 6, (1, 5), layout="NLC"),
]


@pytest.mark.parametrize("name", trials.GPU_SCHEDULES)
def test_schedule(cuda, name):
    target, rng = runtimes.get(cuda).target, random.Random(name)
    if name in trials.TENSOR_CORE_SCHEDULES and not target.matrix_products:
        pytest.skip("this GPU has no tensor cores that the schedule can use")
    offers = [(case, trials.offered(trials.layer_of(case).problem, target, name)) for case in CASES]
    offers = [(case, recipes) for case, recipes in offers if recipes]
    assert offers
    for turn, (case, recipes) in enumerate(offers):
        x, w, bias = case.operands()
        expected = case.expected(x, w, bias)
        schedule = rng.choice(recipes).schedule if turn % 3 == 1 else name
        plan = case.plan(x, w, bias, device=cuda, schedule=schedule)
        out = dw.to_device(case.blank(expected.shape), cuda)
        case.check(plan(dw.to_device(x, cuda), out=out), expected, plan.schedule)
