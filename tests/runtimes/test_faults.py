"""What a process does to a library: many threads, workers, Ctrl-C, sudden exits, and broken surroundings."""

import os
import shutil
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from cases import Case
from processes import run_python, run_script
from quantized_cases import QuantizedCase

import depthwise as dw
from depthwise.runtimes.cpu import threads
from depthwise.runtimes.native import jit

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's signals, loader or /proc")


@pytest.mark.parametrize("kind", [Case, QuantizedCase])
def test_sixteen_threads_on_one_plan(device, kind, monkeypatch):
    """They meet its first call together, with batches and views of their own."""
    monkeypatch.setattr(threads, "allowed_cores", lambda: set(range(4)))
    case, barrier = kind((40, 41), channels=32), threading.Barrier(16)
    _, w, bias = case.operands()
    plan = case.plan((case.shape, case.dtype), w, bias, device=device)

    def work(seed):
        x = replace(case, batch=1 + seed % 3).operands(seed)[0]
        given = (x, x[:, ::-1].copy()[:, ::-1], dw.to_device(x, device), x)[seed % 4]
        barrier.wait(120)
        results = [plan(given) for _ in range(10)]
        return results, case.expected(x, w, bias)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(16) as executor:
            outcomes = list(executor.map(work, range(16)))
    finally:
        sys.setswitchinterval(interval)
    for results, expected in outcomes:
        for y in results:
            case.check(y, expected)


@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.full)])
def test_workers_of_a_data_loader(tmp_path, method):
    torch = pytest.importorskip("torch")
    if method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this system has no {method}")
    code = f"""
        import torch
        import depthwise.torch as dwt
        from cases import Case

        class Blurred(torch.utils.data.Dataset):
            def __init__(self):
                self.layer = dwt.convert(torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3, groups=32)))
            def __len__(self):
                return 4
            def __getitem__(self, index):
                Case((56, 56 + index % 2), channels=32).verify("cpu")
                x, (w, bias) = torch.randn(2, 32, 56, 56), self.layer.parameters()
                with torch.no_grad():
                    return self.layer(x), torch.nn.functional.conv2d(x, w, bias, groups=32)

        if __name__ == "__main__":
            data = Blurred()
            data[0]  # the parent's threads are running when the workers start
            loader = torch.utils.data.DataLoader(data, num_workers=2, multiprocessing_context={method!r}, timeout=200)
            print([torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in loader])
    """
    status, output, errors = run_script(tmp_path, code)
    assert (status, output) == (0, str([True] * 4)), errors


def test_ctrl_c_at_each_step_of_a_call_leaves_no_lock_held(tmp_path, device):
    """Python looks for signals as a function begins and as a built-in one returns, so one is raised at each."""
    code = f"""
        import faulthandler, itertools, signal, sys
        from concurrent.futures import ThreadPoolExecutor
        from cases import Case
        faulthandler.dump_traceback_later(100, exit=True)
        sys.unraisablehook = lambda unraisable: None
        case = Case((5, 6), channels=8)
        x, w, bias = case.operands()
        plan, expected = case.plan(x, w, bias, device={device!r}), case.expected(x, w, bias)
        plan(x)
        def interrupt(frame, event, argument):
            if event in ("call", "c_return") and next(steps) == step:
                signal.raise_signal(signal.SIGINT)
        with ThreadPoolExecutor(1) as other:
            for step in itertools.count():
                steps = itertools.count()
                try:
                    sys.setprofile(interrupt)
                    plan(x)
                    sys.setprofile(None)
                except KeyboardInterrupt:
                    sys.setprofile(None)
                case.check(other.submit(plan, x).result(), expected)
                if next(steps) <= step:
                    break
        print(step > 3)
    """
    assert run_script(tmp_path, code) == (0, "True", "")


@linux_only
@pytest.mark.parametrize("stage", ["running", "compiling"])
@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.full)])
def test_ctrl_c_at_any_moment_leaves_the_library_working(tmp_path, device, stage, rounds):
    if stage == "compiling" and device != "cpu":
        rounds //= 10
    code = f"""
        import os, random, signal, sys, threading, time
        from cases import Case
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(4)
        case = Case((40, 41), channels=32) if {stage == "running"} else Case((3, 4), 4, (1, 2))
        x, w, bias = case.operands()
        plan = case.plan(x, w, bias, device={device!r})
        def work():
            if {stage == "compiling"}:
                from depthwise.engine import compile
                compile.program.cache_clear()
                return case.plan(x, w, bias, device={device!r})(x)
            return plan(x)
        work()
        start = time.perf_counter()
        work()
        duration = time.perf_counter() - start
        # Python drops an interruption that lands in a finalizer, and a user then presses the keys again.
        sys.unraisablehook = lambda unraisable: None
        is_wanted = False
        signal.signal(signal.SIGALRM, lambda *_: is_wanted and os.kill(os.getpid(), signal.SIGINT))
        for _ in range({rounds}):
            try:
                try:
                    is_wanted = True
                    signal.setitimer(signal.ITIMER_REAL, 1e-4 + 2 * duration * random.random(), 1 + 4 * duration)
                    while True:
                        work()
                finally:
                    is_wanted = False
            except KeyboardInterrupt:
                signal.setitimer(signal.ITIMER_REAL, 0)
        # From another thread, which any lock that was left held would stop.
        results = []
        other = threading.Thread(target=lambda: results.extend([work(), Case().verify({device!r})]), daemon=True)
        other.start()
        other.join(60)
        case.check(results[0], case.expected(x, w, bias))
    """
    assert run_script(tmp_path, code) == (0, "", "")


