"""An `Executable` is plain data, and a runner takes its addresses at each call."""

import ctypes
import pickle

import numpy as np
import pytest
import trials
from cases import Case

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import dispatch, lower, specialize
from depthwise.engine.constants import Constants, Weights
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.placement import Placement
from depthwise.executable import Buffer, ExecutableBuilder, Ref

CASE = Case((9, 10), channels=8, batch=3)


def _executable(runtime, w, bias):
    request = Placement(trials.layer_of(CASE), runtime, {}).request(None, is_fixed=True)
    stages, weights = [lower.Stage(specialize.select(request), request.sizes)], Weights({"w": w, "bias": bias})
    return lower.build(lambda into: lower.layers(stages, ("x", "y"), weights, into), runtime)


def test_an_executable_runs_after_it_has_been_pickled(device):
    (x, w, bias), runtime = CASE.operands(), runtimes.get(device)
    executable = pickle.loads(pickle.dumps(_executable(runtime, w, bias)))
    assert [(each.name, each.role, each.nbytes) for each in executable.buffers] == [
        ("x", "input", x.nbytes),
        ("y", "output", x.nbytes),
        ("w", "constant", w.nbytes),
        ("bias", "constant", bias.nbytes),
    ]
    given, y = dw.to_device(x, device), dw.to_device(np.zeros_like(x), device)
    Constants(runtime).load(executable).run(runtime.default_stream, given._tensor.address, y._tensor.address)
    CASE.check(y.numpy(), CASE.expected(x, w, bias))


def test_native_code_can_call_the_cpus_runner_on_new_addresses():
    (_, w, bias), runtime = CASE.operands(), runtimes.get("cpu")
    native = Constants(runtime).load(_executable(runtime, w, bias)).native
    run = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(native.function)
    for seed in range(2):
        y = np.empty_like(x := CASE.operands(seed)[0])
        assert run(native.table, None, (ctypes.c_void_p * 2)(x.ctypes.data, y.ctypes.data)) == 0
        CASE.check(y, CASE.expected(x, w, bias))


def test_scratch_is_apart_while_it_is_in_use_and_is_then_used_again():
    into = ExecutableBuilder(None)
    result = into.buffer(Buffer("y", "output", 1000, 16))
    with into.scratch(300) as outer, into.scratch(10) as inner:
        assert (outer, inner) == (Ref(1, 0), Ref(1, 512))
    with into.lending(result), into.scratch(1000) as lent, into.scratch(20) as beside:
        assert (lent, beside) == (result, Ref(1, 0))
    with into.lending(result), into.scratch(1001) as too_large:
        assert too_large == Ref(1, 0)
    assert into.finish(None).workspace_bytes == 1001


def test_an_absent_bias_is_no_parameter():
    x, w, _ = CASE.operands()
    assert "bias" not in "".join(line for line in CASE.plan(x, w, None).source.splitlines() if line[:1] != ";")


@pytest.mark.parametrize("follows_tuning", [False, True])
def test_a_dispatcher_keeps_its_newest_entries(follows_tuning):
    dispatcher, described = Dispatcher(2, follows_tuning=follows_tuning), []
    for key in "ababcb":
        assert dispatcher.find(key, lambda key: described.append(key) or key.upper(), key) == key.upper()
    assert described == ["a", "b", "c"]
    dispatch.forget()
    assert list(dispatcher.entries) == ([] if follows_tuning else ["b", "c"])
