"""ONNX's convolutions, matrix products, pools and resizing. Its images are NCHW, and the graph's are NHWC."""

from functools import partial
from typing import Any

import numpy as np

from depthwise.errors import ModelError
from depthwise.graph.formats.files import UnsupportedError
from depthwise.graph.formats.onnx_call import Call, Translators
from depthwise.graph.values import Value

_AUTO_PADS = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}
_COORDINATES = {name: name for name in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")}
_COORDINATES["tf_half_pixel_for_nn"] = "tf_half_pixel"
_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear"}


def _on_image(call: Call, operator: str, rank: int, x: Value, *others: Value | None, **attributes: Any) -> Value:
    """`rank` counts the spatial axes. A 1-D layer runs as one with a single row."""
    if rank == 3 and operator == "conv2d":
        y = call.apply("conv3d", call.apply("transpose", x, axes=(0, 2, 3, 4, 1)), *others, **attributes)
        return call.apply("transpose", y, axes=(0, 4, 1, 2, 3))
    if rank not in (1, 2):
        raise UnsupportedError(f"in {rank} dimensions")
    if rank == 1:
        x = call.apply("unsqueeze", x, axes=(2,))
    y = call.apply(operator, call.apply("transpose", x, axes=(0, 2, 3, 1)), *others, **attributes)
    y = call.apply("transpose", y, axes=(0, 3, 1, 2))
    return call.apply("squeeze", y, axes=(2,)) if rank == 1 else y


def _walk(call: Call, rank: int) -> dict[str, Any]:
    def listed(name: str, default: int, count: int) -> list[int]:
        values = call.integers(name) or [default] * count
        if len(values) != count:
            raise ModelError(f"{name} is {values}; a {rank}-D layer takes {count} values")
        return values

    axes = max(rank, 2)
    stride, dilation = ([1, *listed(name, 1, rank)][-axes:] for name in ("strides", "dilations"))
    pads, mode = listed("pads", 0, 2 * rank), call.word("auto_pad", "") or "NOTSET"
    if mode != "NOTSET" and mode not in _AUTO_PADS:
        raise ModelError(f"auto_pad is {mode!r}; it must be NOTSET or one of {', '.join(_AUTO_PADS)}")
    if mode == "VALID" and any(pads):
        raise ModelError(f"auto_pad is VALID and pads is {pads}; give one of them")
    padding = [(0, 0), *zip(pads[:rank], pads[rank:], strict=True)][-axes:]
    return {"stride": stride, "dilation": dilation, "padding": _AUTO_PADS.get(mode, padding)}


def _filters(call: Call, w: Value) -> tuple[Value, int]:
    """Return the weights with two spatial axes, and how many the layer has."""
    shape, taps = call.tensors.fixed_shape(w), call.integers("kernel_shape")
    if shape is not None and (len(shape) < 3 or (taps and tuple(taps) != shape[2:])):
        raise ModelError(f"the weights have shape {shape}; it must be (filters, C / group, *{taps or 'kernel_shape'})")
    listed = taps or call.integers("strides") or call.integers("dilations") or (call.integers("pads") or [])[::2]
    rank = len(shape[2:] if shape else listed) or call.declared_rank(0, 4) - 2
    return call.apply("unsqueeze", w, axes=(2,)) if rank == 1 else w, rank


def convolution(call: Call, x: Value, w: Value, bias: Value | None) -> Value:
    w, rank = _filters(call, w)
    w = call.apply("transpose", w, axes=(2, 3, 4, 1, 0) if rank == 3 else (2, 3, 1, 0))
    return _on_image(call, "conv2d", rank, x, w, bias, groups=call.integer("group", 1), **_walk(call, rank))


def _transposed(call: Call) -> Value:
    """Its weights are (C, filters / group, KH, KW)."""
    (w, rank), groups = _filters(call, call.real(1)), call.integer("group", 1)
    if groups > 1:
        taps = call.apply("slice", call.apply("shape", w), starts=1, stops=4)
        w = call.apply("reshape", w, shape=call.apply("concatenate", np.array([groups, -1]), taps))
        w = call.apply(
            "reshape", call.apply("transpose", w, axes=(3, 4, 1, 0, 2)), shape=(0, 0, 0, -1), copies_zeros=True
        )
    else:
        w = call.apply("transpose", w, axes=(2, 3, 0, 1))
    walk, size = _walk(call, rank), call.integers("output_shape")
    if size:
        # The pads then follow from the size.
        walk |= {"size": [1, *size[-rank:]][-2:], "padding": "same" if walk["padding"] == "same" else "same_lower"}
    walk["output_padding"] = [0, *(call.integers("output_padding") or [0] * rank)][-2:]
    return _on_image(call, "conv_transpose2d", rank, call.real(0), w, call.optional(2), groups=groups, **walk)


def _causal(call: Call) -> list[Value]:
    """The state is the last inputs, which go before the new ones. It is joined where the channels lie last."""
    call.require("ndim", 1)
    call.require("state_window", 0)
    call.require("channels_last", 0)
    if (activation := call.word("activation", "none")) not in ("none", "silu", "swish"):
        raise UnsupportedError(f"with the activation {activation}")
    w, dilation = call.real(1), call.integer("dilation", 1)
    kept = call.apply("multiply", call.apply("subtract", _size(call, w, 2), 1), dilation)
    x = call.apply("transpose", call.real(0), axes=(0, 2, 1))
    if call.optional(3):
        line = call.apply("concatenate", call.apply("transpose", call.real(3), axes=(0, 2, 1)), x, axis=1)
    else:
        line = call.apply("pad", x, pads=call.apply("concatenate", kept, np.array([0])), axes=(1,))
    y = call.apply(
        "conv2d",
        call.apply("unsqueeze", line, axes=(1,)),
        call.apply("unsqueeze", call.apply("transpose", w, axes=(2, 1, 0)), axes=(0,)),
        call.optional(2),
        groups=_size(call, w, 0),
        dilation=(1, dilation),
        activation=None if activation == "none" else "silu",
    )
    state = call.apply("slice", line, starts=_size(call, x, 1), sizes=kept, axes=(1,))
    return [call.apply("transpose", each, axes=(0, 2, 1)) for each in (call.apply("squeeze", y, axes=(1,)), state)]


def _size(call: Call, x: Value, axis: int) -> Value:
    return call.apply("slice", call.apply("shape", x), starts=axis, sizes=1)


def _blocks(operator: str, call: Call) -> Value:
    return _on_image(call, operator, 2, call[0], block=call.integer("blocksize"), order=call.word("mode", "DCR"))


def _pool(call: Call, operator: str, x: Value, **attributes: Any) -> Value:
    if not (window := call.integers("kernel_shape")):
        raise ModelError("it lacks the attribute kernel_shape")
    walk = _walk(call, len(window))
    rounds_up = bool(call.integer("ceil_mode", 0)) and walk["padding"] not in ("same", "same_lower")
    return _on_image(
        call, operator, len(window), x, window=[1, *window][-2:], ceil_mode=rounds_up, **walk, **attributes
    )


def average_pool(call: Call, x: Value) -> Value:
    return _pool(call, "average_pool", x, counts_padding=bool(call.integer("count_include_pad", 0)))


def global_pool(call: Call, operator: str, x: Value, is_channels_last: bool = False) -> Value:
    axes = call.apply("range", 2, call.rank(x), 1)
    return call.apply(operator, x, axes=call.apply("subtract", axes, 1) if is_channels_last else axes, keepdims=True)


def gemm(call: Call, a: Value, b: Value, c: Value | None, alpha: float, beta: float) -> Value:
    shape, is_transposed = call.tensors.fixed_shape(b), call.integer("transB", 0)
    if call.integer("transA", 0):
        a = call.apply("transpose", a, axes=(1, 0))
    if is_transposed:
        b = call.apply("transpose", b, axes=(1, 0))
    columns = shape and (shape[:1] if is_transposed else shape[1:])
    if c is not None and columns and alpha == beta and call.tensors.fixed_shape(c) == columns:
        y, c = call.apply("fully_connected", a, b, c), None
    else:
        y = call.apply("matmul" if call.tensors.is_computed(b) else "fully_connected", a, b)
    if alpha != 1:
        y = call.apply("multiply", y, np.float32(alpha))
    if c is None or beta == 0:
        return y
    return call.apply("add", y, c if beta == 1 else call.apply("multiply", c, np.float32(beta)))


def float_gemm(call: Call) -> Value:
    call.integer("broadcast", 1)
    return gemm(call, call.real(0), call.real(1), call.optional(2), call.number("alpha", 1), call.number("beta", 1))


def _batch_norm(call: Call) -> Value:
    call.integer("spatial", 1)  # the shapes of its parameters say the same
    call.require("training_mode", 0)
    call.require_inference()
    # From operator set 7 to 13, only the outputs for its statistics say so.
    if call.named_outputs > 1 and 7 <= call.opset < 14:
        raise UnsupportedError("in training mode")
    parameters = (call[place] for place in range(1, 5))
    return call.apply("batch_norm", call.real(0), *parameters, axis=1, epsilon=call.number("epsilon", 1e-5))


def _layer_norm(call: Call) -> Value:
    call.integer("stash_type", 1)
    x, axis = call.real(0), call.integer("axis", -1)
    axes = call.apply("range", axis, 0 if axis < 0 else call.rank(x), 1)
    centred = call.apply("subtract", x, call.apply("mean", x, axes=axes, keepdims=True))
    squares = call.apply("activation", centred, activation="square", dtype="float32")
    variance = call.apply("mean", squares, axes=axes, keepdims=True)
    deviation = call.apply("add", variance, np.float32(call.number("epsilon", 1e-5)), activation="sqrt")
    y = call.apply("multiply", call.apply("divide", centred, deviation), call.real(1))
    return call.apply("add", y, call.real(2)) if call.optional(2) else y


def _resized(call: Call, key: str, target: Value, **attributes: Any) -> Value:
    """`target` holds what `key` names: the size or the scales."""
    if (mode := call.word("mode", "nearest")) not in _MODES:
        raise UnsupportedError(f"with mode {mode}")
    attributes["mode"] = _MODES[mode]
    known, axes = call.tensors.known(target), call.integers("axes")
    if axes is not None and axes not in ([2, 3], [-2, -1], [0, 1, 2, 3]):
        raise UnsupportedError(f"along axes {axes}")
    if known is not None and known.shape == (3,):
        return _on_image(call, "resize", 1, call[0], **{key: np.insert(known, 2, 1)}, **attributes)
    if known is not None and known.size > 4:
        raise UnsupportedError(f"in {known.size - 2} dimensions")
    # Optimisers that move transposes leave NHWC images here.
    if key == "scales" and known is not None and known.shape == (4,) and known[0] == known[3] == 1 != known[1]:
        return call.apply("resize", call[0], scales=known[1:3], **attributes)
    return _on_image(call, "resize", 2, call[0], **{key: target}, **attributes)


def _upsample(call: Call) -> Value:
    listed = call.numbers("scales")
    scales = call[1] if listed is None else call.tensors.graph.constant(np.array(listed, np.float32))
    # These operator sets do not say how to round, so ONNX Runtime's way is followed.
    return _resized(call, "scales", scales, coordinates="asymmetric", nearest="ceil_if_shrinking")


def _resize(call: Call) -> Value:
    if call.opset < 11:
        return _upsample(call)
    call.require("antialias", 0)
    if (coordinates := call.word("coordinate_transformation_mode", "half_pixel")) not in _COORDINATES:
        raise UnsupportedError(f"with {coordinates} coordinates")
    call.skip(1)  # the region of interest serves only coordinates that are refused
    # The one that is not meant may be absent or empty.
    call.skip(2)
    sizes = call.optional(3)
    key, target = ("size", sizes) if sizes and call.tensors.fixed_shape(sizes) != (0,) else ("scales", call[2])
    if (policy := call.word("keep_aspect_ratio_policy", "stretch")) != "stretch" and key == "size":
        raise UnsupportedError(f"with the policy {policy}")
    nearest = call.word("nearest_mode", "round_prefer_floor")
    return _resized(call, key, target, coordinates=_COORDINATES[coordinates], nearest=nearest)


TRANSLATORS: Translators = {
    "Conv": lambda call: convolution(call, call.real(0), call.real(1), call.optional(2)),
    "ConvTranspose": _transposed,
    **dict.fromkeys(("CausalConvWithState", "com.microsoft.CausalConvWithState"), _causal),
    "DepthToSpace": partial(_blocks, "depth_to_space"),
    "SpaceToDepth": partial(_blocks, "space_to_depth"),
    "Gemm": float_gemm,
    "MatMul": lambda call: call.apply("matmul", call.real(0), call.real(1)),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "MaxPool": lambda call: _pool(call, "max_pool", call[0]),
    "AveragePool": lambda call: average_pool(call, call.real(0)),
    "GlobalMaxPool": lambda call: global_pool(call, "max", call[0]),
    "GlobalAveragePool": lambda call: global_pool(call, "mean", call.real(0)),
    "Upsample": _upsample,
    "Resize": _resize,
}
