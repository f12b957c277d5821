"""The operators of the graph form: how many inputs each takes, and its attributes. Images are NHWC."""

import math
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from depthwise import activation
from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.problem import arguments

Parser: TypeAlias = Callable[[str, Any], Any]
Attributes: TypeAlias = dict[str, tuple[Parser, Any]]  # each with its default
REQUIRED = object()


class Operator(NamedTuple):
    inputs: tuple[int, float]  # the fewest and the most
    attributes: Attributes
    # Whether it has a kernel. The others are for arithmetic on shapes and constants, which is folded away.
    runs: bool = True


def _numbers(name: str, value: Any, kinds: str, wanted: str, most: int) -> list[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.array(None)
    if (array.size and array.dtype.kind not in kinds) or array.size > most:
        raise ModelError(f"{name} is {reprlib.repr(value)}; give {wanted}")
    return list(array.ravel().tolist())


def _integers(name: str, value: Any, most: int = 2 * limits.RANK) -> tuple[int, ...]:
    return tuple(_numbers(name, value, "iu", f"at most {most} integers", most))


def _reals(name: str, value: Any) -> tuple[float, ...]:
    return tuple(map(float, _numbers(name, value, "iuf", "a few numbers", limits.RANK)))


def _one(parser: Parser) -> Parser:
    def parse(name: str, value: Any) -> Any:
        if len(values := parser(name, value)) != 1:
            raise ModelError(f"{name} is {reprlib.repr(value)}; give one number")
        return values[0]

    return parse


def _flag(name: str, value: Any) -> bool:
    return bool(_one(lambda _, given: _numbers(name, given, "biu", "True or False", 1))(name, value))


def _choice(*choices: str) -> Parser:
    def parse(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ModelError(f"{name} is {reprlib.repr(value)}; choose one of {', '.join(choices)}")
        return value

    return parse


def _per_axis(name: str, value: Any, rank: int = 2) -> tuple[int, ...]:
    return arguments.per_axis(name, value, rank)


def _padding(name: str, value: Any, rank: int = 2) -> Any:
    """As `conv2d` takes it, or "same_lower", which puts the odd unit first."""
    return value if isinstance(value, str) and value == "same_lower" else arguments.parse_padding(value, rank)


def _walk(rank: int) -> Attributes:
    steps = (partial(_per_axis, rank=rank), (1,) * rank)
    return {"stride": steps, "dilation": steps, "padding": (partial(_padding, rank=rank), ((0, 0),) * rank)}


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    return _integers(name, value, limits.NODES)


_integer, _real = _one(_integers), _one(_reals)
_FUSED: Attributes = {"activation": (lambda _, value: activation.parse(value), activation.IDENTITY)}
_WALK = _walk(2)
_POOL: Attributes = {"window": (_per_axis, REQUIRED), **_WALK, "ceil_mode": (_flag, False), **_FUSED}
_REDUCTION: Attributes = {"axes": (_integers, None), "keepdims": (_flag, False)}
_COORDINATES = _choice("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel")

CONVOLUTIONS = ("conv2d", "conv3d", "conv_transpose2d")
LAYERS = (*CONVOLUTIONS, "fully_connected")
ARITHMETIC = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu", "power")
FUNCTIONS = ("exp", "erf", "log")
REDUCTIONS = ("mean", "sum", "max")
# Those of NumPy's functions, by its names, that exporters use on shapes.
ON_CONSTANTS = {
    **dict.fromkeys(("floor", "ceil", "rint", "logical_not"), 1),
    **dict.fromkeys(("floor_divide", "mod", "fmod", "logical_and", "logical_or"), 2),
    **dict.fromkeys(("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"), 2),
    "where": 3,
}

OPERATORS: dict[str, Operator] = {
    # x, w as (KH, KW, C / groups, filters), and a bias. `groups` follows from the shapes, and is checked if given.
    "conv2d": Operator((2, 3), {**_WALK, "groups": (_integer, None), **_FUSED}),
    # The same on NDHWC volumes, with w as (KD, KH, KW, C / groups, filters).
    "conv3d": Operator((2, 3), {**_walk(3), "groups": (_integer, None), **_FUSED}),
    # As conv2d, and with weights of the same shape. `padding` crops the output, unless `size` says how much is kept.
    "conv_transpose2d": Operator(
        (2, 3),
        {
            **_WALK,
            "groups": (_integer, None),
            "output_padding": (_integers, (0, 0)),
            "size": (_integers, None),
            **_FUSED,
        },
    ),
    # Over the last axis: x, w as (inputs, outputs), and a bias.
    "fully_connected": Operator((2, 3), {**_FUSED}),
    "matmul": Operator((2, 2), {}),
    # x, scale, bias, mean and variance.
    "batch_norm": Operator((5, 5), {"axis": (_integer, -1), "epsilon": (_real, 1e-5)}),
    **{name: Operator((2, 2), {**_FUSED}) for name in ARITHMETIC},
    "activation": Operator((1, 1), {**_FUSED}),
    "clip": Operator((1, 1), {"lower": (_real, -math.inf), "upper": (_real, math.inf)}),
    **dict.fromkeys(FUNCTIONS, Operator((1, 1), {})),
    "max_pool": Operator((1, 1), _POOL),
    "average_pool": Operator((1, 1), {**_POOL, "counts_padding": (_flag, False)}),
    **{name: Operator((1, 1), _REDUCTION) for name in REDUCTIONS},
    "softmax": Operator((1, 1), {"axis": (_integer, -1), "beta": (_real, 1.0), "log": (_flag, False)}),
    # It gives int64, or int32 if the node's dtype says so.
    "arg_max": Operator((1, 1), {"axis": (_integer, -1), "keepdims": (_flag, False), "takes_last": (_flag, False)}),
    # `pads` has (before, after) for each of `axes`, and negative ones crop. `value` is a real number.
    "pad": Operator(
        (1, 1),
        {
            "pads": (_integers, REQUIRED),
            "axes": (_integers, None),
            "mode": (_choice("constant", "edge", "reflect", "symmetric", "wrap"), "constant"),
            "value": (_real, 0.0),
        },
    ),
    # One size may be −1. With `copies_zeros`, a 0 stands for the input's size along that axis.
    "reshape": Operator((1, 1), {"shape": (_integers, REQUIRED), "copies_zeros": (_flag, False)}),
    "flatten": Operator((1, 1), {"axis": (_integer, 1)}),
    "squeeze": Operator((1, 1), {"axes": (_integers, None)}),
    "unsqueeze": Operator((1, 1), {"axes": (_integers, REQUIRED)}),
    "identity": Operator((1, 1), {}),
    "transpose": Operator((1, 1), {"axes": (_integers, None)}),
    # Between a block of pixels and the channels, in which the place in the block is the slower or the faster index.
    **dict.fromkeys(
        ("depth_to_space", "space_to_depth"),
        Operator((1, 1), {"block": (_integer, REQUIRED), "order": (_choice("DCR", "CRD"), "DCR")}),
    ),
    # Between blocks along the axes after the first, and the first.
    **dict.fromkeys(("batch_to_space", "space_to_batch"), Operator((1, 1), {"block": (_integers, REQUIRED)})),
    "concatenate": Operator((1, math.inf), {"axis": (_integer, -1)}),
    # As Python slices, with `stops` or else `sizes`, of which −1 takes the rest. Bit i of `from_start` and of
    # `to_end` omits slice i's start or stop, and that of `drops` makes its start an index.
    "slice": Operator(
        (1, 1),
        {
            "starts": (_integers, REQUIRED),
            **dict.fromkeys(("stops", "sizes", "steps", "axes"), (_integers, None)),
            **dict.fromkeys(("from_start", "to_end", "drops"), (_integer, 0)),
        },
    ),
    # One of `parts` equal parts, the last perhaps shorter, or of parts with these `sizes`, of which one may be −1.
    "split": Operator(
        (1, 1),
        {"axis": (_integer, 0), "part": (_integer, REQUIRED), "parts": (_integer, None), "sizes": (_sizes, None)},
    ),
    # x and constant indices.
    "gather": Operator((2, 2), {"axis": (_integer, 0)}),
    # x, constant indices as (..., first axes of x), and what replaces x there.
    "scatter": Operator((3, 3), {}),
    # `size` or `scales` has one value for each of H and W, or for each of N, C, H and W as ONNX lists them.
    "resize": Operator(
        (1, 1),
        {
            "size": (_integers, None),
            "scales": (_reals, None),
            "mode": (_choice("linear", "nearest"), "linear"),
            "coordinates": (_COORDINATES, "half_pixel"),
            "nearest": (
                _choice("floor", "ceil", "ceil_if_shrinking", "round_prefer_floor", "round_prefer_ceil"),
                "floor",
            ),
        },
    ),
    # To the node's own dtype and quantization, from floats or from another quantization.
    "quantize": Operator((1, 1), {}),
    # `stored_as` stands in for the input's own quantization.
    "dequantize": Operator((1, 1), {"stored_as": (lambda _, value: value, None)}),
    # To the node's own dtype.
    "cast": Operator((1, 1), {}),
    "shape": Operator((1, 1), {}),
    # x broadcast against a shape.
    "expand": Operator((1, 1), {"shape": (_integers, REQUIRED)}),
    "tile": Operator((1, 1), {"repeats": (_integers, REQUIRED)}),
    # start, stop and step.
    "range": Operator((3, 3), {}, runs=False),
    **{name: Operator((1, 1), _REDUCTION, runs=False) for name in ("product", "min")},
    **{name: Operator((count, count), {}, runs=False) for name, count in ON_CONSTANTS.items()},
}
# Those that, once shapes are known, only move values about.
MOVES = ("reshape", "transpose", "slice", "pad", "concatenate", "expand")
