"""ONNX's operators that move elements, or make and measure shapes."""

import numpy as np

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats.files import NotUnderstoodError, UnsupportedError, check_count
from depthwise.graph.formats.onnx_call import Call, Translators
from depthwise.graph.values import Value


def _constant(call: Call) -> Value:
    if call.has("value"):
        data = call.tensor("value")
    elif call.has("value_float") or call.has("value_floats"):
        listed = call.numbers("value_floats", limits.ELEMENTS)
        data = np.array(call.number("value_float") if listed is None else listed, np.float32)
    elif call.has("value_int") or call.has("value_ints"):
        integers = call.integers("value_ints", limits.ELEMENTS)
        data = np.array(call.integer("value_int") if integers is None else integers, np.int64)
    elif call.has("sparse_value"):
        data = call.sparse_tensor("sparse_value")
    else:
        raise UnsupportedError("that holds no numbers")
    return call.tensors.graph.constant(data)


def _constant_of_shape(call: Call) -> Value:
    value = call.tensor("value")
    if value is not None and value.size != 1:
        raise ModelError(f"its value has shape {value.shape}; give one number")
    return call.apply("expand", np.float32(0) if value is None else value.reshape(()), shape=call[0])


def _shape(call: Call) -> Value:
    shape = call.apply("shape", call[0])
    if not call.has("start") and not call.has("end"):
        return shape
    return call.apply("slice", shape, starts=call.integer("start", 0), stops=call.integer("end", limits.RANK))


def _reshape(call: Call) -> Value:
    return call.apply("reshape", call[0], shape=call.listed("shape", 1), copies_zeros=not call.integer("allowzero", 0))


def _squeeze(call: Call) -> Value:
    axes = call.listed("axes", 1)
    return call.apply("squeeze", call[0], axes=None if call.is_empty(axes) else axes)


def _slice(call: Call) -> Value:
    starts, stops, axes = (call.listed(name, place) for place, name in enumerate(("starts", "ends", "axes"), 1))
    if stops is None:
        raise ModelError("it lacks its ends")
    steps = call.optional(4)
    if steps and ((known := call.tensors.known(steps)) is None or (known < 0).any()):
        # Going backwards from before an axis's start takes its first element, where Python takes nothing.
        places = axes or call.apply("range", 0, call.apply("shape", starts), 1)
        sizes = call.apply("gather", call.apply("shape", call[0]), places)
        starts = call.apply("maximum", call.apply("multiply", sizes, -1), starts)
    return call.apply("slice", call[0], starts=starts, stops=stops, axes=axes, steps=steps)


def _concat(call: Call) -> Value:
    parts = call.inputs()
    # It joins 8-bit tensors' integers, so scales that differ are taken off rather than converted.
    if len({call.tensors.origin(part).quantization for part in parts}) > 1:
        parts = [call.apply("cast", part, dtype=call.tensors.type_of(part) or None) for part in parts]
    return call.apply("concatenate", *parts, axis=call.integer("axis"))


def _split(call: Call) -> list[Value]:
    count, sizes = call.output_count, call.listed("split", 1, limits.PARTS)
    if call.integer("num_outputs", count) != count:
        raise ModelError(f"num_outputs is {call.integer('num_outputs')}, and it has {count} outputs")
    check_count("parts", count, limits.PARTS)
    how = {"sizes": sizes} if sizes else {"parts": count}
    return [call.apply("split", call[0], axis=call.integer("axis", 0), part=part, **how) for part in range(count)]


def _gather(call: Call) -> Value:
    if call.tensors.is_computed(call[1]):
        raise UnsupportedError("with computed indices")
    return call.apply("gather", call[0], call[1], axis=call.integer("axis", 0))


def _scatter(call: Call) -> Value:
    if (reduction := call.word("reduction", "none")) != "none":
        raise UnsupportedError(f"with the reduction {reduction}")
    return call.apply("scatter", call.real(0), call[1], call.real(2))


def _pad(call: Call) -> Value:
    if (mode := call.word("mode", "constant")) not in ("constant", "edge", "reflect", "wrap"):
        raise UnsupportedError(f"with mode {mode}")
    listed = call.integers("pads")
    # All the pads before, then all those after, become a pair for each axis.
    sides = call.apply("reshape", call[1] if listed is None else np.array(listed, np.int64), shape=(2, -1))
    given = call.optional(2)
    value = given if given and call.tensors.fixed_shape(given) != (0,) else call.number("value", 0)
    pads = call.apply("transpose", sides, axes=(1, 0))
    return call.apply("pad", call[0], pads=pads, axes=call.optional(3), mode=mode, value=call.meaning(value))


def _dropout(call: Call) -> Value:
    call.require_inference()
    call.skip(1)  # the ratio
    is_training = call.tensors.known(call[2]) if call.optional(2) else np.array(False)
    if is_training is None or is_training.any():  # the result would be random
        raise NotUnderstoodError("in training mode")
    return call.apply("identity", call[0])


TRANSLATORS: Translators = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": _shape,
    "Size": lambda call: call.apply("product", call.apply("shape", call[0])),
    "Identity": lambda call: call.apply("identity", call[0]),
    "Dropout": _dropout,
    "Reshape": _reshape,
    "Flatten": lambda call: call.apply("flatten", call[0], axis=call.integer("axis", 1)),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda call: call.apply("unsqueeze", call[0], axes=call.listed("axes", 1)),
    "Transpose": lambda call: call.apply("transpose", call[0], axes=call.integers("perm")),
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "ScatterND": _scatter,
    "Pad": _pad,
    "Expand": lambda call: call.apply("expand", call[0], shape=call[1]),
    "Tile": lambda call: call.apply("tile", call[0], repeats=call[1]),
}
