"""A plan that is called often hands its calls to native code, which must decline all other forms of call."""

import gc
import sys
from dataclasses import replace

import numpy as np
import pytest
from cases import Case
from processes import run_python, run_script
from quantized_cases import QuantizedCase

import depthwise as dw
from depthwise.arrays import host
from depthwise.engine import calls

CASE = Case((6, 6), channels=8)


def warmed(case=CASE):
    x, w, bias = case.operands()
    plan = case.plan(x, w, bias)
    for _ in range(20):
        plan(x)
    assert plan._native(x, None) is not None
    return plan, x, lambda x: case.expected(x, w, bias)


@pytest.mark.parametrize(
    "case",
    [
        CASE,
        replace(CASE, layout="NCHW", dtype="float16"),
        replace(CASE, dtype="bfloat16", stride=(2, 2)),
        Case((40, 41), channels=64),
        QuantizedCase((9, 7), channels=40),
    ],
    ids=str,
)
def test_results_are_right_with_no_python_between(case, monkeypatch):
    plan, _, expected = warmed(case)
    monkeypatch.setattr(calls, "run", lambda *_: pytest.fail("Python repeated the call"))
    x = case.operands(1)[0]
    case.check(y := plan(x), expected(x))
    out = np.zeros_like(y)
    assert plan(x, out=out) is out
    np.testing.assert_array_equal(out, y)


def _misaligned(x):
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


OTHER_FORMS = {
    "batch": lambda x: x[:1],
    "rank": lambda x: x[0],
    "strides": lambda x: x.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3),
    "reversed": lambda x: x[:, ::-1].copy()[:, ::-1],
    "misaligned": _misaligned,
    "byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "dtype": lambda x: x.view(np.int32),
    "subclass": lambda x: np.ma.masked_array(x),
    "list": lambda x: x.tolist(),
    "number": lambda x: 1.5,
    "bare object": lambda x: object(),
}


@pytest.mark.parametrize("change", OTHER_FORMS.values(), ids=OTHER_FORMS)
def test_other_forms_are_declined(change):
    plan, x, _ = warmed()
    assert plan._native(change(x), None) is None
    assert plan._native(x, change(np.zeros_like(x))) is None


def test_a_bad_out_is_still_refused():
    plan, x, expected = warmed()
    frozen = np.zeros_like(x)
    frozen.flags.writeable = False
    with pytest.raises(dw.ArgumentError, match="read-only"):
        plan(x, out=frozen)
    memory = np.tile(x.ravel(), 3)
    given = memory[x.size : 2 * x.size].reshape(x.shape)
    for start in (1, x.size, 2 * x.size - 1):
        with pytest.raises(dw.ArgumentError, match="overlaps"):
            plan(given, out=memory[start : start + x.size].reshape(x.shape))
    for start in (0, 2 * x.size):
        CASE.check(plan._native(given, memory[start : start + x.size].reshape(x.shape)), expected(x))


def test_in_place():
    case = Case((5, 5), 8, (1, 1), padding=((0, 0), (0, 0)))
    plan, x, expected = warmed(case)
    wanted = expected(x)
    assert plan._native(x, x) is x
    case.check(x, wanted)


def test_a_strided_out_stays_with_python():
    x, w, bias = CASE.operands()
    plan, wide = CASE.plan(x, w, bias), np.zeros((*x.shape[:3], 16), x.dtype)
    for _ in range(20):
        plan(x, out=wide[..., :8])
    CASE.check(plan(x), CASE.expected(x, w, bias))
    CASE.check(wide[..., :8], CASE.expected(x, w, bias))
    assert not wide[..., 8:].any()


def test_references_are_counted():
    plan, x, _ = warmed()
    out = plan(x)
    gc.collect()
    before = [sys.getrefcount(each) for each in (x, out, None)]
    for _ in range(1000):
        plan(x, out=out), plan(x), plan._native(1, 2)
    after = [sys.getrefcount(each) for each in (x, out, None)]
    assert after[:2] == before[:2]
    assert abs(after[2] - before[2]) < 100
    fresh = plan(x)
    assert sys.getrefcount(fresh) == sys.getrefcount(out)


def test_a_failed_allocation_is_raised(monkeypatch):
    def refuse(*_):
        raise dw.OutOfMemoryError("no memory")

    plan, x, _ = warmed()
    monkeypatch.setattr(host, "aligned_empty", refuse)
    with pytest.raises(dw.OutOfMemoryError):
        plan(x)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_new_thread_count_is_heeded():
    code = """
        import os
        import depthwise as dw
        from cases import Case
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(8)
        dw.set_num_threads(1)
        case = Case((56, 56), channels=32)
        x, w, bias = case.operands()
        plan = case.plan(x, w, bias)
        results = [plan(x) for _ in range(20)]
        before = len(os.listdir("/proc/self/task"))
        dw.set_num_threads(3)
        assert (plan._native(x, None) == results[0]).all()
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code) == "2"


def test_exit_under_daemon_threads(tmp_path):
    code = """
        import threading, time
        from cases import Case
        case = Case((40, 41), channels=64)
        x, w, bias = case.operands()
        plan = case.plan(x, w, bias)
        for _ in range(20):
            plan(x)
        def work():
            while True:
                plan(x)
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """
    assert run_script(tmp_path, code) == (0, "", "")
