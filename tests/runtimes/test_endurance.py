"""Long use: memory stays flat, idle threads sleep, and costs grow no faster than the data."""

import sys
import tracemalloc
from dataclasses import replace

import pytest
import trials
from cases import LAYOUTS, Case
from processes import run_script

from depthwise import runtimes
from depthwise.kernels import Sizes
from depthwise.runtimes import DeviceRuntime
from depthwise.selection import heuristics

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
_GROWTH = """
        import gc, os, sys
        import numpy as np
        import depthwise as dw
        def held():
            gc.collect()
            with open("/proc/self/statm") as file:
                resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            files, threads = len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))
            return np.array([resident, sys.getallocatedblocks(), files, threads])
        def growth(step, warm_up, count):
            for index in range(warm_up):
                step(index)
            before = held()
            for index in range(warm_up, warm_up + count):
                step(index)
            print(*held() - before)
"""


def _growth(folder, code):
    """Of the resident bytes and of Python's blocks. No file or thread may be added."""
    status, output, errors = run_script(folder, _GROWTH + code, seconds=3000)
    assert status == 0, errors
    resident, blocks, files, threads = map(int, output.split())
    assert files <= 0 and threads <= 0
    return resident, blocks


@linux_only
@pytest.mark.parametrize("is_long", [False, pytest.param(True, marks=pytest.mark.full)], ids=["short", "long"])
def test_many_calls_take_no_more_memory(tmp_path, device, is_long):
    """Five calls a step; the CPU makes 100,000 in any case."""
    steps = 20_000 if is_long or device == "cpu" else 600
    code = f"""
        x, w, on = np.ones((1, 6, 6, 8), "float32"), np.ones((3, 3, 8), "float32"), dict(device={device!r})
        plan, kept = dw.plan(x, w, padding=1, **on), dw.to_device(x, **on)
        out, bytes_x, bytes_w = plan(kept), x.astype("int8"), w.astype("int8")
        def step(index):
            plan(x), plan(kept, out=out), dw.conv2d(x, w, padding=1, **on)
            dw.conv2d_weight_gradient(x, x, w.shape, padding=1, **on)
            dw.conv2d(bytes_x, bytes_w, quant=dw.Quant((1, 0), (1, 0), (1, 0)), **on)
        growth(step, 300, {steps})
    """
    resident, blocks = _growth(tmp_path, code)
    assert resident < 2 << 20 and blocks < 500


_DIFFERENT_PROBLEMS = """
        def convolve(index, device):
            channels, activation = 1 + index % 50, dw.Activation("linear", a=1 + index)
            x, w = np.ones((1, 2, 3, channels), "float32"), np.ones((1, 2, channels), "float32")
            assert (dw.conv2d(x, w, activation=activation, device=device) == 2 * (1 + index)).all()
"""


@linux_only
@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "gles"], indirect=True)
def test_2000_more_problems_take_no_more_memory_once_the_caches_are_full(tmp_path, device, monkeypatch):
    """The 2,048 calls that are remembered each keep their kernel."""
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")  # it starts its threads at the first shader that is new
    code = f"        growth(lambda index: convolve(index, {device!r}), 2100, 2000)"
    resident, _ = _growth(tmp_path, _DIFFERENT_PROBLEMS + code)
    # The kernels themselves would take eight times that on the CPU, and far more on a GPU.
    assert resident < 16 << 20


@linux_only
@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(name, marks=pytest.mark.full) for name in ("opencl", "gles"))], indirect=True
)
def test_a_kernel_that_is_forgotten_is_freed(tmp_path, device):
    code = f"""
        from depthwise.engine import compile, dispatch, specialize
        def step(index):
            convolve(index, {device!r})
            compile.program.cache_clear(), specialize.loaded_choice.cache_clear(), dispatch.forget()
        growth(step, {20 if device == "cpu" else 150}, 100)
    """
    resident, _ = _growth(tmp_path, _DIFFERENT_PROBLEMS + code)
    assert resident < 3 << 20


@linux_only
def test_idle_threads_sleep(tmp_path, device):
    """A thread that spun or polled would never let the counts of ticks and of switches stand still."""
    if "NVIDIA" in runtimes.get(device).device.description and device == "opencl":
        pytest.skip("the back end starts no thread, and this driver's own wake at intervals")
    code = f"""
        import os, time
        from pathlib import Path
        from cases import Case
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(4)
        def activity():
            tasks = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
            ticks = [(task / "stat").read_text().rpartition(")")[2].split()[11:13] for task in tasks]
            return ticks, [(task / "status").read_text().partition("voluntary")[2].split()[:4] for task in tasks]
        for _ in range(3):
            Case((56, 56), channels=32).verify({device!r})
        before = None
        while before != (before := activity()):
            time.sleep(1)
        print(len(before[0]) > 0)
    """
    assert run_script(tmp_path, code, seconds=120) == (0, "True", "")


_SMALL = Case((48, 48), 16, batch=2)
_TENFOLD = {"batch": {"batch": 20}, "height": {"size": (480, 48)}, "width": {"size": (48, 480)}}


def _peak_bytes(case, job, device, monkeypatch):
    """On the host and on the device, in a call whose kernel is compiled already."""
    (x, w, _), runtime, allocated = case.operands(), runtimes.get(device), []
    grad = case.normal(trials.layer_of(case).out_shape)
    call = {
        "forward": lambda: case.convolve(x, w, device=device),
        "input_gradient": lambda: case.input_gradient(grad, w, x.shape, device=device),
        "weight_gradient": lambda: case.weight_gradient(x, grad, w.shape, device=device),
    }[job]
    call()
    with monkeypatch.context() as patch:
        if isinstance(runtime, DeviceRuntime):
            allocate = runtime.allocate
            patch.setattr(runtime, "allocate", lambda size, stream: allocated.append(size) or allocate(size, stream))
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1] + sum(allocated)
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("job", ["forward", "input_gradient", "weight_gradient"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(name, marks=pytest.mark.full) for name in runtimes.BACKENDS[1:])], indirect=True
)
def test_ten_times_the_data_takes_ten_times_the_memory(device, layout, job, monkeypatch):
    small = replace(_SMALL, layout=layout)
    usual = _peak_bytes(small, job, device, monkeypatch)
    for changes in _TENFOLD.values():
        assert _peak_bytes(replace(small, **changes), job, device, monkeypatch) <= 11 * usual, changes


@pytest.mark.parametrize("device", ["cpu", "opencl", "simulated"], indirect=True)
@pytest.mark.parametrize("job", ["forward", "input_gradient"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_data_takes_ten_times_the_work(device, layout, job):
    """The same tiles make items of the same size, so their number is the measure."""
    target, small = runtimes.get(device).target, replace(_SMALL, layout=layout)
    recipe = heuristics.choose(trials.layer_of(small, job).problem, target)

    def work(case):
        layer = trials.layer_of(case, job)
        sizes = Sizes(layer.batch, 0, 0, *layer.size, *layer.out_size)
        return replace(recipe, problem=layer.problem).work(sizes)

    for changes in _TENFOLD.values():
        assert work(replace(small, **changes)) <= 11 * work(small), changes
