"""3-D layers in PyTorch, with settings that differ on each axis."""

import copy
import pickle

import pytest
from test_torch import place as place

torch = pytest.importorskip("torch")
dwt = pytest.importorskip("depthwise.torch")
nn, functional = torch.nn, torch.nn.functional

CHANNELS, SIZE = 4, (6, 7, 9)
GEOMETRY = {"stride": (2, 1, 3), "padding": (1, 2, 0), "dilation": (1, 2, 1)}
FORMATS = pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d], ids=str)


def _images(place, memory_format=torch.contiguous_format, dtype=torch.float64):
    x = torch.randn(2, CHANNELS, *SIZE, device=place, dtype=dtype, generator=torch.Generator(place).manual_seed(0))
    return x.contiguous(memory_format=memory_format).requires_grad_()


def _with_gradients(y, *sources):
    return y, *torch.autograd.grad(y.square().sum(), sources)


def _pair(place, kind=nn.Conv3d, dtype=torch.float64, **options):
    theirs = kind(CHANNELS, CHANNELS, (3, 2, 4), groups=CHANNELS, device=place, dtype=dtype, **GEOMETRY | options)
    return dwt.convert(copy.deepcopy(theirs)), theirs


def _assert_reached(layer, *inputs):
    [entry] = dwt.report(layer, *inputs)
    assert (entry.status, entry.reached, entry.missed) == ("converted", 1, 0)


@FORMATS
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_functions(place, name, memory_format):
    x, is_transposed = _images(place, memory_format), name == "conv_transpose3d"
    shape = (CHANNELS, 2) if is_transposed else (2 * CHANNELS, 1)
    w, bias = (torch.randn(each).to(x).requires_grad_() for each in ((*shape, 3, 2, 4), 2 * CHANNELS))
    options = GEOMETRY | {"groups": CHANNELS} | ({"output_padding": (1, 0, 2)} if is_transposed else {})
    ours, theirs = (
        _with_gradients(getattr(each, name)(x, w, bias, **options), x, w, bias) for each in (dwt, functional)
    )
    torch.testing.assert_close(ours, theirs)
    assert ours[0].is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes(place, mode):
    (ours, theirs), x = _pair(place, padding_mode=mode), _images(place)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours(x[0]), theirs(x[0]))
    _assert_reached(ours, x)


def test_output_size(place):
    (ours, theirs), x = _pair(place, nn.ConvTranspose3d), _images(place)
    torch.testing.assert_close(ours(x, (12, 5, 30)), theirs(x, (12, 5, 30)))
    _assert_reached(ours, x, (12, 5, 30))


@FORMATS
def test_autocast(place, memory_format):
    (ours, theirs), x = _pair(place, dtype=torch.float32), _images(place, memory_format, torch.float32)
    with torch.autocast(place, torch.bfloat16):
        y = ours(x)
    assert y.dtype == torch.bfloat16
    results = _with_gradients(y.float(), x, ours.weight), _with_gradients(theirs(x), x, theirs.weight)
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() < 2**-7 * wanted.norm()


def test_a_converted_layer_can_be_pickled_traced_and_reverted():
    (ours, theirs), x = _pair("cpu"), _images("cpu")
    _assert_reached(pickle.loads(pickle.dumps(ours)), x)
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(copy.deepcopy(ours)))(x), theirs(x))
    assert type(dwt.revert(ours)) is nn.Conv3d


@pytest.mark.full
@FORMATS
def test_compiled(place, memory_format):
    (ours, theirs), x = _pair(place, dtype=torch.float32), _images(place, memory_format, torch.float32)
    torch.compiler.reset()
    y = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = _with_gradients(theirs(x), x, theirs.weight)
    torch.testing.assert_close(_with_gradients(y, x, ours.weight), wanted, rtol=1e-4, atol=1e-4)
    assert y.stride() == wanted[0].stride()
