"""Validates users' arguments, and turns them and the arrays' shapes into a `Problem`."""

import functools
import math
import operator
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from depthwise import activation as activations
from depthwise import dtypes, families
from depthwise.activation import Activation
from depthwise.dtypes import FLOATS, QUANTIZED, DType, accumulator
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem import weight_forms
from depthwise.problem.fused import chain_of
from depthwise.problem.layer import UNIT_AXIS, Axis, Layout, Problem
from depthwise.problem.weight_forms import Reading
from depthwise.quant import Quant

Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]
# One value for the rows and one for the columns, and before those one for the depth of a 3-D layer.
PerAxis: TypeAlias = tuple[int, ...]
Padding: TypeAlias = tuple[Pair, ...] | Literal["same", "causal"]

# The largest stride, dilation or pad.
LARGEST_STEP = 2**24
# The most taps in one filter, and the largest multiplier.
LARGEST_COUNT = 2**30
_LAYOUTS: dict[int, dict[str, Layout]] = {
    2: {"NHWC": "NHWC", "NCHW": "NCHW"},
    1: {"NLC": "NHWC", "NCL": "NCHW"},
    3: {"NDHWC": "NHWC", "NCDHW": "NCHW"},
}
_PADDING_FORMS = {
    1: "an int, (left, right), 'valid', 'same' or 'causal'",
    2: "an int, (h, w), ((top, bottom), (left, right)), 'valid' or 'same'",
    3: "an int, (d, h, w), ((front, back), (top, bottom), (left, right)), 'valid' or 'same'",
}


class Spec(NamedTuple):
    """What validation needs to know of an array."""

    shape: Shape
    dtype: DType


class Names(NamedTuple):
    """What errors call the input and the weights. A gradient's call gives a shape in place of one of them."""

    x: str = "x"
    x_shape: str = "x has shape"
    x_owner: str = "x's"
    w: str = "w"
    w_shape: str = "w has shape"

    def of(self, operand: str) -> str:
        """Return the argument's name for one of a problem's operands."""
        return {"x": self.x, "grad_y": "grad"}.get(operand, operand)


_FORWARD_NAMES = Names()


@dataclass(frozen=True)
class Settings:
    """The arguments that are no arrays. A 1-D layer has a unit filter along the rows."""

    rank: int
    layout_name: str
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool
    weight_form: str | None
    activation: Activation
    quant: Quant | None = None
    accumulate: DType | None = None
    plan_as: str | None = None
    names: Names = _FORWARD_NAMES

    @property
    def layout(self) -> Layout:
        return _LAYOUTS[self.rank][self.layout_name]

    @property
    def spatial_names(self) -> str:
        """Return a letter for each value of a `PerAxis`."""
        return "DHW" if self.rank == 3 else "HW"

    @property
    def axis_names(self) -> str:
        """Return a letter for each axis of an image as kernels see it."""
        return self.layout.replace("HW", self.spatial_names)

    def extent_name(self, index: int) -> str:
        """Return what errors call the size along one axis of a `PerAxis`."""
        return "length" if self.rank == 1 else ("depth", "height", "width")[index - self.rank]


@dataclass(frozen=True)
class Layer:
    """A problem together with one call's shapes."""

    problem: Problem
    reading: Reading
    batch: int
    size: PerAxis
    out_size: PerAxis
    out_shape: Shape
    # For each of `Settings.axis_names`, the caller's axis, or None where there is none.
    axes: tuple[int | None, ...]
    names: Names = _FORWARD_NAMES

    @property
    def walks(self) -> tuple[Axis, ...]:
        """Return the problem's axis for each value of `size`."""
        return self.problem.axes[-len(self.size) :]


def rank_of(layout: object) -> int:
    return next((rank for rank, names in _LAYOUTS.items() if isinstance(layout, str) and layout.upper() in names), 2)


