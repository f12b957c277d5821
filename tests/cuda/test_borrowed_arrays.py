"""An array that came through DLPack is kept while a kernel may read it, and no longer."""

import gc
import weakref

import pytest
from cases import Case, as_torch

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