def test_ctrl_c_waits_for_llvm(monkeypatch):
    """llvmlite takes its lock in Python, so an exception between two of its lines would leave that held."""
    machine, finished = jit._machine, []
    monkeypatch.setattr(
        jit, "_machine", lambda *_: (signal.raise_signal(signal.SIGINT), finished.append(1), machine())[2]
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jit.object_code("")
        assert finished and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


@linux_only
@pytest.mark.parametrize("target", ["os.kill(os.getpid(), signal.SIGINT)", "os.killpg(0, signal.SIGINT)"])
def test_ctrl_c_during_tuning(tmp_path, target):
    """A notebook interrupts the process alone, and a terminal its workers too."""
    code = f"""
        import os, signal
        from cases import Case
        from depthwise.engine import specialize, workers
        from depthwise.tuning import compiling
        import depthwise as dw
        compile, case = workers.Worker.run, Case((28, 28), 32)
        def interrupted(*arguments):
            workers.Worker.run = compile
            {target}
            return compile(*arguments)
        workers.Worker.run = interrupted
        compiling._take = lambda *arguments: None  # leaves every candidate to the workers
        try:
            with dw.autotune("exhaustive", budget=200):
                case.verify("cpu")
        except KeyboardInterrupt:
            busy = [worker for worker in workers._workers if worker.is_busy]
            print(busy, specialize.tuners, dw.export_tuning("{tmp_path}/stored.json"))
        case.verify("cpu")
        with dw.autotune("rapid") as found:
            case.verify("cpu")
        print(len(found), os.getpgrp(), sep=os.linesep)
    """
    status, output, errors = run_script(tmp_path, code, DEPTHWISE_CACHE_DIR=str(tmp_path / "cache"))
    *said, group = output.splitlines()
    assert (status, said, errors) == (0, ["[] [] 0", "1"], "")
    with pytest.raises(ProcessLookupError):
        os.killpg(int(group), 0)


@linux_only
@pytest.mark.parametrize("command", ["bench", "tune"])
def test_ctrl_c_ends_a_command_quietly(tmp_path, command):
    code = f"""
        import os, signal
        from depthwise.cli import main
        from depthwise.engine import compile
        program = compile.program
        compile.program = lambda *arguments: os.killpg(0, signal.SIGINT) or program(*arguments)
        main([{command!r}, "mobilenet_v2", *["--no-peers"] * {command == "bench"}])
    """
    status, _, errors = run_script(tmp_path, code)
    assert status in (1, 128 + signal.SIGINT) and "Traceback" not in errors


_ENDINGS = {
    "idle": "plan(x)",
    "work_queued": "results = [plan(on_device) for _ in range(20)]",
    "threads_running": "in_background(lambda: plan(x), 3)",
    "thread_compiling": "sizes = itertools.count(5); in_background(lambda: Case((next(sizes), 9)).verify(device), 1)",
    "called_at_exit": "last.append(lambda: case.check(plan(x), case.expected(x, w, bias)))",
    "forked_child": (
        "y = plan(on_device); child = os.fork() or sys.exit(7); "
        "assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7; "
        "[case.check(each, case.expected(x, w, bias)) for each in (y, plan(on_device))]"
    ),
}


@pytest.mark.parametrize("ending", _ENDINGS)
def test_exit_with_live_plans(tmp_path, device, ending):
    if "fork" in ending and not hasattr(os, "fork"):
        pytest.skip("it needs fork")
    code = f"""
        import atexit, itertools, os, sys, threading, warnings
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        last = []
        atexit.register(lambda: [call() for call in last])
        import depthwise as dw
        from cases import Case
        from depthwise.runtimes.cpu import threads
        threads.allowed_cores = lambda: range(4)
        def in_background(call, count):
            begun = threading.Semaphore(0)
            def repeat():
                while True:
                    call()
                    begun.release()
            for _ in range(count):
                threading.Thread(target=repeat, daemon=True).start()
            for _ in range(count):
                begun.acquire()
        device, case = {device!r}, Case((56, 56), channels=32)
        x, w, bias = case.operands()
        plan, on_device = case.plan(x, w, bias, device=device), dw.to_device(x, device)
        {_ENDINGS[ending]}
        sys.exit(7)
    """
    cold = {name: str(tmp_path / name) for name in ("DEPTHWISE_CACHE_DIR", "POCL_CACHE_DIR", "MESA_SHADER_CACHE_DIR")}
    assert run_script(tmp_path, code, **cold) == (7, "", "")


_SURVEY = """
    import depthwise as dw
    from cases import Case
    Case().verify("cpu")
    if {0!r} not in [device.backend for device in dw.devices()]:
        try:
            Case().verify({0!r})
        except dw.DeviceError as error:
            print(error)
    else:
        Case().verify({0!r})
        print("works")
"""


def _broken_library(folder, name, flaw):
    if flaw == "garbage":
        (folder / name).write_bytes(b"not a library")
    elif flaw == "no_symbols":
        maps = Path("/proc/self/maps").read_text().split()
        shutil.copy(next(word for word in maps if "/libm.so" in word or "/libm-" in word), folder / name)
    return folder / name


@linux_only
@pytest.mark.parametrize("flaw", ["absent", "garbage", "no_symbols"])
def test_a_broken_opencl_driver(tmp_path, opencl, flaw):
    (tmp_path / "broken.icd").write_text(str(_broken_library(tmp_path, "libbroken.so", flaw)))
    (tmp_path / "empty.icd").touch()
    advice = "install your GPU's OpenCL driver"
    assert advice in run_python(_SURVEY.format("opencl"), OCL_ICD_VENDORS=str(tmp_path / "broken.icd"))
    # PyOpenCL's own loader also looks in its package, where a wheel puts PoCL.
    installed = Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"))
    for driver in [installed] if installed.is_file() else installed.glob("*.icd"):
        shutil.copy(driver, tmp_path)
    assert run_python(_SURVEY.format("opencl"), OCL_ICD_VENDORS=str(tmp_path)) == "works"


@pytest.mark.parametrize("compiles", [False, True])
def test_a_pocl_that_does_not_know_the_cpu(opencl, compiles):
    code = f"""
        from depthwise.runtimes.opencl import checks as opencl_checks
        opencl_checks._UNKNOWN_CPU = ""
        opencl_checks._ZEROS += {"" if compiles else "#error"!r}
    """
    said = run_python(textwrap.dedent(code) + textwrap.dedent(_SURVEY.format("opencl")))
    assert said == "works" if compiles else said.startswith("this PoCL is older than the CPU")


def test_a_queue_of_a_device_that_is_not_listed(opencl, monkeypatch):
    import pyopencl as cl

    from depthwise.runtimes.opencl import runtime as backend

    queue = cl.CommandQueue(cl.Context(backend._handles()[:1]))
    monkeypatch.setattr(backend, "_handles", list)
    with pytest.raises(dw.DeviceError, match="cannot compile kernels"):
        backend.runtime_of(queue)


@linux_only
@pytest.mark.parametrize("flaw", ["garbage", "no_symbols"])
@pytest.mark.parametrize(
    ("backend", "name", "advice"),
    [
        ("cuda", "libcuda.so.1", "it needs an NVIDIA GPU and its driver"),
        ("gles", "libEGL.so.1", "install your GPU's EGL"),
        ("gles", "libGLESv2.so.2", "install your GPU's EGL"),
    ],
)
def test_a_broken_driver_library(tmp_path, backend, name, advice, flaw):
    if backend == "cuda":
        pytest.importorskip("cuda.bindings")
    _broken_library(tmp_path, name, flaw)
    assert advice in run_python(_SURVEY.format(backend), LD_LIBRARY_PATH=str(tmp_path))


@linux_only
@pytest.mark.parametrize("home", ["unknown", "unwritable"])
def test_no_home_folder(tmp_path, tmp_path_factory, device, home):
    (tmp_path / "file").touch()
    code = f"""
        import os, pwd
        os.chdir({str(tmp_path)!r})
        for name in ("HOME", "XDG_CACHE_HOME", "DEPTHWISE_CACHE_DIR"):
            os.environ.pop(name, None)
        if {home == "unknown"}:
            pwd.getpwuid = {{}}.__getitem__
        else:
            os.environ["HOME"] = os.path.abspath("file/home")
            os.environ["POCL_CACHE_DIR"] = {str(tmp_path_factory.mktemp("pocl"))!r}
        from cases import Case
        case = Case()
        x, w, bias = case.operands()
        case.check(case.plan(x, w, bias, device={device!r}, tune="rapid", budget=0.5)(x), case.expected(x, w, bias))
        print(os.listdir())
    """
    assert run_python(code) == "['file']"
