"""The CPU's native threads, and calls from several Python threads and forked processes."""

import ctypes.util
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from cases import Case
from processes import run_python

import depthwise as dw
from depthwise.runtimes.cpu import quota, threads

LARGE = Case((56, 57), channels=32, batch=3)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs affinity, fork and /proc")


@pytest.fixture
def eight_cores(monkeypatch):
    """Lets the pool have more threads than this machine may have cores."""
    monkeypatch.setattr(threads, "allowed_cores", lambda: set(range(8)))
    monkeypatch.setattr(quota, "cores", lambda: None)
    monkeypatch.delenv("DEPTHWISE_NUM_THREADS", raising=False)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NLC", "NCL"])
def test_any_number_of_threads_gives_the_same_bits(eight_cores, layout):
    case = replace(LARGE, layout=layout, size=(1, 3001) if "L" in layout else LARGE.size)
    x, w, bias = case.operands()
    plan, results = case.plan(x, w, bias), set()
    for count in (1, 2, 3, 8, 2) * 4:
        dw.set_num_threads(count)
        assert dw.get_num_threads() == count
        y = plan(x, out=case.blank(x.shape))
        results.add(y.tobytes())
    assert len(results) == 1
    case.check(y, case.expected(x, w, bias))


def test_setting_wins_over_the_variable_and_neither_exceeds_the_cores(eight_cores, monkeypatch):
    monkeypatch.setenv("DEPTHWISE_NUM_THREADS", "3")
    for count, expected in [(None, 3), (5, 5), (100, 8), (None, 3)]:
        dw.set_num_threads(count)
        assert dw.get_num_threads() == expected


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True])
def test_bad_count(count):
    with pytest.raises(dw.Error, match=f"count is {count!r}"):
        dw.set_num_threads(count)


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5"])
def test_bad_variable(monkeypatch, text):
    monkeypatch.setenv("DEPTHWISE_NUM_THREADS", text)
    with pytest.raises(dw.ArgumentError, match=f"DEPTHWISE_NUM_THREADS is '{text}'"):
        dw.get_num_threads()


@linux_only
@pytest.mark.parametrize(
    ("setup", "started"),
    [("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 0), ("threads.allowed_cores = lambda: range(8)", 2)],
    ids=["one_core", "eight_cores"],
)
def test_workers_are_started_once_and_only_as_allowed(setup, started):
    code = f"""
        import os
        from cases import Case
        from depthwise.runtimes.cpu import threads
        {setup}
        before = set(os.listdir("/proc/self/task"))
        seen = set()
        for _ in range(3):
            Case((56, 56), channels=32).verify("cpu")
            seen |= set(os.listdir("/proc/self/task"))
        print(len(seen - before))
    """
    assert run_python(code, DEPTHWISE_NUM_THREADS="3") == str(started)


@linux_only
def test_callers_and_workers_may_have_small_stacks():
    code = """
        import threading
        import depthwise as dw
        from cases import Case
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(8)
        threading.stack_size(2**16)
        case = Case((56, 56), channels=64, taps=(7, 7), padding=((3, 3), (3, 3)))
        x, w, bias = case.operands()
        plan = case.plan(x, w, bias, schedule=dw.Schedule("channels", lanes=8, block=1, strip=56))
        results = []
        caller = threading.Thread(target=lambda: results.extend(plan(x) for _ in range(20)))
        caller.start()
        caller.join()
        case.check(results[-1], case.expected(x, w, bias))
        print(len(results))
    """
    assert run_python(code, DEPTHWISE_NUM_THREADS="3") == "20"


def test_several_python_threads_share_a_plan_and_the_function(device, eight_cores):
    dw.set_num_threads(3)
    _, w, bias = LARGE.operands()
    plan, barrier = LARGE.plan(LARGE.shape, w, bias, device=device), threading.Barrier(4)

    def work(seed):
        x = LARGE.operands(seed)[0]
        expected = LARGE.expected(x, w, bias)
        barrier.wait()
        results = [plan(x, out=LARGE.blank(x.shape)) for _ in range(5)]
        results += [LARGE.convolve(x, w, bias, device=device, out=LARGE.blank(x.shape)) for _ in range(5)]
        for y in results:
            LARGE.check(y, expected)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(work, range(4)))


def test_several_python_threads_compile_at_once():
    cases = [Case((5 + index % 3, 6), channels=3) for index in range(6)]
    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(lambda case: case.convolve(*case.operands()), cases))
    for case, y in zip(cases, results, strict=True):
        case.check(y, case.expected(*case.operands()))


