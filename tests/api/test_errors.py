"""Bad input gets a `dw.Error` that names the argument, its value and what would work, and writes nothing."""

from dataclasses import replace

import numpy as np
import pytest
from cases import Case

import depthwise as dw
from depthwise import runtimes

X, W, BIAS = Case().operands()
VALUE, TYPE = dw.ArgumentError, dw.ArgumentTypeError


class Broken:
    def __dlpack__(self, **options):
        raise BufferError("its values are not computed yet")


BAD = [
    ({"stride": 0}, VALUE, "stride is 0.*from 1"),
    ({"stride": (1, -1)}, VALUE, r"stride is \(1, -1\)"),
    ({"stride": 2**63}, VALUE, "stride is 9223372036854775808"),
    ({"stride": (1, 1, 1)}, VALUE, r"stride is \(1, 1, 1\); give an int or \(h, w\)"),
    ({"stride": ()}, VALUE, r"stride is \(\)"),
    ({"stride": 1.0}, TYPE, "stride is 1.0"),
    ({"stride": True}, TYPE, "stride is True"),
    ({"stride": None}, TYPE, "stride is None"),
    ({"dilation": 0}, VALUE, "dilation is 0"),
    ({"dilation": "1"}, TYPE, "dilation is '1'"),
    ({"dilation": 6}, VALUE, "span 13.*height is 9.*pad by 2 more"),
    ({"padding": -1}, VALUE, "padding is -1.*from 0"),
    ({"padding": "full"}, VALUE, "padding is 'full'.*'same'"),
    ({"padding": "causal"}, VALUE, "padding is 'causal'"),
    ({"padding": (1, 1, 1, 1)}, VALUE, r"padding is \(1, 1, 1, 1\).*\(top, bottom\)"),
    ({"padding": ((1, 1), (1,))}, VALUE, "padding is"),
    ({"padding": None}, TYPE, "padding is None"),
    ({"ceil_mode": "no"}, TYPE, "ceil_mode is 'no'"),
    ({"layout": "NLC"}, VALUE, "layout is 'NLC'.*'NHWC' or 'NCHW'"),
    ({"layout": None}, TYPE, "layout is None"),
    ({"weight_layout": "WHC"}, VALUE, "weight_layout is 'WHC'.*keras"),
    ({"activation": "mish"}, VALUE, "activation is 'mish'.*relu6"),
    ({"activation": "bounded_relu"}, VALUE, "needs a value for upper"),
    ({"activation": np.tanh}, TYPE, "activation is <ufunc 'tanh'>"),
    ({"quant": (1.0, 0)}, TYPE, "quant is"),
    ({"device": "tpu"}, VALUE, "device is 'tpu'.*cpu"),
    ({"device": "cpu:1"}, VALUE, "device is 'cpu:1'.*only cpu"),
    ({"device": 0}, TYPE, "device is 0"),
    ({"x": None}, TYPE, "x is None"),
    ({"x": "image.png"}, TYPE, "x is 'image.png'"),
    ({"x": Broken()}, TYPE, "x is a Broken.*not computed yet"),
    ({"x": X[0, 0]}, VALUE, r"x has shape \(10, 8\).*4 axes"),
    ({"x": X[None]}, VALUE, "x has shape"),
    ({"x": np.float32(1)}, VALUE, r"x has shape \(\)"),
    ({"x": X[:, :0]}, VALUE, "only its batch may be empty"),
    ({"x": X[..., :0]}, VALUE, "only its batch may be empty"),
    ({"x": X.astype(np.int32)}, TYPE, "x has type int32.*float32"),
    ({"x": X.astype(np.complex64)}, TYPE, "x has type complex64"),
    ({"x": X.astype(object)}, TYPE, "x has type object"),
    ({"x": np.ma.masked_less(X, 0)}, VALUE, "x has masked elements"),
    ({"x": [[[1.0, 2.0], [3.0]]]}, VALUE, "x is no regular nest"),
    ({"x": [[["a"]]]}, TYPE, "x holds values of type"),
    ({"x": X.transpose(0, 3, 1, 2)}, VALUE, "8 channels.*input's 10"),
    ({"x": X.transpose(0, 3, 1, 2), "w": W.transpose(2, 0, 1)[:, None]}, VALUE, 'did you mean layout="NCHW"'),
    ({"w": W.transpose(2, 0, 1)[:, None]}, VALUE, 'did you mean weight_layout="C1HW"'),
    ({"w": None}, TYPE, "w is None"),
    ({"w": W[..., :7]}, VALUE, "weights have 7 channels, which is no multiple of the input's 8"),
    ({"w": W[:0]}, VALUE, "w has shape.*non-empty"),
    ({"w": W[0, 0]}, VALUE, r"w has shape \(8,\)"),
    ({"w": W.astype(np.float64)}, TYPE, "w has type float64.*convert w to float32"),
    ({"w": W.astype(np.float16)}, TYPE, "w has type float16"),
    ({"bias": BIAS[:7]}, VALUE, r"bias has shape \(7,\); it must be \(8,\)"),
    ({"bias": BIAS[None]}, VALUE, "bias has shape"),
    ({"bias": BIAS.astype(np.float64)}, TYPE, "bias has type float64"),
    ({"bias": 0.0}, TYPE, "bias is 0.0"),
    ({"out": np.zeros_like(X[:1])}, VALUE, r"out has shape \(1, 9, 10, 8\); the result's is \(2, 9, 10, 8\)"),
    ({"out": np.zeros(X.shape)}, TYPE, "out has type float64"),
    ({"out": np.frombuffer(bytes(X.nbytes), X.dtype).reshape(X.shape)}, VALUE, "out is read-only"),
    ({"out": X.tolist()}, TYPE, "out is"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD, ids=[message[:30] for *_, message in BAD])
def test_bad_argument(changes, kind, message):
    good = {"x": X, "w": W, "bias": BIAS, "padding": 1, "stride": 1}
    # A remembered good call must not let the bad one through.
    dw.conv2d(**good, out=np.zeros_like(X))
    out = np.zeros_like(X)
    with pytest.raises(kind, match=message):
        dw.conv2d(**good | {"out": out} | changes)
    assert not out.any()


@pytest.mark.parametrize(
    ("call", "x", "w", "meant"),
    [
        (dw.plan, (1, 9, 4), (3, 4), "NLC"),
        (dw.conv2d, (9, 4), (3, 4), "NLC"),
        (dw.conv2d, (4, 9), (4, 1, 5), "NCL"),
        (dw.conv1d, (1, 6, 6, 4), (3, 3, 4), "NHWC"),
        (dw.conv1d, (1, 4, 6, 6), (4, 1, 3, 3), "NCHW"),
    ],
)
def test_shapes_of_the_other_rank_get_a_hint(call, x, w, meant):
    with pytest.raises(VALUE, match=f'did you mean .*conv{len(meant) - 2}d.*layout="{meant}"'):
        call(np.ones(x), np.ones(w))
    dw.plan(x, np.ones(w), layout=meant)


def test_errors_are_also_the_builtin_ones():
    builtins = {VALUE: ValueError, TYPE: TypeError, dw.DeviceError: RuntimeError, dw.OutOfMemoryError: MemoryError}
    for ours, builtin in builtins.items():
        assert issubclass(ours, dw.Error) and issubclass(ours, builtin)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("relu", {"slope": 0.1}, "no parameter 'slope'; it takes none"),
        ("clamp", {"lower": 1, "upper": 0}, "upper=0.0; it must be at least 1.0"),
        ("leaky_relu", {"slope": np.nan}, "slope=nan"),
        ("linear", {"a": np.inf}, "a=inf"),
        ("elu", {"alpha": "1"}, "alpha='1'"),
    ],
)
def test_bad_activation_parameter(name, parameters, message):
    with pytest.raises(dw.Error, match=message):
        dw.Activation(name, **parameters)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.to("meta"), "x is on meta"),
        (lambda x: x.to_sparse(), "x is no plain dense tensor"),
        (lambda x: x.long(), "x has type int64"),
    ],
)
def test_bad_tensor(spoil, message):
    torch = pytest.importorskip("torch")
    dw.conv2d(torch.tensor(X), W)
    with pytest.raises(dw.Error, match=message):
        dw.conv2d(spoil(torch.tensor(X)), W)


