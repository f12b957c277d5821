"""How 8-bit tensors stand for real numbers: real = scale · (stored − zero point)."""

import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import DType, HostArray
from depthwise.errors import ArgumentError, ArgumentTypeError

Rounding: TypeAlias = Literal["tflite", "onnx"]
# The zero points that some 8-bit type can hold.
_ZERO_POINTS = (-128, 255)


@dataclass(frozen=True, init=False, repr=False)
class Quant:
    """A layer's quantization, each part as `(scale, zero_point)`. Scales are kept as float32, as model files keep them.

    weights: either may be one value, or one for each output channel.
    rounding: "tflite" scales in fixed point, as LiteRT's reference kernels do; "onnx" in float32, as QLinearConv does.
    multipliers, shifts: TFLite's fixed-point ratios, multiplier · 2^(shift − 31), one or one for each output channel.
        With them, the scales may be None, or a part just its zero point.
    bounds: `(lower, upper)`, stored values to which results are clamped.
    pre_activation: how sums are stored in 8 bits before an activation. By default they have the output's scale, and
        are not saturated.
    """

    input: tuple[float | None, int]
    weights: tuple[tuple[float, ...] | None, tuple[int, ...]]
    output: tuple[float | None, int]
    rounding: Rounding
    multipliers: tuple[int, ...] | None
    shifts: tuple[int, ...] | None
    bounds: tuple[int, int] | None
    pre_activation: tuple[float | None, int] | None
    _hash: int = field(init=False, compare=False)

    def __init__(
        self,
        input: Any,
        weights: Any,
        output: Any,
        rounding: str = "tflite",
        *,
        multipliers: Any = None,
        shifts: Any = None,
        bounds: Any = None,
        pre_activation: Any = None,
    ) -> None:
        is_fixed = multipliers is not None
        if is_fixed != (shifts is not None):
            raise ArgumentError("quant has only one of multipliers and shifts; give both, or scales alone")
        if is_fixed and parse_rounding(rounding) != "tflite":
            raise ArgumentError("quant has multipliers, which are for rounding='tflite'; give scales for 'onnx'")
        values: dict[str, Any] = {
            "input": _tensor("input", input, is_fixed),
            "weights": _weights(weights, is_fixed),
            "output": _tensor("output", output, is_fixed),
            "rounding": parse_rounding(rounding),
            "multipliers": parse_integers("quant's multipliers", multipliers, 0, 2**31 - 1) if is_fixed else None,
            "shifts": parse_integers("quant's shifts", shifts, -255, 255) if is_fixed else None,
            "bounds": None if bounds is None else _bounds(bounds),
            "pre_activation": None if pre_activation is None else _tensor("pre_activation", pre_activation, False),
        }
        # Of numbers alone, whose hashes are the same in every process, so that it survives pickling.
        numbers = (values["input"][1], values["output"][1], *(values["multipliers"] or values["weights"][0] or ()))
        for name, value in {**values, "_hash": hash(numbers)}.items():
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        named = ((name, value) for name, value in vars(self).items() if value is not None and name != "_hash")
        return f"Quant({', '.join(f'{name}={reprlib.repr(value)}' for name, value in named)})"

    def check(self, data: DType, weights: DType, filters: int) -> None:
        """That it suits a layer's types and output channels."""
        for name, pair in (("input", self.input), ("output", self.output), ("pre_activation", self.pre_activation)):
            check_range(f"quant's {name} zero point", pair[1:] if pair else (), data)
        check_range("quant's weights zero point", self.weights[1], weights)
        check_range("one of quant's bounds", self.bounds or (), data)
        lists = {"scales": self.weights[0], "zero points": self.weights[1]}
        for name, values in {**lists, "multipliers": self.multipliers, "shifts": self.shifts}.items():
            if values is not None and len(values) not in (1, filters):
                raise ArgumentError(
                    f"quant has {len(values)} {'weight ' * (name in lists)}{name}, and w has {filters} output "
                    "channels; give one, or one for each"
                )


def parse_rounding(rounding: Any) -> Rounding:
    if not isinstance(rounding, str) or rounding not in get_args(Rounding):
        error = ArgumentError if isinstance(rounding, str) else ArgumentTypeError
        raise error(f"rounding is {rounding!r}; choose 'tflite' or 'onnx'")
    return "tflite" if rounding == "tflite" else "onnx"


