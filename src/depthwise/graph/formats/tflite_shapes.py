"""TFLite's operators that move elements, or make and measure shapes."""

from functools import partial
from typing import Any

import numpy as np
import tflite

from depthwise.activation import IDENTITY
from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats.files import UnsupportedError, check_count
from depthwise.graph.formats.tflite_call import Call, Translators
from depthwise.graph.values import Value


def _reshape(call: Call) -> Value:
    """The shape is an input or, in older files, an option."""
    (listed,) = call.options("Reshape", "NewShapeAsNumpy")
    if call.has(1) and (len(call.declared(1).shape) == 1 or not listed.size):
        return call.result("reshape", call[0], shape=call[1])
    # Those files write a scalar's shape as [0].
    return call.result("reshape", call[0], shape=() if listed.size == 1 and not listed[0] else listed)


def _squeeze(call: Call) -> Value:
    (axes,) = call.options("Squeeze", "SqueezeDimsAsNumpy")
    return call.result("squeeze", call[0], axes=axes if axes.size else None)


def _concatenation(call: Call) -> Value:
    if call.activation("Concatenation") != IDENTITY:
        raise UnsupportedError("with a fused activation")
    return call.result("concatenate", *call.inputs(), axis=call.options("Concatenation", "Axis")[0])


def _pack(call: Call) -> Value:
    (axis,) = call.options("Pack", "Axis")
    call.expect("Pack", "ValuesCount", call.input_count)
    return call.result("concatenate", *(call.apply("unsqueeze", x, axes=(axis,)) for x in call.inputs()), axis=axis)


def _unpack(call: Call) -> list[Value]:
    (axis,) = call.options("Unpack", "Axis")
    count = call.output_count
    call.expect("Unpack", "Num", count)
    parts = (call.apply("split", call[0], axis=axis, part=part, parts=count) for part in range(count))
    return [call.result("squeeze", part, axes=(axis,), output=place) for place, part in enumerate(parts)]


def _split(call: Call) -> list[Value]:
    count = call.output_count
    call.expect("Split", "NumSplits", count)
    return [call.result("split", call[1], axis=call[0], part=part, parts=count, output=part) for part in range(count)]


def _split_by_sizes(call: Call) -> list[Value]:
    call.expect("SplitV", "NumSplits", call.output_count)
    parts = range(check_count("parts", call.output_count, limits.PARTS))
    return [call.result("split", call[0], sizes=call[1], axis=call[2], part=part, output=part) for part in parts]


def _pad(call: Call) -> Value:
    value = call.optional(2)
    return call.result("pad", call[0], pads=call[1], value=value.real() if value and value.is_constant else value)


def _mirror_pad(call: Call) -> Value:
    call.expect("MirrorPad", "Mode", tflite.MirrorPadMode.SYMMETRIC)
    reflects = call.options("MirrorPad", "Mode")[0] == tflite.MirrorPadMode.REFLECT
    return call.result("pad", call[0], pads=call[1], mode="reflect" if reflects else "symmetric")


def _strided_slice(call: Call) -> Value:
    fields = ("BeginMask", "EndMask", "ShrinkAxisMask", "EllipsisMask", "NewAxisMask", "Offset")
    *masks, ellipsis, new_axes, is_relative = call.options("StridedSlice", *fields)
    stops = call.apply("add", call[1], call[2]) if is_relative else call[2]
    bounds: dict[str, Any] = {"starts": call[1], "stops": stops, "steps": call[3]}
    flags = dict(zip(("from_start", "to_end", "drops"), masks, strict=True))
    if len(call.declared(1).shape) != 1 or not 0 <= (count := call.declared(1).shape[0]) <= limits.RANK:
        raise ModelError(f"its starts have shape {call.declared(1).shape}; give one for each axis")
    entries = range(count)
    if not ellipsis and not new_axes:
        return call.result("slice", call[0], **bounds, **{key: mask % 2**count for key, mask in flags.items()})

    # Entries after an ellipsis count their axes from the end.
    gap = next((entry for entry in entries if ellipsis >> entry & 1), count)
    sliced = [entry for entry in entries if entry != gap and not new_axes >> entry & 1]
    kept = [entry for entry in entries if entry != gap and (entry not in sliced or not flags["drops"] >> entry & 1)]

    def axis(entry: int, among: list[int]) -> int:
        return among.index(entry) - len(among) * (entry > gap)

    x = call[0]
    if sliced:
        x = call.apply(
            "slice",
            x,
            axes=[axis(entry, sliced) for entry in sliced],
            **{key: call.apply("gather", value, np.array(sliced)) for key, value in bounds.items()},
            **{key: sum((mask >> entry & 1) << bit for bit, entry in enumerate(sliced)) for key, mask in flags.items()},
        )
    return call.result("unsqueeze", x, axes=[axis(entry, kept) for entry in kept if entry not in sliced])


def _gather(call: Call) -> Value:
    axis, batch_axes = call.options("Gather", "Axis", "BatchDims")
    if batch_axes or call.tensors.is_computed(call[1]):
        raise UnsupportedError("with batch axes" if batch_axes else "with computed indices")
    return call.result("gather", call[0], call[1], axis=axis)


def _densify(call: Call) -> Value:
    """A sparse constant is expanded as it is read."""
    return Value.of(call.constant(0, "values"), "", call[0].quantization)


def _blocks(operator: str, kind: str, call: Call) -> Value:
    return call.result(operator, call[0], block=call.options(kind, "BlockSize")[0])


def _shape(call: Call) -> Value:
    call.expect_type("Shape", "OutType", call.output().dtype)
    return call.result("shape", call[0])


def _rank(call: Call) -> Value:
    return call.result("squeeze", call.apply("shape", call.apply("shape", call[0]), dtype="int32"))


TRANSLATORS: Translators = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": lambda call: call.result("unsqueeze", call[0], axes=call[1]),
    "TRANSPOSE": lambda call: call.result("transpose", call[0], axes=call[1]),
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "SLICE": lambda call: call.result("slice", call[0], starts=call[1], sizes=call[2]),
    "STRIDED_SLICE": _strided_slice,
    "GATHER": _gather,
    "DEPTH_TO_SPACE": partial(_blocks, "depth_to_space", "DepthToSpace"),
    "SPACE_TO_DEPTH": partial(_blocks, "space_to_depth", "SpaceToDepth"),
    "DENSIFY": _densify,
    "SHAPE": _shape,
    "RANK": _rank,
    "FILL": lambda call: call.result("expand", call[1], shape=call[0]),
    "BROADCAST_TO": lambda call: call.result("expand", call[0], shape=call[1]),
    "TILE": lambda call: call.result("tile", call[0], repeats=call[1]),
}
