"""PyOpenCL's arrays, on the user's own context and queue."""

import functools

import numpy as np
import pytest
from cases import LAYOUTS, Case

import depthwise as dw
from depthwise import runtimes

CASE = Case()
X, W, BIAS = CASE.operands()
EXPECTED = CASE.expected(X, W, BIAS)


@functools.cache
def _context(cl):
    """One for all the tests, since each context must compile its own kernels."""
    return cl.Context([runtimes.get("opencl").handle])


@pytest.fixture
def cl(opencl):
    import pyopencl
    import pyopencl.array

    return pyopencl


@pytest.fixture
def queue(cl):
    return cl.CommandQueue(_context(cl))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_are_used_where_they_lie(cl, queue, layout, no_copies):
    case = Case(layout=layout)
    operands = case.operands()
    x, w, bias = (cl.array.to_device(queue, array) for array in operands)
    y = case.convolve(x, w, bias)
    assert isinstance(y, cl.array.Array) and y.queue == queue
    out = cl.array.to_device(queue, case.blank(y.shape))
    assert case.convolve(x, w, bias, out=out) is out
    for result in (y, out):
        case.check(result, case.expected(*operands))


def test_host_weights_and_a_plan_made_elsewhere(cl, queue):
    x = cl.array.to_device(queue, X)
    CASE.check(CASE.convolve(x, W, BIAS), EXPECTED)
    CASE.check(CASE.plan(X.shape, W, BIAS, device="opencl")(x), EXPECTED)


def test_offsets_and_channel_slices_of_one_buffer(cl, queue, no_copies):
    whole = np.concatenate([X, CASE.blank(X.shape)], axis=-1)
    both, w, bias = (cl.array.to_device(queue, array) for array in (whole, W, BIAS))
    CASE.convolve(both[1:, :, :, :8], w, bias, out=both[1:, :, :, 8:])
    after = both.get()
    CASE.check(after[1, ..., 8:], EXPECTED[1])
    after[1, ..., 8:] = np.nan
    np.testing.assert_array_equal(after, whole)


def test_negative_strides(cl, queue):
    x = cl.array.to_device(queue, np.flip(X).copy())[::-1, ::-1, ::-1, ::-1]
    CASE.check(CASE.convolve(x, W, BIAS), EXPECTED)


def test_call_waits_for_an_arrays_events_without_blocking_the_host(cl, queue):
    x, real, w, bias = (cl.array.to_device(queue, array) for array in (CASE.blank(X.shape), X, W, BIAS))
    gate, other = cl.UserEvent(queue.context), cl.CommandQueue(queue.context)
    x.add_event(cl.enqueue_copy(other, x.data, real.data, wait_for=[gate]))
    try:
        y = CASE.convolve(x, w, bias)
        assert y.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        other.flush()
    CASE.check(y, EXPECTED)


def test_overlap_through_a_sub_buffer_is_refused(cl, queue):
    x = cl.array.to_device(queue, X)
    alias = cl.array.Array(queue, X.shape, X.dtype, data=x.data.get_sub_region(0, X.nbytes))
    with pytest.raises(dw.ArgumentError, match="out overlaps x"):
        CASE.convolve(x, W, BIAS, out=alias)
    np.testing.assert_array_equal(x.get(), X)


def test_unusable_arrays(cl, queue):
    x = cl.array.to_device(queue, X)
    with pytest.raises(dw.ArgumentError, match="x has no queue"):
        CASE.convolve(x.with_queue(None), W)
    with pytest.raises(dw.ArgumentError, match="w is on another context"):
        CASE.convolve(x, dw.to_device(W, "opencl"))


@pytest.mark.parametrize("name", ["x", "w", "bias", "out"])
@pytest.mark.parametrize("fault", ["short", "shifted", "reversed"])
def test_array_that_leaves_its_buffer_is_refused(cl, queue, name, fault):
    given = {"x": X, "w": W, "bias": BIAS, "out": np.zeros_like(X)}
    operands = {key: cl.array.to_device(queue, array) for key, array in given.items()}
    good = operands[name]
    changes = {
        "short": {"data": good.data.get_sub_region(0, good.nbytes - 4)},
        "shifted": {"data": good.data, "offset": 4},
        "reversed": {"data": good.data, "strides": tuple(-stride for stride in good.strides)},
    }
    bad = cl.array.Array(queue, good.shape, good.dtype, **changes[fault])
    with pytest.raises(dw.ArgumentError, match=f"{name} spans bytes"):
        CASE.convolve(**operands | {name: bad})
    assert not operands["out"].get().any()


def test_arrays_from_a_memory_pool(cl, queue):
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    x = cl.array.to_device(queue, X, allocator=MemoryPool(ImmediateAllocator(queue)))
    CASE.check(CASE.convolve(x, W, BIAS), EXPECTED)


def test_source_needs_no_extension(opencl):
    source = Case(dtype="float16").plan(X.astype(np.float16), W, device=opencl).source
    assert "EXTENSION" not in source
