"""DLPack's keywords and the CUDA array interface, on a simulated GPU where there is no real one."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cases import Case
from views import View

import depthwise as dw
from depthwise import runtimes
from depthwise.arrays import capsules, cuda_interface
from depthwise.runtimes.cuda.retired import Retired

CASE = Case()
X, W, BIAS = CASE.operands()
EXPECTED = CASE.expected(X, W, BIAS)
needs_keywords = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy 2.1 brought them")


@needs_keywords
@pytest.mark.parametrize("copy", [None, False, True])
def test_dlpack_copies_only_when_asked(copy):
    array = dw.to_device(X, "cpu")
    taken = np.from_dlpack(array, copy=copy)
    np.testing.assert_array_equal(taken, X)
    assert np.shares_memory(taken, np.from_dlpack(array)) == (not copy)
    capsule = array.__dlpack__(max_version=(1, 0), copy=copy)
    assert capsules._Versioned.from_address(capsules._contents(capsule, b"dltensor_versioned")).flags == 2 * bool(copy)


@needs_keywords
@pytest.mark.parametrize("device", ["opencl", "cuda", "gles", "simulated"], indirect=True)
def test_dlpack_brings_any_array_to_the_host(device):
    array = dw.to_device(X, device)
    for copy in (None, True):
        np.testing.assert_array_equal(np.from_dlpack(array, device="cpu", copy=copy), X)
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(array, device="cpu", copy=False)


@pytest.mark.parametrize("source", ["cpu", "simulated"])
def test_dlpack_copies_to_a_gpu(simulated, source):
    array, runtime = dw.to_device(X, simulated if source == "simulated" else source), runtimes.get(simulated)
    capsule, found = array.__dlpack__(dl_device=(2, 999), copy=True, stream=7), np.empty_like(X)
    address = capsules.read(capsule, "x").address
    runtime.download(address, found, None)
    assert address != array._tensor.address
    np.testing.assert_array_equal(found, X)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"dl_device": (10, 0)}, BufferError), ({"dl_device": (2, 998)}, BufferError), ({"stream": 5}, dw.ArgumentError)],
)
def test_dlpack_refuses_what_it_cannot_give(options, kind):
    with pytest.raises(kind, match=f"^{next(iter(options))} is"):
        dw.to_device(X, "cpu").__dlpack__(**options)


def test_memory_that_was_shared_stays_shared_after_a_mapping():
    array = dw.to_device(X, "cpu")
    shared = np.from_dlpack(array)
    with array.mapped() as view:
        assert np.shares_memory(view, shared)
    CASE.convolve(X, W, BIAS, out=array)
    CASE.check(shared, EXPECTED)


@pytest.fixture
def events(simulated, monkeypatch):
    """What the simulated GPU is asked to order, to keep and to retire."""
    runtime, seen = runtimes.get(simulated), []
    monkeypatch.setattr(cuda_interface, "_runtime_at", lambda address, name: runtime)
    for name in ("order", "retain", "retire"):
        monkeypatch.setattr(runtime, name, lambda *arguments, name=name: seen.append((name, *arguments)))
    return seen


@pytest.mark.parametrize("share", [lambda array: array.__dlpack__(stream=7), lambda array: offered(array)])
def test_shared_gpu_memory_is_retired_once_nothing_refers_to_it(simulated, events, share):
    array = dw.to_device(X, simulated)
    memory, shared = weakref.ref(array._tensor.owner), [share(array), share(array)]
    del array
    assert "retire" not in [event[0] for event in events]
    shared.clear()
    assert [event[2] for event in events if event[0] == "retire"] == [X.nbytes]
    assert memory() is not None
    events.clear()
    assert memory() is None


def test_retired_memory_is_freed_only_after_a_wait_that_began_later():
    retired, owners = Retired(), [np.ones(1), np.ones(1)]
    early, late = map(weakref.ref, owners)
    assert not retired.free(lambda: pytest.fail("there is nothing to wait for"))
    retired.add(owners.pop(0), 2**30)
    assert not retired.free(lambda: False)
    assert retired.is_full and early() is not None
    assert retired.free(lambda: retired.add(owners.pop(), 8) or early() is not None)
    assert not retired.is_full and early() is None and late() is not None


def offered(array, **fields):
    """An array of which only the CUDA array interface is known."""
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | fields, array=array)


def test_cuda_interface_is_read_and_written_with_its_strides(simulated, events):
    x, out = View(X, simulated, np.nan, axis=2, spare=3), View(CASE.blank(EXPECTED.shape), simulated, 77, 0, 3, 4)
    w, bias = (offered(dw.to_device(each, simulated)) for each in (W, BIAS))
    y = CASE.convolve(offered(x.array), w, bias)
    assert isinstance(y, dw.DeviceArray)
    CASE.check(y, EXPECTED)
    CASE.plan(X.shape, w, bias, device=simulated)(offered(x.array), out=offered(out.array))
    CASE.check(out.read(), EXPECTED)


@pytest.mark.parametrize("stream", [None, 2, 0x7F00])
def test_cuda_interface_is_ordered_with_its_stream_and_kept_alive(simulated, events, stream):
    x = offered(dw.to_device(X, simulated), stream=stream)
    CASE.convolve(x, W, BIAS)
    assert events[:-1] == ([("order", stream, None), ("order", None, stream)] if stream else [])
    assert events[-1][0] == "retain" and events[-1][1].array is x


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": object()}, "x has a mask"),
        ({"typestr": ">f4"}, "native byte order"),
        ({"typestr": "<c8"}, "complex64"),
        ({"data": (0, False)}, "describe no array"),
        ({"strides": (4,)}, "describe no array"),
        ({"shape": None}, "cannot be read"),
    ],
)
def test_cuda_interface_that_cannot_be_used_is_refused(simulated, events, fields, message):
    with pytest.raises(dw.Error, match=message):
        CASE.convolve(offered(dw.to_device(X, simulated), **fields), W, BIAS)


def test_read_only_cuda_interface_is_no_out(simulated, events):
    array = dw.to_device(X, simulated)
    read_only = offered(array, data=(array._tensor.address, True))
    CASE.check(CASE.convolve(read_only, W, BIAS), EXPECTED)
    with pytest.raises(dw.ArgumentError, match=r"out .*read-only"):
        CASE.convolve(dw.to_device(X, simulated), W, BIAS, out=read_only)


def test_cuda_interface_is_computed_where_its_memory_is(simulated, monkeypatch):
    driver, runtime = pytest.importorskip("depthwise.runtimes.cuda.driver"), runtimes.get(simulated)
    monkeypatch.setitem(runtimes._by_name, "cuda", object())
    monkeypatch.setattr(runtime, "context", 0x1000, raising=False)
    x = offered(dw.to_device(X, simulated))
    for context in (0, 0x1000):
        monkeypatch.setattr(driver, "place_of", lambda address, context=context: driver.Place(999, context))
        assert CASE.convolve(x, W, BIAS).device == runtime.device
    for place, message in [(driver.Place(999, 0x2000), "primary context"), (None, "no CUDA memory")]:
        monkeypatch.setattr(driver, "place_of", lambda address, place=place: place)
        with pytest.raises(dw.ArgumentError, match=message):
            CASE.convolve(x, W, BIAS)


def test_only_cuda_arrays_offer_the_interface():
    assert not hasattr(dw.to_device(X, "cpu"), "__cuda_array_interface__")
