"""The causal kernels beside a NumPy oracle: on the CPU, on a simulated GPU and, where there is one, on CUDA."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
from simulator import SimulatedRuntime

import depthwise as dw
from depthwise.engine import dispatch

torch = pytest.importorskip("torch")

from depthwise.torch import memory  # noqa: E402
from depthwise.torch.causal import causal_conv1d_fn, causal_conv1d_update  # noqa: E402

LAYOUTS = ("lines", "channels", "mamba", "lines_slice", "channels_slice", "shifted", "strided")


def installed_nvrtc():
    try:
        from depthwise.runtimes.cuda import nvrtc

        nvrtc.architectures()
    except (ImportError, dw.DeviceError):
        return None
    return nvrtc


class TensorSimulator(SimulatedRuntime):
    """Simulates on the memory of the CPU tensors whose addresses have been asked for."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def note(self, address, tensor):
        storage = tensor.untyped_storage()
        self.storages[address] = (
            torch.empty(0, dtype=torch.uint8).set_(storage).numpy(),
            address - storage.data_ptr(),
        )
        return address

    def load(self, spec):
        """Where NVRTC is installed, it must accept what is simulated."""
        if nvrtc := installed_nvrtc():
            assert nvrtc.compile_source(spec.source, 90)
        return super().load(spec)

    def find(self, address):
        return self.storages[address]


