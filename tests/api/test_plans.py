"""Plans: what they are made from, what they accept later, and what they say about themselves."""

import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from cases import LAYOUTS, Case

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import compile
from depthwise.selection import heuristics

CASE = Case()
X, W, BIAS = CASE.operands()


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {}),
        (X.shape, {}),
        (list(X.shape), {"dtype": "float32"}),
        (X.shape, {"dtype": np.float32}),
        ((X.shape, np.float32), {}),
        ((X.shape, "float32"), {}),
    ],
)
def test_plan_from_an_array_or_a_shape(x, options):
    plan = CASE.plan(x, W, BIAS, **options)
    assert (plan.input_shape, plan.output_shape, plan.dtype, str(plan.device)) == (X.shape, X.shape, X.dtype, "cpu")
    CASE.check(plan(X, out=CASE.blank(X.shape)), CASE.expected(X, W, BIAS))


def test_16_bit_shape_beside_float32_weights():
    case = replace(CASE, dtype="bfloat16", weight_dtype="float32")
    x, w, bias = case.operands()
    case.check(case.plan(x.shape, w, bias, dtype="bfloat16")(x), case.expected(x, w, bias))


def test_plan_keeps_its_own_weights(device):
    w, bias = W.copy(), BIAS.copy()
    plan = CASE.plan(X, w, bias, device=device)
    w[...] = bias[...] = np.nan
    CASE.check(plan(X), CASE.expected(X, W, BIAS))


def test_plan_runs_where_its_example_lives(device):
    x, w, bias = (dw.to_device(array, device) for array in (X, W, BIAS))
    plan = CASE.plan(x, w, bias)
    assert plan.device == plan(x).device == x.device
    CASE.check(plan(x), CASE.expected(X, W, BIAS))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NLC", "NCL"])
def test_other_batches_and_lengths_need_no_compiling(device, layout):
    case = replace(CASE, layout=layout)
    _, w, bias = case.operands()
    plan = case.plan(case.shape, w, bias, device=device)
    compiled = compile.program.cache_info().misses
    for batch, length in [(1, 1), (3, 37), (0, 5), (7, 2050), (2, 64)]:
        x = replace(case, batch=batch, size=(1, length) if case.rank == 1 else case.size).operands()[0]
        expected = case.expected(x, w, bias)
        case.check(plan(x, out=case.blank(expected.shape)), expected)
    assert compile.program.cache_info().misses == compiled


@pytest.mark.parametrize("layout", LAYOUTS)
def test_schedule_can_be_passed_back(device, layout):
    case = replace(CASE, layout=layout)
    operands = case.operands()
    plan = case.plan(*operands, device=device)
    spelled = eval(repr(plan.schedule), {"Schedule": dw.Schedule})
    assert spelled == plan.schedule == pickle.loads(pickle.dumps(plan.schedule))
    again = case.plan(*operands, device=device, schedule=spelled)
    assert (again.schedule, again.source) == (plan.schedule, plan.source)


@pytest.mark.parametrize("device", ["cpu", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_schedule_by_name_or_with_some_options_or_all(device, layout):
    case = replace(CASE, layout=layout, dtype="float16")
    x, w, bias = case.operands()
    problem = case.plan(x, w, bias, device=device)._recipe.problem
    schedules = {recipe.name: recipe.schedule for recipe in heuristics.candidates(problem, runtimes.get(device).target)}
    for name, schedule in schedules.items():
        for asked in (name, dw.Schedule(name, **dict(schedule.options[:1])), schedule):
            plan = case.plan(x, w, bias, device=device, schedule=asked)
            assert plan.schedule.name == name
            assert set(getattr(asked, "options", ())) <= set(plan.schedule.options)
            case.check(plan(x, out=case.blank(x.shape)), case.expected(x, w, bias))


def test_source_and_explanation(device):
    plan = CASE.plan(X, W, BIAS, device=device)
    assert {"cpu": "define ", "opencl": "kernel ", "cuda": "__global__", "gles": "310 es"}[device] in plan.source
    assert "8 channels" in plan.source
    for fact in (str(plan.device), "8 channels", repr(plan.schedule), "chosen for"):
        assert fact in plan.explain()
    assert repr(plan.schedule) in repr(plan)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X[:, 1:], "only the batch may differ"),
        (X[..., :4], "only the batch may differ"),
        (X[None], "x has shape"),
        (X[0, 0], "x has shape"),
        (X.astype(np.float64), "x has type float64, but the plan is for float32"),
        (None, "x is None"),
    ],
)
def test_plan_refuses_another_layer(x, message):
    plan, out = CASE.plan(X, W, BIAS), np.zeros_like(X)
    plan(X, out=np.zeros_like(X))
    with pytest.raises(dw.Error, match=message):
        plan(x, out=out)
    assert not out.any()


def test_plan_refuses_an_array_on_another_device(simulated):
    with pytest.raises(dw.ArgumentError, match="the plan is for cpu"):
        CASE.plan(X, W, BIAS)(dw.to_device(X, simulated))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"schedule": "fastest"}, "schedule is 'fastest'.*can use"),
        (X, {"schedule": 3}, "schedule is 3"),
        (X, {"tune": "hard"}, "tune is 'hard'"),
        (X, {"dtype": "float16"}, "dtype is float16, but x has type float32"),
        (X.shape, {"dtype": "int8"}, "x has type int8.*quant=dw.Quant"),
        (X.shape, {"dtype": "real"}, "dtype has type 'real'"),
        ((X.shape, "float32"), {"dtype": "float16"}, "dtype is float16, but x has type float32"),
        ((2, -9, 10, 8), {}, "must not be negative"),
        ((2, 9.5, 10, 8), {}, "must be integers"),
        ((None, 9, 10, 8), {}, "must be integers"),
        ((2, 2**40, 2**40, 8), {}, "under 2"),
        ((), {}, "x has shape"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(dw.Error, match=message):
        CASE.plan(x, W, BIAS, **options)


@pytest.mark.parametrize("device", ["cpu", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_schedule_options(device, layout):
    case = replace(CASE, layout=layout)
    operands = case.operands()
    schedule = case.plan(*operands, device=device).schedule
    for options in ({"colour": 1}, *({option: -1} for option, _ in schedule.options)):
        with pytest.raises(dw.ArgumentError, match=next(iter(options))):
            case.plan(*operands, device=device, schedule=dw.Schedule(schedule.name, **options))


def test_plan_cannot_be_pickled():
    with pytest.raises(dw.Error, match="plan again"):
        pickle.dumps(CASE.plan(X, W, BIAS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_call_allocates_nothing_like_the_images_size(layout):
    case = replace(CASE, size=(128, 128), layout=layout)
    x, w, bias = case.operands()
    plan, out = case.plan(x, w, bias), case.blank(x.shape)
    tracemalloc.start()
    plan(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    case.check(out, case.expected(x, w, bias))
