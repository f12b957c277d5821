"""Calls join the caller's current stream, never wait for it, and can be captured in a graph."""

import gc

import numpy as np
import pytest
from cases import LAYOUTS, Case, as_torch

import depthwise as dw
from depthwise import reference

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
pytestmark = pytest.mark.usefixtures("cuda")

# About half a second: far longer than queueing a call takes, even on a busy host.
HOLD_CYCLES = 10**9
CASE = Case((9, 9))
X, W, BIAS = CASE.operands()
EXPECTED = CASE.expected(X, W, BIAS)


def _caller(way):
    """A function of x, for one way to call."""
    w, bias = as_torch(W, "cuda"), as_torch(BIAS, "cuda")
    filters, scattered = w.permute(2, 0, 1)[:, None].contiguous(), w.transpose(0, 1).contiguous().transpose(0, 1)
    if way == "plan":
        return CASE.plan(X.shape, W, BIAS, device="cuda")
    if way == "pinned_weights":
        w, bias = w.cpu().pin_memory(), bias.cpu().pin_memory()
    if way == "depthwise_torch":
        return lambda x: dwt.conv2d(x.permute(0, 3, 1, 2), filters, bias, padding=1).permute(0, 2, 3, 1)
    weights = {"host_weights": (W, BIAS), "scattered_weights": (scattered, bias)}.get(way, (w, bias))
    return lambda x: CASE.convolve(x, *weights)


def _capturing(graph):
    gc.collect()  # or other tests' arrays might be freed in the middle of the capture
    return torch.cuda.graph(graph)


def _behind_a_held_stream(stream, work):
    """The result of `work`, queued while the stream is busy. It fails if the work waited for the stream."""
    torch.cuda.synchronize()
    gc.collect()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(HOLD_CYCLES)
        released = stream.record_event()
        result = work()
        has_waited = released.query()
    stream.synchronize()
    assert not has_waited
    return result


@pytest.mark.parametrize(
    ("way", "is_default_stream"),
    [
        ("function", False),
        ("plan", False),
        ("depthwise_torch", False),
        ("scattered_weights", False),
        ("pinned_weights", False),
        ("host_weights", False),
        ("host_weights", True),
    ],
)
def test_pytorch_stream(way, is_default_stream):
    call, real, blank = _caller(way), as_torch(X, "cuda"), as_torch(CASE.blank(X.shape), "cuda")
    stream, x = torch.cuda.default_stream() if is_default_stream else torch.cuda.Stream(), blank.clone()
    # Loading a kernel may wait for the device, so that happens first, on both streams.
    call(blank)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(x.copy_(blank))
    # On any other stream, the kernel would read x while it is still NaN.
    CASE.check(_behind_a_held_stream(stream, lambda: call(x.copy_(real))), EXPECTED)


def test_cupy_stream():
    cupy = pytest.importorskip("cupy")
    x, real, w, bias = map(cupy.asarray, (CASE.blank(X.shape), X, W, BIAS))
    stream = cupy.cuda.Stream(non_blocking=True)

    def work():
        with stream:
            x.data.copy_from_device_async(real.data, x.nbytes, stream)
            return CASE.convolve(x, w, bias)

    CASE.convolve(x, w, bias)
    torch.cuda.synchronize()
    with stream:
        CASE.convolve(x, w, bias)
    CASE.check(_behind_a_held_stream(torch.cuda.ExternalStream(stream.ptr), work), EXPECTED)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_host_weights_may_change_as_soon_as_the_call_returns(is_pinned):
    x, w = as_torch(X, "cuda"), as_torch(W).pin_memory() if is_pinned else as_torch(W)
    CASE.convolve(x, w, BIAS)

    def work():
        y = CASE.convolve(x, w, BIAS)
        w.fill_(np.nan)
        return y

    CASE.check(_behind_a_held_stream(torch.cuda.default_stream(), work), EXPECTED)


@pytest.mark.parametrize("way", ["function", "plan", "depthwise_torch", "scattered_weights"])
def test_graph_replays_on_changed_data(way):
    call, x, graph = _caller(way), as_torch(X, "cuda"), torch.cuda.CUDAGraph()
    call(x)
    with _capturing(graph):
        y = call(x)
    for seed in (1, 2):
        changed = CASE.operands(seed)[0]
        x.copy_(as_torch(changed))
        y.fill_(torch.nan)
        graph.replay()
        CASE.check(y, CASE.expected(changed, W, BIAS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_graph_captures_a_first_call_and_reads_changed_weights(layout):
    # A shape that no other test has, so that it is compiled during the capture.
    case = Case((23, 19), 24, (7, 7), padding=((3, 3), (3, 3)), layout=layout, dtype="bfloat16")
    tensors = [as_torch(array, "cuda") for array in case.operands()]
    out, graph = as_torch(case.blank(case.shape), "cuda"), torch.cuda.CUDAGraph()
    with _capturing(graph):
        case.convolve(*tensors, out=out)
    operands = case.operands(1)
    for tensor, array in zip(tensors, operands, strict=True):
        tensor.copy_(as_torch(array))
    graph.replay()
    case.check(out, case.expected(*operands))


def test_host_weights_are_refused_during_a_capture_which_survives():
    call, x, graph = _caller("function"), as_torch(X, "cuda"), torch.cuda.CUDAGraph()
    call(x)
    with _capturing(graph):
        with pytest.raises(dw.DeviceError, match="captured"):
            CASE.convolve(x, W, BIAS)
        y = call(x)
    graph.replay()
    CASE.check(y, EXPECTED)


def test_arrays_and_plans_may_be_dropped_during_a_capture():
    x, call = as_torch(X, "cuda"), _caller("plan")
    call(x)
    dropped = [dw.to_device(X, "cuda"), _caller("plan")]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dropped.clear()
        gc.collect()
        y = call(x)
    graph.replay()
    assert reference.error_ratio(y.cpu().numpy(), EXPECTED, CASE.dtype, taps=9) <= 1


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_kernel_that_starts_early_sees_all_that_earlier_ones_wrote(is_captured):
    """Each layer moves the image by a row and adds one, between two arrays, with PyTorch's kernels among them."""
    w = torch.zeros(3, 3, 64, device="cuda")
    w[0, 1] = 1
    ones, start = torch.ones(64, device="cuda"), torch.randint(99, (8, 96, 40, 64), device="cuda").float()
    arrays, expected = [start.clone(), torch.empty_like(start)], start
    for step in range(60):
        expected = torch.nn.functional.pad(expected, (0, 0, 0, 0, 1, -1)) + 1 + (step % 3 == 0)

    def chain():
        arrays[0].copy_(start)
        for step in range(60):
            result = dw.conv2d(arrays[step % 2], w, ones, padding=1, out=arrays[1 - step % 2])
            if step % 3 == 0:
                result += 1

    chain()
    if is_captured:
        with _capturing(graph := torch.cuda.CUDAGraph()):
            chain()
    for _ in range(5):
        torch.cuda._sleep(HOLD_CYCLES // 50)  # so that the launches queue up, and then follow each other closely
        graph.replay() if is_captured else chain()
        assert torch.equal(arrays[0], expected)