@pytest.mark.parametrize("count", [1, 2])
def test_gil_is_released(eight_cores, count):
    dw.set_num_threads(count)
    x, w, bias = LARGE.operands()
    plan, out, go, has_run = LARGE.plan(x, w, bias), np.empty_like(x), threading.Event(), []
    plan(x, out=out)
    other = threading.Thread(target=lambda: has_run.append(go.wait()))
    interval = sys.getswitchinterval()
    # With no forced switches, the other thread can run only while a call has let go of the GIL.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(20000):
            plan(x, out=out)
            if has_run:
                break
        assert has_run
    finally:
        sys.setswitchinterval(interval)
        other.join()


@linux_only
def test_fork_while_the_pool_is_busy():
    code = """
        import os, signal, threading
        import depthwise as dw
        from cases import Case
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(8)
        case = Case((56, 56), channels=32)
        x, w, bias = case.operands()
        plan, stop = case.plan(x, w, bias), threading.Event()
        def keep_busy():
            while not stop.is_set():
                plan(x)
        plan(x)
        busy = threading.Thread(target=keep_busy, daemon=True)
        busy.start()
        for _ in range(3):
            if not (child := os.fork()):
                signal.alarm(60)
                case.check(plan(x, out=case.blank(x.shape)), case.expected(x, w, bias))
                Case(layout="NCHW").verify("cpu")
                os._exit(0)
            print(os.waitpid(child, 0)[1], end=" ", flush=True)
        stop.set()
        busy.join()
        case.verify("cpu")
    """
    assert run_python(code, DEPTHWISE_NUM_THREADS="3") == "0 0 0"


@linux_only
@pytest.mark.parametrize("stage", ["cpu.discover", "heuristics.choose", "CpuChannels.build", "jit._machine"])
def test_fork_waits_for_a_thread_that_is_planning(stage, own_cache):
    code = f"""
        import os, signal, threading
        from cases import Case
        from depthwise.kernels.cpu.channels import CpuChannels
        from depthwise.runtimes.cpu import runtime as cpu
        from depthwise.runtimes.native import jit
        from depthwise.selection import heuristics
        # `held` stands for any lock that the stage takes.
        real, held, entered, forking = {stage}, threading.Lock(), threading.Event(), threading.Event()
        def paused(*arguments):
            with held:
                entered.set()
                forking.wait()
                return real(*arguments)
        {stage} = paused
        os.register_at_fork(before=forking.set)
        planner = threading.Thread(target=Case().verify, args=["cpu"])
        planner.start()
        entered.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            Case((5, 6)).verify("cpu")
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.parametrize("device", ["opencl", "cuda", "gles"], indirect=True)
def test_a_device_after_fork_is_an_error_and_no_hang(device):
    code = f"""
        import os, signal
        import depthwise as dw
        from cases import Case
        Case().verify({device!r})
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                Case().verify({device!r})
            except dw.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert "'spawn'" in run_python(code)