@pytest.fixture(params=["cpu", "simulated", "cuda"])
def place(request, monkeypatch):
    """The device of the tensors."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    if request.param == "simulated":
        runtime, data_ptr = TensorSimulator(), torch.Tensor.data_ptr
        monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: runtime.note(data_ptr(tensor), tensor))
        monkeypatch.setattr(memory, "runtime_of", lambda device, name: runtime)
    dispatch.forget()
    # What a kernel fails to write is then a NaN.
    allocator = memory._allocator

    def poisoned(device):
        return lambda *form: allocator(device)(*form).fill_(torch.nan if form[2].is_floating_point else 255)

    monkeypatch.setattr(memory, "_allocator", poisoned)
    yield "cuda" if request.param == "cuda" else "cpu"
    dispatch.forget()


def laid_out(values, layout):
    """The same values with other strides, and NaNs in any gaps."""
    batch, dim, length = values.shape

    def room(*shape):
        return values.new_full(shape, torch.nan)

    views = {
        "lines": lambda: room(batch, dim, length),
        "channels": lambda: room(batch, length, dim).mT,
        "mamba": lambda: room(2 * dim, batch, length).transpose(0, 1)[:, :dim],
        "lines_slice": lambda: room(batch, dim, length + 16)[..., 8:-8],
        "channels_slice": lambda: room(batch, length, dim + 16).mT[:, 8:-8],
        "shifted": lambda: room(batch * dim * length + 1)[1:].view(batch, dim, length),
        "strided": lambda: room(batch, dim, 2 * length)[..., ::2],
    }
    return views[layout]().copy_(values)


def as_array(tensor):
    return tensor.detach().double().cpu().numpy()


def oracle(x, w, bias, ids, initial, silu, dy, dfinal, size=lambda array: array, dilation=1):
    """y, the final states and the gradients of x, w, bias and initial. With `size=abs`, the scale of their errors."""
    (batch, _, length), history = x.shape, (w.shape[1] - 1) * dilation
    read = [slice(first, first + length) for first in range(0, history + 1, dilation)]
    ids = np.zeros((batch, length), int) if ids is None else ids
    padded, padded_ids = np.concatenate([initial, x], 2), np.concatenate([ids[:, :1].repeat(history, 1), ids], 1)
    masks = [((padded_ids[:, steps] == ids) & (ids >= 0))[:, None] for steps in read]
    terms = [np.where(mask, padded[..., read[j]], 0) for j, mask in enumerate(masks)]
    total = size(bias[:, None]) + sum(size(term * w[:, j, None]) for j, term in enumerate(terms))
    y, slope = total, size(dy)
    if silu and size is abs:
        slope = slope * (1 + total)
    elif silu:
        gate = 1 / (1 + np.exp(-total))
        y, slope = total * gate, dy * gate * (1 + total * (1 - gate))
    y, slope = (np.where(ids[:, None] >= 0, each, 0) for each in (y, slope))
    is_kept = ((padded_ids[:, length:] == ids[:, -1:]) & (ids[:, -1:] >= 0))[:, None]
    dpadded = np.zeros_like(padded)
    dpadded[..., length:] = np.where(is_kept, size(dfinal), 0)
    for j, mask in enumerate(masks):
        dpadded[..., read[j]] += mask * slope * size(w[:, j, None])
    dw = np.stack([(size(term) * slope).sum((0, 2)) for term in terms], 1)
    final = np.where(is_kept, size(padded[..., length:]), 0)
    return y, final, dpadded[..., history:], dw, slope.sum((0, 2)), dpadded[..., :history]


def assert_close(name, found, expected, scale, summed, roundings=1):
    """Within rounding to the result's type, and a few roundings in the sum's."""
    info = torch.finfo(found.dtype)
    rounded = abs(expected) if roundings == 1 else scale
    allowed = roundings * info.eps / 2 * (rounded + info.tiny) + 8 * torch.finfo(summed).eps * scale
    assert (abs(as_array(found) - expected) <= allowed).all(), name


@dataclass(frozen=True)
class Case:
    shape: tuple
    width: int
    layout: str
    dtype: str = "float32"
    weight_dtype: str = "float32"
    dy_layout: str | None = None
    bias: bool = True
    silu: bool = True
    ids: bool = False
    states: bool = False
    long_ids: bool = False
    dilation: int = 1

    def __str__(self):
        return "-".join(name if value is True else str(value) for name, value in vars(self).items() if value)


def check(case, place):
    generator, (batch, dim, length) = torch.Generator().manual_seed(0), case.shape
    dtype, weight_dtype = getattr(torch, case.dtype), getattr(torch, case.weight_dtype)

    def draw(dtype, *shape):
        return torch.randn(shape, generator=generator).to(place, dtype)

    x, dy = draw(dtype, *case.shape), laid_out(draw(dtype, *case.shape), case.dy_layout or case.layout)
    w, bias = draw(weight_dtype, dim, case.width), draw(weight_dtype, dim) * case.bias
    initial, dfinal = (draw(dtype, batch, dim, (case.width - 1) * case.dilation) * case.states for _ in range(2))
    ids = None
    if case.ids:
        ids = (torch.rand(batch, length, generator=generator) < 0.15).cumsum(1).to(place, torch.int32)
        ids[ids % 4 == 3] = -1
        if case.long_ids:  # they differ only in their upper halves, and their lower halves look negative
            ids = ids.long() * 2**32 + 2**31
        x.masked_fill_(ids[:, None] < 0, torch.nan)
    x, initial = laid_out(x, case.layout), laid_out(initial, "channels")
    leaves = [each.requires_grad_() for each in (x, w, bias, initial)]

    given = (x, w, bias if case.bias else None, ids, initial if case.states else None)
    y, final = causal_conv1d_fn(*given, True, activation="silu" if case.silu else None, dilation=case.dilation)
    outputs, incoming = ([y, final], [dy, dfinal]) if case.states else ([y], [dy])
    gradients = torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)

    arrays = [*map(as_array, (x, w, bias)), ids if ids is None else ids.cpu().numpy(), as_array(initial), case.silu]
    expected, scales = (
        oracle(*arrays, as_array(dy), as_array(dfinal), size, case.dilation) for size in (np.array, abs)
    )
    assert [each is not None for each in gradients] == [True, True, case.bias, case.states]
    names, summed = ("y", "final", "dx", "dw", "dbias", "dinitial"), torch.promote_types(dtype, torch.float32)
    for name, found, value, scale in zip(names, (y, final, *gradients), expected, scales, strict=True):
        if found is not None:
            # The final states' gradient is added to one that has been rounded.
            assert_close(name, found, value, scale, summed, 2 if case.states and name in ("dx", "dinitial") else 1)


EDGES = [
    Case((2, 8, 64), 4, "lines", "bfloat16"),
    Case((3, 5, 37), 4, "lines", "bfloat16", ids=True, states=True),
    Case((2, 3, 40), 7, "mamba", "float32", ids=True, states=True),
    Case((2, 136, 37), 4, "channels_slice", "bfloat16", "bfloat16", ids=True, states=True),
    Case((2, 3, 40), 4, "lines", "bfloat16", ids=True, states=True, long_ids=True),
    Case((2, 8, 21), 4, "channels", ids=True, long_ids=True),
    Case((1, 3, 50), 9, "lines", ids=True, long_ids=True),
    Case((2, 6, 2), 8, "channels", "float64", "float64", states=True),
    Case((2, 3, 1), 5, "lines", "float16", states=True),
    Case((3, 7, 19), 1, "channels", bias=False, silu=False, states=True),
    Case((2, 3, 21), 2, "shifted", "float16", "float64", dy_layout="channels", silu=False),
    Case((1, 2, 4500), 31, "lines_slice", ids=True, states=True),
    Case((2, 19, 150), 31, "channels", "bfloat16", ids=True, states=True),
    Case((1, 2, 70), 200, "strided", "float64", bias=False, states=True),
    Case((9, 1, 2100), 3, "lines", silu=False),
    Case((2, 3, 37), 3, "lines", "bfloat16", ids=True, states=True, dilation=3),
    Case((2, 8, 21), 4, "channels", ids=True, states=True, dilation=2),
    Case((2, 19, 70), 4, "channels", ids=True, states=True, dilation=3),
    Case((1, 2, 90), 9, "lines", ids=True, states=True, dilation=20),
    Case((2, 3, 50), 4, "lines", "bfloat16", states=True),
    Case((2, 3, 131), 4, "lines", "bfloat16", states=True),
    Case((2, 3, 150), 31, "lines", "bfloat16", silu=False, states=True),
    Case((2, 3, 21), 5, "lines", silu=False, states=True, dilation=7),
    Case((2, 6, 150), 31, "channels", "bfloat16", states=True),
    Case((3, 2, 1501), 31, "lines", "bfloat16", states=True),
    Case((40, 1, 44), 10, "lines", dilation=3),
]


def drawn_cases(count):
    rng, types = random.Random(0), ("float16", "bfloat16", "float32", "float64")
    for _ in range(count):
        shape = (rng.randint(1, 4), rng.choice([1, 2, 7, 8, 24, 130]), rng.choice([1, 2, 3, 8, 15, 64, 131, 520]))
        width, layout = rng.choice([1, 2, 3, 4, 4, 4, 5, 8, 9, 16, 31, 200]), rng.choice(LAYOUTS)
        switches = [rng.random() < 0.5 for _ in range(5)]
        dtypes, dy_layout = rng.choices(types, k=2), rng.choice([layout, rng.choice(LAYOUTS)])
        yield Case(shape, width, layout, *dtypes, dy_layout, *switches, rng.choice([1, 1, 1, 2, 3, 7]))


@pytest.mark.parametrize(
    "case", [*EDGES, *(pytest.param(case, marks=pytest.mark.full) for case in drawn_cases(120))], ids=str
)
def test_results_and_gradients(place, case):
    check(case, place)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_silu_takes_its_limits(place, dtype):
    x = torch.tensor([[[-torch.inf, -1e30, 1e30, torch.inf, torch.nan]]], dtype=dtype, device=place, requires_grad=True)
    y = causal_conv1d_fn(x, torch.ones(1, 1, device=place), activation="swish")
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(y, x.clamp(min=0), rtol=0, atol=1e-30, equal_nan=True)
    torch.testing.assert_close(x.grad, x.clamp(0, 1), rtol=0, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize("layout", ["lines", "channels"])
def test_gradients_have_the_same_bits_for_any_thread_count(layout):
    x, dy = (laid_out(torch.randn(8, 48, 900), layout) for _ in range(2))
    w, bias = torch.randn(48, 4, requires_grad=True), torch.randn(48, requires_grad=True)
    results = []
    for threads in (1, 2, 3):
        dw.set_num_threads(threads)
        results.append(torch.autograd.grad(causal_conv1d_fn(x, w, bias, activation="silu"), (w, bias), dy))
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize(
    ("width", "dilation", "state_length", "length", "is_ring", "dtype"),
    [
        (4, 1, 4, None, False, torch.bfloat16),
        (4, 1, 3, 5, False, torch.float32),
        (4, 1, 7, None, True, torch.float16),
        (3, 1, 2, 5, True, torch.float64),
        (31, 1, 40, 2, False, torch.float32),
        (31, 1, 30, 3, True, torch.float32),
        (1, 1, 0, 2, True, torch.float32),
        (4, 3, 9, None, False, torch.float32),
        (17, 2, 35, 3, True, torch.float32),
    ],
)
def test_update(place, width, dilation, state_length, length, is_ring, dtype):
    torch.manual_seed(0)
    batch, dim, entries, steps = 6, 70, 5, length or 1
    x = laid_out(torch.randn(batch, dim, steps).to(place, dtype), "channels_slice")
    state = laid_out(torch.randn(entries, dim, state_length).to(place, dtype), "channels" if is_ring else "lines")
    w, bias = torch.randn(width, dim, device=place).T, torch.randn(dim, device=place)
    indices, positions = [3, -1, 0, entries, 4, 2**31 - 1], [2**31 - 1, 0, -(2**31), 1, -3, 2]

    after, history = as_array(state).copy(), np.zeros((batch, dim, (width - 1) * dilation))
    for row, t in itertools.product((0, 2, 4), range(steps)):
        line, start = after[indices[row]], positions[row] if is_ring else 0
        if t == 0:
            history[row] = line[:, [(start + back) % state_length for back in range(-history.shape[2], 0)]]
        if state_length:
            line[:] = line if is_ring else np.roll(line, -1, 1)
            line[:, (start + t) % state_length if is_ring else -1] = as_array(x)[row, :, t]
    ids = np.array([0, -1] * 3)[:, None].repeat(steps, 1)
    arrays = [*map(as_array, (x, w, bias)), ids, history, True, np.zeros(x.shape), history]
    expected, scale = (oracle(*arrays, size, dilation)[0] for size in (np.array, abs))

    ring = torch.tensor(positions, dtype=torch.int32, device=place) if is_ring else None
    chosen = torch.tensor(indices, dtype=torch.int64 if is_ring else torch.int32, device=place)
    y = causal_conv1d_update(x if length else x[..., 0], state, w, bias, "silu", ring, chosen, dilation)
    assert y.ndim == (3 if length else 2)
    assert_close("y", y.reshape(x.shape), expected, scale, torch.promote_types(dtype, torch.float32))
    np.testing.assert_array_equal(as_array(state), after)