def parse_settings(
    rank: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    layout: Any,
    weight_layout: Any,
    activation: Any,
    quant: Any,
    accumulate: Any = None,
    plan_as: Any = None,
) -> Settings:
    if quant is not None and not isinstance(quant, Quant):
        raise ArgumentTypeError(f"quant is {reprlib.repr(quant)}; give a dw.Quant for 8-bit data, or else None")
    if not isinstance(layout, str) or layout.upper() not in _LAYOUTS[rank]:
        error = ArgumentError if isinstance(layout, str) else ArgumentTypeError
        raise error(f"layout is {layout!r}; a {rank}-D convolution takes {' or '.join(map(repr, _LAYOUTS[rank]))}")
    if not isinstance(ceil_mode, int | np.bool_ | np.integer) or ceil_mode not in (0, 1):
        raise ArgumentTypeError(f"ceil_mode is {ceil_mode!r}; give True or False")
    return Settings(
        rank,
        layout.upper(),
        per_axis("stride", stride, rank),
        parse_padding(padding, rank),
        per_axis("dilation", dilation, rank),
        bool(ceil_mode),
        weight_forms.parse(weight_layout, rank),
        activations.parse(activation),
        quant,
        None if accumulate is None else dtypes.parse(accumulate, "accumulate"),
        None if plan_as is None else families.parse(plan_as),
    )


def _items(value: Any) -> list[Any] | None:
    is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return list(value) if is_sequence else None


def _integer(name: str, given: object, value: Any, least: int, forms: str) -> int:
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} is {given!r}; give {forms}") from None
    if not least <= number <= LARGEST_STEP:
        raise ArgumentError(f"{name} is {given!r}; each value must be from {least} to {LARGEST_STEP}")
    return number


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> PerAxis:
    forms = ("an int", "an int or (h, w)", "an int or (d, h, w)")[rank - 1]
    items = _items(value)
    if items is not None and len(items) != rank:
        raise ArgumentError(f"{name} is {value!r}; give {forms}")
    numbers = [_integer(name, value, item, least, forms) for item in items or [value] * rank]
    return (least, *numbers) if rank == 1 else tuple(numbers)


def parse_padding(value: Any, rank: int) -> Padding:
    forms = _PADDING_FORMS[rank]
    if isinstance(value, str):
        if value.lower() == "same":
            return "same"
        if value.lower() == "causal" and rank == 1:
            return "causal"
        if value.lower() != "valid":
            raise ArgumentError(f"padding is {value!r}; give {forms}")
        return ((0, 0),) * max(2, rank)
    axes = _items(value)
    if axes is None:
        axes = [value] * rank
    elif rank == 1 and len(axes) == 2:
        axes = [axes]
    sides = [[axis, axis] if (pair := _items(axis)) is None else pair for axis in axes]
    if len(axes) != rank or any(len(pair) != 2 for pair in sides):
        raise ArgumentError(f"padding is {value!r}; give {forms}")
    pads = [(_integer("padding", value, a, 0, forms), _integer("padding", value, b, 0, forms)) for a, b in sides]
    return ((0, 0), *pads) if rank == 1 else tuple(pads)


def parse_shape(shape: Any, name: str = "x") -> Shape:
    subject = "x is the shape" if name == "x" else f"{name} is"
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise ArgumentTypeError(f"{subject} {shape!r}; its sizes must be integers") from None
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"{subject} {shape!r}; its sizes must not be negative")
    return sizes


def _other_rank_hint(settings: Settings, x: Shape, w: Shape) -> str:
    """The end of an error's message, if the shapes would suit a layer with another number of axes."""
    others = ((rank, *each) for rank, names in _LAYOUTS.items() if rank != settings.rank for each in names.items())
    for rank, name, layout in others:
        if len(x) in (rank + 1, rank + 2) and weight_forms.fitting(w, _channels(x, rank, layout), rank, layout, None):
            return f': did you mean a {rank}-D layer (conv{rank}d, or plan), with layout="{name}"?'
    return ""


def _channels(x: Shape, rank: int, layout: Layout) -> int:
    return x[-1] if layout == "NHWC" else x[-rank - 1]


