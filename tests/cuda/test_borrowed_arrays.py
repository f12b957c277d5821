"""An array that is shared with another library is kept while a kernel may read it, and no longer."""

import gc
import weakref
from types import SimpleNamespace

import pytest
from cases import Case, as_torch

import depthwise as dw
from depthwise import runtimes

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("cuda")

# About half a second: far longer than queueing a call takes, even on a busy host.
HOLD_CYCLES = 10**9
CASE = Case()
X, W, BIAS = CASE.operands()
EXPECTED = CASE.expected(X, W, BIAS)


class Borrowed:
    """A CUDA array of which only DLPack is known."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def _wait_for_releases():
    runtimes.get("cuda")._keeper.submit(gc.collect).result()


def test_owner_is_kept_until_its_stream_has_passed():
    owner = Borrowed(as_torch(X, "cuda"))
    watch = weakref.ref(owner)
    torch.cuda._sleep(HOLD_CYCLES)
    passed = torch.cuda.default_stream().record_event()
    runtimes.get("cuda").retain(owner, 0)
    del owner
    assert watch() is not None
    assert not passed.query()
    _wait_for_releases()
    assert watch() is None
    assert passed.query()


def test_input_is_released_without_another_call():
    _wait_for_releases()
    before = torch.cuda.memory_allocated()
    y = CASE.convolve(*(Borrowed(as_torch(array, "cuda")) for array in (X, W, BIAS)))
    _wait_for_releases()
    assert torch.cuda.memory_allocated() == before
    CASE.check(y, EXPECTED)


def test_jax_may_donate_an_input_afterwards():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX was installed without CUDA")
    x, w, bias = map(jax.numpy.asarray, (X, W, BIAS))
    y = CASE.convolve(x, w, bias)
    _wait_for_releases()
    jax.jit(lambda *arrays: [-each for each in arrays], donate_argnums=(0, 1, 2))(x, w, bias)
    CASE.check(y, EXPECTED)


def test_release_during_a_capture_leaves_it_whole():
    x, w, bias = (as_torch(array, "cuda") for array in (X, W, BIAS))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    CASE.convolve(x, w, bias)
    _wait_for_releases()
    torch.cuda.synchronize()
    torch.cuda._sleep(HOLD_CYCLES)
    borrowed = CASE.convolve(*map(Borrowed, (x, w, bias)))
    with torch.cuda.stream(stream):
        graph.capture_begin()
        _wait_for_releases()
        y = CASE.convolve(x, w, bias)
        graph.capture_end()
    graph.replay()
    for result in (borrowed, y):
        CASE.check(result, EXPECTED)


def _offered(tensor, **fields):
    return SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__ | fields, tensor=tensor)


def test_cuda_interface_is_ordered_with_its_stream():
    source, stream = as_torch(X, "cuda"), torch.cuda.Stream()
    x = torch.zeros_like(source)
    CASE.convolve(_offered(x), W, BIAS)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(HOLD_CYCLES)
        x.copy_(source)
        y = CASE.convolve(_offered(x, stream=stream.cuda_stream), W, BIAS)
        x.zero_()
    CASE.check(torch.as_tensor(y, device="cuda"), EXPECTED)


def test_cuda_interface_takes_the_pools_memory_and_refuses_the_hosts():
    CASE.check(CASE.convolve(_offered(dw.to_device(X, "cuda")), W, BIAS), EXPECTED)
    with pytest.raises(dw.ArgumentError, match="no CUDA memory"):
        CASE.convolve(_offered(as_torch(X, "cuda"), data=(X.ctypes.data, False)), W, BIAS)


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("elements", [2**10, 2**27])
def test_another_stream_may_read_an_array_that_was_dropped(copy, elements):
    ones, stream = torch.ones(elements, device="cuda"), torch.cuda.Stream()
    zeros, array = torch.zeros_like(ones), dw.to_device(ones, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        shared = torch.from_dlpack(array.__dlpack__(stream=stream.cuda_stream, copy=copy))
        torch.cuda._sleep(HOLD_CYCLES)
        read = shared.clone()
    del shared, array
    successor = dw.to_device(zeros, "cuda")
    torch.cuda.synchronize()
    assert torch.equal(read, ones)
    assert not successor.numpy().any()
