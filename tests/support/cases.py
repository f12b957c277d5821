"""A layer to test: its seeded operands, the reference's answer, and the check of a result."""

from dataclasses import dataclass

import numpy as np

import depthwise as dw
from depthwise import dtypes, reference

LAYOUTS = ("NHWC", "NCHW")
DTYPES = dtypes.FLOATS
UNPADDED = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Case:
    """Weights are (KH, KW, C·M) in any layout. With "NLC" and "NCL", the first of each pair is ignored.

    With "NDHWC" and "NCDHW", each pair is a triple.
    """

    size: tuple[int, int] = (9, 10)
    channels: int = 8
    taps: tuple[int, int] = (3, 3)
    batch: int = 2
    multiplier: int = 1
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[tuple[int, int], tuple[int, int]] = ((1, 1), (1, 1))
    ceil_mode: bool = False
    layout: str = "NHWC"
    dtype: str = "float32"
    weight_dtype: str | None = None
    has_bias: bool = True
    activation: str | dw.Activation | None = None

    @property
    def rank(self):
        return len(self.layout) - 2

    @property
    def is_channels_last(self):
        return self.layout.endswith("C")

    @property
    def shape(self):
        size = self.size[-self.rank :]
        return (self.batch, *size, self.channels) if self.is_channels_last else (self.batch, self.channels, *size)

    @property
    def options(self):
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        if self.rank == 1:
            geometry = {name: pair[1] for name, pair in geometry.items()}
        rest = {"ceil_mode": self.ceil_mode, "layout": self.layout, "activation": self.activation}
        return {**geometry, **rest, "weight_layout": "HWC"}

    def operands(self, seed=0):
        normal, taps = np.random.default_rng(seed).standard_normal, self.taps[-self.rank :]
        weight_type, outputs = dtypes.NUMPY[self.weight_dtype or self.dtype], self.channels * self.multiplier
        x = normal(self.shape).astype(dtypes.NUMPY[self.dtype])
        w = (normal((*taps, outputs)) / np.sqrt(np.prod(taps))).astype(weight_type)
        return x, w, normal(outputs).astype(weight_type) if self.has_bias else None

    def expected(self, x, w, bias=None):
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        layout, row_axis = ("NHWC", 1) if self.is_channels_last else ("NCHW", 2)
        if self.rank == 1:
            x, w = np.expand_dims(x, row_axis), np.expand_dims(w, 0)
            geometry["padding"] = ((0, 0), self.padding[1])
        y = reference.conv2d(
            x, w, bias, ceil_mode=self.ceil_mode, layout=layout, activation=self.activation, **geometry
        )
        return y.squeeze(row_axis) if self.rank == 1 else y

    @property
    def gradient_options(self):
        return {name: value for name, value in self.options.items() if name != "activation"}

    @property
    def _reference_options(self):
        padding = self.padding if self.rank > 1 else ((0, 0), self.padding[1])
        layout = "NHWC" if self.is_channels_last else "NCHW"
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "layout": layout}

    def _with_rows(self, images):
        return images if self.rank > 1 else np.expand_dims(images, 1 if self.is_channels_last else 2)

    def expected_input_gradient(self, grad, w, multiplier=None):
        size, w = (self.size, w) if self.rank > 1 else ((1, self.size[1]), w[None])
        multiplier = multiplier or self.multiplier
        result = reference.input_gradient(self._with_rows(grad), w, size, multiplier, **self._reference_options)
        return result if self.rank > 1 else result.squeeze(1 if self.is_channels_last else 2)

    def expected_transposed(self, x, w, bias=None):
        """Of the transposed layer whose *result* has this case's size."""
        y = self.expected_input_gradient(np.repeat(x, self.multiplier, -1 if self.is_channels_last else 1), w, 1)
        if bias is not None:
            y = y + bias.astype(np.float64).reshape(-1, *(1,) * (0 if self.is_channels_last else self.rank))
        return reference.activate(y, self.activation)

    def expected_weight_gradients(self, x, grad):
        taps = self.taps if self.rank > 1 else (1, self.taps[1])
        w, bias = reference.weight_gradient(self._with_rows(x), self._with_rows(grad), taps, **self._reference_options)
        return (w if self.rank > 1 else w[0]), bias

    @property
    def output_padding(self):
        """What a transposed layer needs to give back this case's size."""
        axes = zip(self.size, self.taps, self.stride, self.dilation, self.padding, strict=True)
        return tuple((n + sum(pads) - (k - 1) * d - 1) % s for n, k, s, d, pads in axes)[-self.rank :]

    def normal(self, shape, seed=0):
        return np.random.default_rng([seed, 1]).standard_normal(shape).astype(dtypes.NUMPY[self.dtype])

    def input_gradient(self, *operands, **options):
        function = getattr(dw, f"conv{self.rank}d_input_gradient")
        return function(*operands, **self.gradient_options | options)

    def weight_gradient(self, *operands, **options):
        function = getattr(dw, f"conv{self.rank}d_weight_gradient")
        return function(*operands, **self.gradient_options | {"dtype": self.weight_dtype} | options)

    def transpose(self, *operands, **options):
        usual = {name: value for name, value in self.options.items() if name != "ceil_mode"}
        function = getattr(dw, f"conv_transpose{self.rank}d")
        return function(*operands, **usual | {"output_padding": self.output_padding} | options)

    def check_input_gradient(self, result, expected, note=""):
        terms = int(np.prod(self.taps[-self.rank :])) * self.multiplier
        assert reference.error_ratio(on_host(result), expected, self.dtype, terms) <= 1, f"{self} {note}"

    def check_weight_gradients(self, results, expected, grad, note=""):
        """`results` is the weights' gradient and, if the case has a bias, the bias's."""
        terms, dtype = grad.size // (self.channels * self.multiplier), self.weight_dtype or self.dtype
        for result, wanted in zip(results, expected[: 1 + self.has_bias], strict=True):
            assert reference.error_ratio(on_host(result), wanted, dtype, terms) <= 1, f"{self} {note}"

    def blank(self, shape):
        """An output in which whatever is left unwritten shows."""
        return np.full(shape, np.nan, dtypes.NUMPY[self.dtype])

    def convolve(self, *operands, **options):
        return getattr(dw, f"conv{self.rank}d")(*operands, **self.options | options)

    def plan(self, *operands, **options):
        plan = dw.plan(*operands, **self.options | options)
        if asked := options.get("schedule"):
            asked = dw.Schedule(asked) if isinstance(asked, str) else asked
            assert plan.schedule.name == asked.name and set(asked.options) <= set(plan.schedule.options)
        return plan

    def check(self, result, expected, note=""):
        ratio = reference.error_ratio(on_host(result), expected, self.dtype, int(np.prod(self.taps[-self.rank :])))
        assert ratio <= 1, f"{self} {note}"

    def verify(self, device, operands=None, **options):
        """Run on arrays that live on the device, and compare with the reference."""
        x, w, bias = operands or self.operands()
        expected = self.expected(x, w, bias)
        out = dw.to_device(self.blank(expected.shape), device)
        self.convolve(dw.to_device(x, device), w, bias, out=out, **options)
        self.check(out, expected)


def is_flushed(device, *arrays):
    """Where some array holds a float32 subnormal, if the device takes those for zero, as only OpenGL ES may."""
    info = np.finfo(np.float32)
    tiny = np.full((1, 1), info.smallest_normal / 4, np.float32)
    flushes = device == "gles" and not dw.conv1d(tiny, np.float32([[0.5]]), device=device).any()
    return flushes & np.any([(each != 0) & (abs(each) < info.smallest_normal) for each in arrays], axis=0)


def on_host(array):
    """Any library's array in NumPy."""
    if hasattr(array, "detach"):
        return array.detach().cpu().double().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def as_torch(array, device="cpu"):
    import torch

    return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, array.dtype.name)).to(device)


def same_padding(size, taps, stride, dilation):
    totals = [
        max(0, (-(-n // s) - 1) * s + (k - 1) * d + 1 - n)
        for n, k, s, d in zip(size, taps, stride, dilation, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)
