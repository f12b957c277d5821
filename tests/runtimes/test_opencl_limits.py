"""The limits that an OpenCL driver sets on one kernel and on one buffer."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import depthwise as dw
from depthwise import runtimes
from depthwise.errors import GroupTooLargeError

pytestmark = pytest.mark.parametrize("device", ["opencl"], indirect=True)


def test_a_kernels_own_group_limit_is_checked_after_a_build_and_after_a_load(device, monkeypatch):
    cl, runtime = pytest.importorskip("pyopencl"), runtimes.get(device)
    source = "__kernel void limited(__global int* values) { values[get_global_id(0)] = 0; }"
    fitting, large = (
        SimpleNamespace(name="limited", group_size=size, pointers=(), textures=(), register_budget=None)
        for size in (64, 128)
    )
    binary = runtime.compiler.compile(source, large)
    answers = {cl.kernel_work_group_info.WORK_GROUP_SIZE: 64}
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda kernel, question, handle: answers[question])
    for make, code in [(runtime.compile, source), (runtime.load, binary)]:
        assert make(code, fitting).group_size == 64
        with pytest.raises(GroupTooLargeError, match=r"128 threads.*at most 64") as caught:
            make(code, large)
        assert pickle.loads(pickle.dumps(caught.value)).limit == 64


def test_more_than_the_largest_allocation_is_refused(device, monkeypatch):
    runtime = runtimes.get(device)
    assert runtime.largest_allocation == runtime.handle.max_mem_alloc_size
    monkeypatch.setattr(runtime, "largest_allocation", 4096)
    assert dw.to_device(np.ones(1024, np.float32), device).numpy().sum() == 1024
    for allocate in (lambda: runtime.allocate(4100, None), lambda: dw.to_device(np.ones(1025, np.float32), device)):
        with pytest.raises(dw.OutOfMemoryError, match=r"4100 bytes.*at most 4096"):
            allocate()