def _numbers(name: str, values: Any, kinds: str, wanted: str) -> HostArray:
    try:
        array = np.asarray(values.tolist() if hasattr(values, "tolist") else values)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in kinds and array.size:
        raise ArgumentTypeError(f"{name} is {reprlib.repr(values)}; give {wanted}")
    if not array.size or array.size != max(array.shape, default=1):
        raise ArgumentError(f"{name} has shape {array.shape}; give one value, or a flat sequence of them")
    return array.ravel()


def parse_scales(name: str, values: Any) -> tuple[float, ...]:
    given = _numbers(name, values, "iuf", "real numbers")
    with np.errstate(over="ignore"):
        scales = given.astype(np.float32)
    if (wrong := np.flatnonzero(~(np.isfinite(scales) & (scales > 0)))).size:
        place = f" for channel {wrong[0]}" if scales.size > 1 else ""
        raise ArgumentError(f"{name} is {given[wrong[0]]}{place}; a scale must be positive and finite in float32")
    return tuple(scales.tolist())


def parse_integers(name: str, values: Any, least: int, greatest: int) -> tuple[int, ...]:
    numbers = tuple(_numbers(name, values, "iu", f"integers from {least} to {greatest}").tolist())
    if not least <= min(numbers) <= max(numbers) <= greatest:
        raise ArgumentError(f"{name} is {reprlib.repr(values)}; give integers from {least} to {greatest}")
    return numbers


def check_range(name: str, values: tuple[int, ...], dtype: DType) -> None:
    least, greatest = dtypes.limits(dtype)
    if outside := [value for value in values if not least <= value <= greatest]:
        raise ArgumentError(f"{name} is {outside[0]}, which {dtype} cannot hold; it must be from {least} to {greatest}")


def _channels(name: str, pair: Any, is_fixed: bool) -> tuple[tuple[float, ...] | None, tuple[int, ...]]:
    if is_fixed and not isinstance(pair, tuple | list):
        pair = (None, pair)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ArgumentTypeError(f"quant's {name} is {reprlib.repr(pair)}; give the pair (scale, zero_point)")
    scales = None if is_fixed and pair[0] is None else parse_scales(f"quant's {name} scale", pair[0])
    return scales, parse_integers(f"quant's {name} zero point", pair[1], *_ZERO_POINTS)


def _weights(part: Any, is_fixed: bool) -> tuple[tuple[float, ...] | None, tuple[int, ...]]:
    """With multipliers, a list of integers is the channels' zero points, unless it might be the pair."""
    if is_fixed and isinstance(part, list) and all(isinstance(each, int | np.integer) for each in part):
        if len(part) == 2:
            raise ArgumentError(
                f"quant's weights is {part!r}, which may be a scale and a zero point, or two zero points; "
                "give (None, zero_points), or the tuple (scale, zero_point)"
            )
        part = (None, part)
    return _channels("weights", part, is_fixed)


def _tensor(name: str, pair: Any, is_fixed: bool) -> tuple[float | None, int]:
    scales, zeros = _channels(name, pair, is_fixed)
    if len(scales or ()) > 1 or len(zeros) > 1:
        raise ArgumentError(f"quant's {name} has several scales or zero points; only the weights may, so give one")
    return scales[0] if scales else None, zeros[0]


def _bounds(bounds: Any) -> tuple[int, int]:
    values = parse_integers("quant's bounds", bounds, *_ZERO_POINTS)
    if len(values) != 2 or values[0] > values[1]:
        raise ArgumentError(f"quant's bounds are {values}; give (lower, upper), the lower first")
    return values[0], values[1]


def quantized(values: HostArray, scale: Any, zero_point: Any, dtype: DType, rounding: Rounding = "tflite") -> HostArray:
    """Divide in float32, round and saturate. Ties go away from zero, or for "onnx" to even; a NaN counts as zero."""
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.nan_to_num(np.asarray(values, np.float32) / np.asarray(scale, np.float32)).clip(-512, 512)
    rounded = np.rint(steps) if rounding == "onnx" else np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64))
    return np.asarray(np.clip(rounded + zero_point, *dtypes.limits(dtype)), dtypes.NUMPY[dtype])
