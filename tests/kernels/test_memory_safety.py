"""CPU kernels with every buffer flush against a guard page. They run in other processes, which a fault ends."""

import ast
import signal
import subprocess
import sys
from pathlib import Path

import compound_calls
import pytest
import sweeps
import trials
from guarded import ENDS, IS_AVAILABLE

from depthwise.kernels import recipes_for

pytestmark = pytest.mark.skipif(not IS_AVAILABLE, reason="it needs mprotect")
SUPPORT = Path(__file__).parents[1] / "support"


def _counts(kind, first, stop):
    command = [sys.executable, SUPPORT / "guarded_sample.py", kind, str(first), str(stop)]
    done = subprocess.run(command, capture_output=True, text=True)
    last = done.stdout.strip().rpartition("\n")[2]
    assert done.returncode == 0, f"{last}\n{done.stderr[-4000:]}"
    print(last)  # which -rP shows
    return ast.literal_eval(last)


def _seeds(quick, full, step):
    """Ranges of seeds, each for one process."""
    later = (pytest.param(first, first + step, marks=pytest.mark.full) for first in range(quick, full, step))
    return pytest.mark.parametrize(("first", "stop"), [(0, quick), *later])


@_seeds(2, 22, 5)
def test_every_schedule(first, stop):
    ran = {tuple(key.split()) for key in _counts("schedules", first, stop)}
    for job in sweeps.JOBS:
        assert {(job, name) for name in trials.schedules(trials.TARGETS["cpu"], job)} <= ran
    kinds = (*recipes_for(trials.TARGETS["cpu"]), *recipes_for(trials.TARGETS["cpu"], "weight_gradient"))
    assert {kind.name for kind in kinds} <= {key[-1] for key in ran}


@_seeds(1, 21, 5)
def test_every_schedule_of_volumes(first, stop):
    ran = {key.split()[-1] for key in _counts("volumes", first, stop)}
    assert {"channels", "rows", "direct", "gather", "packed"} <= ran


@_seeds(1, 21, 5)
def test_fused_operations(first, stop):
    ran = {tuple(key.split()) for key in _counts("fused", first, stop)}
    assert {(job, name) for job in trials.JOBS for name in trials.schedules(trials.TARGETS["cpu"], job)} <= ran


@_seeds(1, 41, 10)
def test_kernels_with_several_results(first, stop):
    ran = {tuple(key.split()) for key in _counts("compound", first, stop)}
    for task in compound_calls.TASKS:
        assert {(task, name) for name in compound_calls.schedules(trials.TARGETS["cpu"], task)} <= ran


@_seeds(1, 151, 5)
def test_every_candidate(first, stop):
    counts = _counts("layers", first, stop)
    assert counts["kernels"] > counts["problems"] == stop - first


@_seeds(4, 124, 30)
def test_causal_kernels(first, stop):
    pytest.importorskip("torch")
    assert _counts("causal", first, stop)["kernels"] >= 3 * (stop - first)


@pytest.mark.parametrize(("end", "inside", "outside"), list(zip(ENDS, (0, 4), (-1, 5), strict=True)))
def test_an_overrun_of_scratch_would_be_seen(end, inside, outside):
    code = f"""if True:
        import guarded_cpu
        from depthwise.executable import Launch, ProgramSpec
        from depthwise.ir import INT32, Builder, Const
        k = Builder("stray", "")
        k.store(k.allocate("scratch", "int32", 5, "scratch"), k.integer("index"), Const(1, INT32))
        with guarded_cpu.installed("host") as cpu:
            cpu.guard({end!r})
            for index in ({inside}, {outside}):
                cpu.load(ProgramSpec("", k.kernel)).launch(None, Launch(0, 1, (index,), 0, ()), [])
                print("stored", flush=True)
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=SUPPORT, capture_output=True, text=True)
    assert done.stdout == "stored\n" and -done.returncode in (signal.SIGSEGV, signal.SIGBUS), done.stderr
