"""OpenCL kernels are enqueued past PyOpenCL, and timed by the events of the first and the last."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import depthwise as dw
from depthwise import runtimes

pytestmark = pytest.mark.parametrize("device", ["opencl"], indirect=True)


@pytest.mark.parametrize("disturbed_pass", [1, 2], ids=["while counting", "while timing"])
def test_another_threads_launch_does_not_move_the_events(device, disturbed_pass, monkeypatch):
    cl, count = pytest.importorskip("pyopencl"), 4
    x = dw.to_device(np.ones((1, 8, 8, 4), np.float32), device)
    plan = dw.plan(x, np.ones((3, 3, 4), np.float32))
    own, others, made, marked = plan(x), plan(x), [], []
    with_event = cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *each: marked.append(len(made)) or with_event(*each))

    def call():
        made.append(plan(x, out=own))
        if len(made) == disturbed_pass * count + 1:
            thread = threading.Thread(target=plan, args=(x, others))
            thread.start()
            thread.join()

    assert runtimes.get(device).time([call] * count) > 0
    assert marked == [2 * count, 3 * count - 1]


_PRELOADED = """
#include <stdio.h>
int clEnqueueNDRangeKernel(void) { return puts("preloaded launch") < 0; }
"""
_ONE_CALL = """
import numpy as np, depthwise as dw
dw.conv2d(np.ones((1, 4, 4, 4), np.float32), np.ones((3, 3, 4), np.float32), device="opencl")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="LD_PRELOAD is Linux's")
def test_a_preloaded_library_gets_the_launches(device, tool, tmp_path):
    """A tracer or a board's driver gets PyOpenCL's other calls, so only it may know their queues and kernels."""
    library = tmp_path / "preloaded.so"
    subprocess.run([tool("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", library], input=_PRELOADED.encode(), check=True)
    environment = os.environ | {"LD_PRELOAD": str(library)}
    done = subprocess.run([sys.executable, "-c", _ONE_CALL], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "preloaded launch\n"), done.stderr