@linux_only
def test_depthwise_torch_works_on_pytorchs_threads_and_survives_a_fork():
    if not pytest.importorskip("torch").backends.openmp.is_available():
        pytest.skip("this PyTorch was built without OpenMP")
    code = """
        import ctypes, os, signal
        import torch
        import depthwise as dw
        import depthwise.torch as dwt
        from depthwise.runtimes.cpu import teams, threads
        from depthwise.runtimes.native import pool
        threads.allowed_cores = lambda: range(8)
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        sizes, (parallel, number), openmp = [], teams.openmp(2, torch._C.__file__), teams.openmp
        noting = kind(lambda *given: sizes.append(given[2]) or kind(parallel)(*given))
        teams.openmp = lambda *given: openmp(*given) and (ctypes.cast(noting, ctypes.c_void_p).value, number)
        x, w = torch.randn(4, 32, 56, 56), torch.randn(32, 1, 3, 3)
        results = set()
        for theirs, ours in [(1, None), (3, None), (2, None), (3, 1), (2, 4)]:
            torch.set_num_threads(theirs)
            dw.set_num_threads(ours)
            results.add(dwt.conv2d(x, w).numpy().tobytes())
        workers = ctypes.c_int64.from_address(pool.ADDRESS + 64).value
        print(sizes, len(results), workers, end=" ", flush=True)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(dwt.conv2d(x, w).numpy().tobytes() not in results)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "[3, 2, 4] 1 0 0"


@linux_only
@pytest.mark.parametrize("childs_threads", [pytest.param(1, marks=pytest.mark.full), 2])
def test_a_forked_child_may_be_the_first_to_import(childs_threads):
    pytest.importorskip("torch")
    code = f"""
        import os, signal
        import torch
        torch.set_num_threads(2)
        x, w = torch.ones(4, 32, 56, 56), torch.ones(32, 1, 3, 3)
        x.exp()  # OpenMP's threads start
        if not (child := os.fork()):
            signal.alarm(60)
            torch.set_num_threads({childs_threads})
            import depthwise.torch as dwt
            os._exit(int((dwt.conv2d(x, w).numpy() != 9).any()))
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, DEPTHWISE_NUM_THREADS="2") == "0"


@linux_only
@pytest.mark.full
@pytest.mark.parametrize("name", ["iomp5", "omp"])
def test_a_preloaded_openmp_lends_its_threads(name):
    pytest.importorskip("torch")
    if not (library := ctypes.util.find_library(name)):
        pytest.skip(f"lib{name} is not installed")
    code = """
        import os
        import torch
        import depthwise.torch as dwt
        torch.set_num_threads(2)
        x, w = torch.ones(4, 32, 56, 56), torch.ones(32, 1, 3, 3)
        x.exp()  # OpenMP's threads start
        before = set(os.listdir("/proc/self/task"))
        print(dwt.conv2d(x, w).unique().item(), len(set(os.listdir("/proc/self/task")) - before))
    """
    assert run_python(code, LD_PRELOAD=library) == "9.0 0"


def test_no_threads_floating_point_mode_reaches_a_result():
    pytest.importorskip("torch")
    code = """
        import numpy as np, torch
        import depthwise as dw
        import depthwise.torch as dwt
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(8)
        x, w = np.full((2, 32, 56, 56), 2.0**-70, np.float32), np.full((32, 1, 3, 3), 2.0**-70, np.float32)
        graph = dw.Graph()
        graph.output(graph.apply("conv2d", graph.input((2, 56, 56, 32)), w.transpose(2, 3, 1, 0)))
        plan, model = dw.plan(x, w, layout="NCHW"), dw.Model(graph)
        calls = [
            lambda: plan(x),
            lambda: model(x.reshape(2, 56, 56, 32))[0],
            lambda: dwt.conv2d(torch.from_numpy(x), torch.from_numpy(w)).numpy(),
        ]
        found = set()
        # The first mode is the one that the workers inherit.
        for flushes in (True, False, True):
            torch.set_flush_denormal(flushes)
            for count in (3, 1):
                dw.set_num_threads(count)
                for call in calls * 3:
                    found |= set(np.unique(call().view(np.int32)).tolist())
                    assert ((x[0, 0, 0] * x[0, 0, 0]).view(np.int32) == 0).all() == flushes
        print(*found)
    """
    assert run_python(code) == str(9 * 2 ** (149 - 140))
