"""OpenCL kernels are enqueued past PyOpenCL, and timed by the events of the first and the last."""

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
