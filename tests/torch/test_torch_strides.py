"""A converted layer's result has the strides of PyTorch's, on the CPU and on CUDA."""

import copy

import pytest
from test_torch import place as place

from depthwise.engine import dispatch

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
launches = pytest.importorskip("depthwise.torch.launches")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The rank, whether it is transposed, the multiplier, and the options.
LAYERS = {
    "1d": (1, False, 1, {"kernel_size": 3, "padding": 1}),
    "1d_transposed": (1, True, 2, {"kernel_size": 4, "stride": 2}),
    "3x3": (2, False, 1, {"kernel_size": 3, "padding": 1}),
    "1x1": (2, False, 1, {"kernel_size": 1}),
    "global": (2, False, 1, {"kernel_size": (5, 4)}),
    "global_multiplier": (2, False, 2, {"kernel_size": (5, 4)}),
    "dilated": (2, False, 2, {"kernel_size": 3, "padding": 2, "dilation": 2, "stride": 2}),
    "same_even": (2, False, 1, {"kernel_size": 2, "padding": "same"}),
    "replicate": (2, False, 1, {"kernel_size": 3, "padding": 1, "padding_mode": "replicate"}),
    "transposed": (2, True, 1, {"kernel_size": 3, "stride": 2, "output_padding": 1}),
    "transposed_long_tail": (2, True, 1, {"kernel_size": 3, "dilation": 2, "output_padding": 1}),
    "3d": (3, False, 1, {"kernel_size": (3, 1, 2), "padding": 1}),
    "3d_temporal": (3, False, 2, {"kernel_size": (3, 1, 1), "padding": (1, 0, 0)}),
    "3d_transposed": (3, True, 1, {"kernel_size": 3, "stride": (2, 1, 2), "output_padding": (1, 0, 0)}),
}
CHANNELS = 8


def _channels_last(tensor):
    return torch.empty_permuted(
        tensor.shape, (0, *range(2, tensor.ndim), 1), dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


def _layers(name, place, dtype, has_channels_last_weights):
    rank, is_transposed, multiplier, options = LAYERS[name]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    theirs = kind(CHANNELS, CHANNELS * multiplier, groups=CHANNELS, device=place, dtype=dtype, **options)
    if has_channels_last_weights:
        theirs.weight.data = _channels_last(theirs.weight.data)
    return dwt.convert(copy.deepcopy(theirs)), theirs


def _inputs(name, place, dtype):
    rank = LAYERS[name][0]
    sizes = [(5, 4)] if name.startswith("global") else [(5,), (1,)] if rank == 1 else [(5, 4), (1, 4), (5, 1), (1, 1)]
    for size in [(3, 5, 4), (1, 5, 1), (3, 1, 1)] if rank == 3 else sizes:
        x = torch.zeros(16, CHANNELS, *size, device=place, dtype=dtype)
        last, wide = _channels_last(x), _channels_last(torch.cat([x, x], 1))
        yield from (x, x[:1], x[0], x[:2].mT.contiguous().mT, last, last[:1], last[0], wide[:2, :CHANNELS])
        yield last[:1].expand(2, *x.shape[1:])


@pytest.fixture
def no_kernels(monkeypatch):
    """Strides are settled before a kernel is chosen, so thousands of cases need not be compiled."""

    def prepare(stages, inputs, results, channels_last):
        device = inputs["x"].device
        return lambda *_: launches.memory.allocate(device, results["y"])

    monkeypatch.setattr(launches, "prepare", prepare)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # PyTorch would wake its threads for each group
    yield
    torch.set_num_threads(threads)
    dispatch.forget()


def _differences(name, place, dtype, autocast=False):
    for has_channels_last_weights in (False, True):
        ours, theirs = _layers(name, place, dtype, has_channels_last_weights)
        for x in _inputs(name, place, dtype):
            with torch.no_grad(), torch.autocast(place, enabled=autocast):
                found, expected = ours(x).stride(), theirs(x).stride()
            if found != expected:
                yield f"{dtype} {tuple(x.shape)} {x.stride()}, weights {ours.weight.stride()}: {found} for {expected}"


@pytest.mark.parametrize("name", LAYERS)
def test_strides_are_pytorchs(place, name, no_kernels):
    dtypes = [torch.float32, torch.float64, *[torch.float16, torch.bfloat16] * (place == "cuda")]
    assert not [each for dtype in dtypes for each in _differences(name, place, dtype)]
    assert not list(_differences(name, place, torch.float32, autocast=True))


@pytest.mark.parametrize("name", ["3x3", "transposed"])
def test_strides_follow_pytorchs_switches(place, name, no_kernels, monkeypatch):
    for is_enabled in (True, False):
        monkeypatch.setattr(torch.backends.cudnn if place == "cuda" else torch.backends.mkldnn, "enabled", is_enabled)
        assert not list(_differences(name, place, torch.float32))


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    [
        *((name, False) for name in ("1d", "3x3", "transposed_long_tail")),
        ("1d", True),
        *(pytest.param(name, True, marks=pytest.mark.full) for name in ("3x3", "transposed_long_tail")),
    ],
)
def test_an_input_in_the_other_format_gives_the_same_values_and_gradients(place, name, is_compiled):
    # On CUDA only cuDNN keeps channels_last, and it takes no float64.
    dtype, is_1d = torch.float32 if place == "cuda" else torch.float64, name == "1d"
    ours, theirs = _layers(name, place, dtype, not is_1d)
    torch.compiler.reset()
    backend = "inductor" if place == "cuda" else "aot_eager"
    forward = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True) if is_compiled else ours
    for batch in (2, 2, 3):
        x = torch.randn(batch, CHANNELS, *(5, 4)[: LAYERS[name][0]], device=place, dtype=dtype)
        x = (_channels_last(x) if is_1d else x).requires_grad_()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results = [
                (y := function(x), *torch.autograd.grad(y.square().sum(), (x, *model.parameters())))
                for function, model in ((forward, ours), (theirs, theirs))
            ]
        assert results[0][0].stride() == results[1][0].stride()
        torch.testing.assert_close(*results, **{"rtol": 1e-4, "atol": 1e-4} if place == "cuda" else {})


def test_a_transposed_sequence_is_copied_once_for_both_passes(place):
    ours = _layers("1d", place, torch.float32, False)[0]
    x = torch.randn(2, 5, CHANNELS, device=place).mT.requires_grad_()
    grad = torch.ones(x.shape, device=place)
    for _ in range(2):  # the first round compiles
        with torch.autograd.profiler.profile() as profile:
            torch.autograd.grad(ours(x), (x, *ours.parameters()), grad)
    assert sum(event.name == "aten::copy_" for event in profile.function_events) == 1
