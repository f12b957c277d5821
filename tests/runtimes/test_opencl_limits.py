"""The limits that an OpenCL driver sets on one kernel and on one buffer."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from cases import Case

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import compile
from depthwise.errors import GroupTooLargeError
from depthwise.executable import ProgramSpec
from depthwise.selection import results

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
    for code in (None, binary):
        assert runtime.load(ProgramSpec(source, fitting, code)).group_size == 64
        with pytest.raises(GroupTooLargeError, match=r"128 threads.*at most 64") as caught:
            runtime.load(ProgramSpec(source, large, code))
        assert pickle.loads(pickle.dumps(caught.value)).limit == 64


def test_more_than_the_largest_allocation_is_refused(device, monkeypatch):
    runtime = runtimes.get(device)
    assert runtime.largest_allocation == runtime.handle.max_mem_alloc_size
    monkeypatch.setattr(runtime, "largest_allocation", 4096)
    assert dw.to_device(np.ones(1024, np.float32), device).numpy().sum() == 1024
    for allocate in (lambda: runtime.allocate(4100, None), lambda: dw.to_device(np.ones(1025, np.float32), device)):
        with pytest.raises(dw.OutOfMemoryError, match=r"4100 bytes.*at most 4096"):
            allocate()


def test_calls_and_models_choose_smaller_groups_for_a_kernel_that_needs_them(device, monkeypatch, own_cache):
    cl, case = pytest.importorskip("pyopencl"), Case((20, 21), channels=32, batch=9)
    x, w, bias = case.operands()
    assert compile.program(case.plan(x, w, bias, device=device)._recipe, runtimes.get(device)).kernel.group_size > 32
    results.clear()
    compile.program.cache_clear()
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 32)
    case.check(y := case.convolve(x, w, bias, device=device), case.expected(x, w, bias))
    gradients = case.weight_gradient(x, y, w.shape, bias=True, device=device)
    case.check_weight_gradients(gradients, case.expected_weight_gradients(x, y), y)
    graph = dw.Graph()
    graph.output(graph.apply("mean", graph.input(x.shape), axes=(1, 2), keepdims=False))
    np.testing.assert_allclose(dw.Model(graph, device)(x)[0], x.mean((1, 2)), atol=1e-5)
    results.clear()
    compile.program.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_host_batch_beyond_the_largest_allocation_is_split(device, monkeypatch, dtype):
    case = Case((20, 21), channels=16, batch=7, dtype=dtype)
    x, w, bias = case.operands()
    monkeypatch.setattr(runtimes.get(device), "largest_allocation", 3 * x[0].nbytes)
    case.check(y := case.convolve(x, w, bias, device=device), case.expected(x, w, bias))
    np.testing.assert_array_equal(case.plan(x, w, bias, device=device)(x[::-1]), y[::-1])
    gradients = case.weight_gradient(x, y, w.shape, bias=True, device=device)
    case.check_weight_gradients(gradients, case.expected_weight_gradients(x, y), y)