def test_arrays_on_the_wrong_device(simulated):
    there = dw.to_device(X, simulated)
    with pytest.raises(VALUE, match=f"device is 'cpu', but x is on {simulated}"):
        dw.conv2d(there, W, device="cpu")
    with pytest.raises(VALUE, match=f"runs on cpu, but w is on {simulated}"):
        dw.conv2d(X, dw.to_device(W, simulated))
    with pytest.raises(VALUE, match=f"runs on cpu, but out is on {simulated}"):
        dw.conv2d(X, W, padding=1, out=there)


@pytest.mark.parametrize("call", [dw.conv2d, dw.plan])
def test_type_that_the_device_lacks(simulated, monkeypatch, call):
    runtime = runtimes.get(simulated)
    monkeypatch.setattr(runtime, "device", replace(runtime.device, dtypes=("float32",)))
    with pytest.raises(TYPE, match=r"x has type float64, which \S+ lacks; it has float32"):
        call(X.astype(np.float64), W.astype(np.float64), device=simulated)


@pytest.mark.parametrize("device", ["cpu", "opencl", "gles"], indirect=True)
def test_out_of_memory_leaves_the_device_working(device):
    with pytest.raises(dw.OutOfMemoryError, match="memory"):
        dw.conv2d(dw.to_device(X, device), W, padding=2**24)
    Case().verify(device)