def _axes(settings: Settings, shape: Shape, w: Shape) -> tuple[int | None, ...]:
    name = settings.layout_name
    if len(shape) not in (len(name), len(name) - 1):
        raise ArgumentError(
            f"{settings.names.x_shape} {shape}; layout {name!r} takes {len(name)} axes, "
            f"or {len(name) - 1} without the batch" + _other_rank_hint(settings, shape, w)
        )
    present = name.replace("L", "W")[len(name) - len(shape) :]
    return tuple(present.index(axis) if axis in present else None for axis in settings.axis_names)


def same_pads(size: int, span: int, stride: int) -> Pair:
    """The pads that give ceil(size / stride) outputs, with the odd unit at the far edge."""
    total = max(0, (size - 1) // stride * stride + span - size)
    return total // 2, total - total // 2


def walk(settings: Settings, index: int, size: int, taps: int) -> Axis:
    stride, dilation = settings.stride[index], settings.dilation[index]
    span = (taps - 1) * dilation + 1
    if settings.padding == "same":
        before, after = same_pads(size, span, stride)
    elif settings.padding == "causal":
        before, after = span - 1, 0
    else:
        before, after = settings.padding[index]
    room = size + before + after - span
    if room < 0:
        extent = settings.extent_name(index)
        raise ArgumentError(
            f"{settings.names.w} has {taps} taps along the {extent}, which with dilation {dilation} span {span}, but "
            f"{settings.names.x_owner} {extent} is {size} with padding {(before, after)}; pad by {-room} more, "
            "or use a smaller filter or dilation"
        )
    # "same" states the output's size outright, so there is nothing to round.
    rounds_up = settings.ceil_mode and settings.padding != "same"
    outputs = (-(-room // stride) if rounds_up else room // stride) + 1
    return Axis(size, outputs, taps, stride, dilation if taps > 1 else 1, before)


def _check_data(data: DType, settings: Settings) -> None:
    quant, x = settings.quant, settings.names.x
    if quant and data not in QUANTIZED:
        raise ArgumentTypeError(f"{x} has type {data}, and quant is for int8 and uint8; omit it, or use dw.quantize")
    if not quant and data not in FLOATS:
        advice = "describe it with quant=dw.Quant(...), or " * (data in QUANTIZED)
        raise ArgumentTypeError(f"{x} has type {data}; {advice}convert it to one of {', '.join(FLOATS)}")


def _check_type(name: str, found: DType, data: DType, x: str) -> None:
    allowed = list(dict.fromkeys([data, accumulator(data)]))
    if data in QUANTIZED:
        allowed = ["int32"] if name == "bias" else list(QUANTIZED)
    if found not in allowed:
        raise ArgumentTypeError(f"{name} has type {found} and {x} has {data}; convert {name} to {' or '.join(allowed)}")


def check_bias_shape(shape: Shape, out_channels: int) -> None:
    if shape != (out_channels,):
        raise ArgumentError(f"bias has shape {shape}; it must be ({out_channels},), one value for each output channel")


def _within_limits(reading: Reading, w: Shape, channels: int, subject: str) -> Reading:
    taps, multiplier = math.prod(reading.taps), reading.multiplier
    if max(taps, multiplier) > LARGEST_COUNT:
        raise ArgumentError(
            f"{subject} {w}, with {taps} taps in a filter and multiplier {multiplier}; each may be at most 2^30"
        )
    if taps * multiplier * channels >= 2**56:
        raise ArgumentError(f"{subject} {w}; it must be under 2^56 elements")
    return reading


def read_weights(settings: Settings, data: Spec, weights: Spec, channels: int, biases: int | None) -> Reading:
    _check_data(data.dtype, settings)
    allowed = [accumulator(data.dtype), *["float16"] * (data.dtype == "float16")]
    if settings.accumulate not in (None, *allowed):
        raise ArgumentError(
            f"accumulate is {settings.accumulate}, and x has type {data.dtype}; give {' or '.join(allowed)}, or omit it"
        )
    _check_type("w", weights.dtype, data.dtype, settings.names.x)
    x, w, subject = data.shape, weights.shape, settings.names.w_shape
    try:
        reading = weight_forms.read(w, channels, settings.rank, settings.layout, settings.weight_form, biases, subject)
        return _within_limits(reading, w, channels, subject)
    except weight_forms.MisfitError as error:
        message = f"{error}; {settings.names.x_shape} {x}"
    for name, layout in _LAYOUTS[settings.rank].items():
        if weight_forms.fitting(w, _channels(x, settings.rank, layout), settings.rank, layout, settings.weight_form):
            raise ArgumentError(f'{message}: did you mean layout="{name}"?')
    for form in weight_forms.FORMS:
        if weight_forms.fitting(w, channels, settings.rank, settings.layout, form):
            spelled = weight_forms.spell(form, settings.rank)
            raise ArgumentError(f'{message}: did you mean weight_layout="{spelled}"?')
    raise ArgumentError(message + _other_rank_hint(settings, x, w))


def named_sizes(settings: Settings, x: Shape, w: Shape) -> tuple[tuple[int | None, ...], dict[str, int]]:
    """`Layer.axes`, and x's size along each of `Settings.axis_names`."""
    axes = _axes(settings, x, w)
    sizes = {name: 1 if axis is None else x[axis] for name, axis in zip(settings.axis_names, axes, strict=True)}
    if any(size == 0 for name, size in sizes.items() if name != "N"):
        raise ArgumentError(f"{settings.names.x_shape} {x}; only its batch may be empty")
    return axes, sizes


@functools.lru_cache(maxsize=1024)
def describe(settings: Settings, x: Spec, w: Spec, bias: Spec | None) -> Layer:
    """Check the arrays against each other and the settings."""
    sizes = named_sizes(settings, x.shape, w.shape)[1]
    reading = read_weights(settings, x, w, sizes["C"], math.prod(bias.shape) if bias else None)
    walks = [
        walk(settings, index, sizes[name], reading.taps[index]) for index, name in enumerate(settings.spatial_names)
    ]
    return assemble(settings, x, w, bias, reading, walks)


def assemble(
    settings: Settings, x: Spec, w: Spec, bias: Spec | None, reading: Reading, walks: Sequence[Axis], fan_in: int = 1
) -> Layer:
    """The layer with these walks, once its bias and its size have been checked."""
    axes, sizes = named_sizes(settings, x.shape, w.shape)
    multiplier = reading.multiplier // fan_in
    out_channels = sizes["C"] * multiplier // fan_in
    if bias:
        _check_type("bias", bias.dtype, x.dtype, settings.names.x)
        check_bias_shape(bias.shape, out_channels)
    size, out_size = (
        tuple(sizes[name] for name in settings.spatial_names),
        tuple(each.nominal_outputs for each in walks),
    )
    out = sizes | {"C": out_channels} | dict(zip(settings.spatial_names, out_size, strict=True))
    depth, rows, cols = (UNIT_AXIS, *walks)[-3:]
    out_shape = tuple(out[name] for name, axis in zip(settings.axis_names, axes, strict=True) if axis is not None)
    if max(math.prod(each or 1 for each in shape) for shape in (x.shape, out_shape)) >= 2**56:
        raise ArgumentError(
            f"{settings.names.x_shape} {x.shape} and the result {out_shape}; each must be under 2^56 elements"
        )
    problem = Problem(
        settings.layout,
        x.dtype,
        sizes["C"],
        multiplier,
        rows,
        cols.with_runtime_size() if settings.rank == 1 else cols,
        w.dtype,
        "taps" if settings.layout == "NHWC" else "channels",
        bias.dtype if bias else None,
        chain_of(settings.activation),
        fan_in=fan_in,
        sums_halves=settings.accumulate == "float16",
        planned_as=settings.plan_as,
        depth=depth,
    )
    return Layer(problem, reading, sizes["N"], size, out_size, out_shape, axes, settings.names)
