"""Checks a node against its inputs' shapes, gives its output a shape and a type, and makes its attributes explicit.

Afterwards axes are not negative, and `clip`, `split`, `flatten` and their like have become `activation`, `slice`
and `reshape`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from depthwise.activation import Activation
from depthwise.errors import ModelError
from depthwise.graph import inference_images as images
from depthwise.graph import limits
from depthwise.graph.form import Node, UnrunnableError
from depthwise.graph.operators import ARITHMETIC, FUNCTIONS, ON_CONSTANTS, REDUCTIONS
from depthwise.graph.values import Quantization, Value, check_quantization
from depthwise.problem.arguments import Shape


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"it names axis {axis} of a tensor that has {rank}")
    return axis % rank


def _axes(axes: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    found = tuple(range(rank)) if axes is None else tuple(_axis(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise ModelError(f"its axes, {axes}, name one twice")
    return found


def _broadcast(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _become(node: Node, operator: str, **attributes: object) -> None:
    node.operator, node.attributes = operator, attributes


def _elementwise(node: Node, x: Shape) -> Shape:
    return _broadcast(*(each.shape for each in node.inputs))


def _clip(node: Node, x: Shape) -> Shape:
    lower, upper = node["lower"], node["upper"]
    clamp = Activation("clamp", lower=min(lower, upper), upper=upper)
    _become(node, "activation", activation=Activation("relu6") if (lower, upper) == (0, 6) else clamp)
    return x


def _fully_connected(node: Node, x: Shape) -> Shape:
    w = node.inputs[1].shape
    if len(w) != 2 or w[:1] != x[-1:]:
        raise ModelError(f"its weights have shape {w} and its input {x}; they must be (the input's last size, outputs)")
    images.check_parameters(node, w[1])
    return (*x[:-1], w[1])


def _matmul(node: Node, a: Shape) -> Shape:
    b = node.inputs[1].shape
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ModelError(f"shapes {a} and {b} cannot be multiplied")
    return (*_broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _batch_norm(node: Node, x: Shape) -> Shape:
    axis = node.attributes["axis"] = _axis(node["axis"], len(x))
    if any(not each.is_constant or each.shape not in ((x[axis],), x[axis:]) for each in node.inputs[1:]) or (
        len({each.shape for each in node.inputs[1:]}) > 1
    ):
        raise ModelError(f"its scale, bias, mean and variance must be constants of shape ({x[axis]},)")
    return x


def _reduced(node: Node, x: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x) if node["keepdims"] or axis not in axes)


def _reduction(node: Node, x: Shape) -> Shape:
    given = node["axes"] and list(dict.fromkeys(_axis(axis, len(x)) for axis in node["axes"]))
    node.attributes["axes"] = tuple(sorted(_axes(given, len(x))))
    if node.operator == "mean" and 0 in x:
        raise ModelError(f"its input has shape {x}, and so no mean")
    return _reduced(node, x, node["axes"])


def _along_axis(node: Node, x: Shape) -> Shape:
    node.attributes["axes"] = (_axis(node.attributes.pop("axis"), len(x)),)
    if node.operator == "softmax" and not 0 < node["beta"] < math.inf:
        raise ModelError(f"its beta is {node['beta']}; it must be positive")
    return x if node.operator == "softmax" else _reduced(node, x, node["axes"])


def _pad(node: Node, x: Shape) -> Shape:
    axes, flat = _axes(node.attributes.pop("axes"), len(x)), node["pads"]
    if len(flat) != 2 * len(axes):
        raise ModelError(f"it has {len(flat)} pads for {len(axes)} axes; each needs two")
    given = dict(zip(axes, zip(flat[::2], flat[1::2], strict=True), strict=True))
    pads = node.attributes["pads"] = tuple(given.get(axis, (0, 0)) for axis in range(len(x)))
    for size, pair in zip(x, pads, strict=True):
        kept = size + sum(min(0, each) for each in pair)
        most = {"reflect": kept - 1, "symmetric": kept}.get(node["mode"], math.inf)
        if (
            kept < min(size, 1)
            or max(pair) > max(most, 0)
            or (min(pair) < 0 < max(pair) and node["mode"] != "constant")
        ):
            raise UnrunnableError(f"pads {pair} in {node['mode']} mode do not suit an axis of size {size}")
    return tuple(size + sum(pair) for size, pair in zip(x, pads, strict=True))


def _reshape(node: Node, x: Shape) -> Shape:
    given, size = node["shape"], math.prod(x)
    sizes = [x[i] if each == 0 and node["copies_zeros"] and i < len(x) else each for i, each in enumerate(given)]
    if sizes.count(-1) == 1 and (rest := -math.prod(sizes)) > 0:
        sizes[sizes.index(-1)] = size // rest
    if math.prod(sizes) != size or min(sizes, default=0) < 0:
        raise ModelError(f"a tensor of shape {x} cannot take the shape {given}")
    _become(node, "reshape")
    return tuple(sizes)


def _flatten(node: Node, x: Shape) -> Shape:
    axis = len(x) if node["axis"] == len(x) else _axis(node["axis"], len(x))
    _become(node, "reshape")
    return math.prod(x[:axis]), math.prod(x[axis:])


def _squeeze(node: Node, x: Shape) -> Shape:
    axes = _axes(node["axes"], len(x)) if node["axes"] else [axis for axis, size in enumerate(x) if size == 1]
    if any(x[axis] != 1 for axis in axes):
        raise ModelError(f"it drops axes {axes} of shape {x}, which are not all of size 1")
    _become(node, "reshape")
    return tuple(size for axis, size in enumerate(x) if axis not in axes)


def _unsqueeze(node: Node, x: Shape) -> Shape:
    rank, sizes = len(x) + len(node["axes"]), iter(x)
    axes = _axes(node["axes"], rank)
    _become(node, "reshape")
    return tuple(1 if axis in axes else next(sizes) for axis in range(rank))


def _identity(node: Node, x: Shape) -> Shape:
    _become(node, "reshape")
    return x


def _transpose(node: Node, x: Shape) -> Shape:
    axes = node.attributes["axes"] = _axes(range(len(x))[::-1] if node["axes"] is None else node["axes"], len(x))
    if len(axes) != len(x):
        raise ModelError(f"it orders {len(axes)} axes, and its input has shape {x}")
    return tuple(x[axis] for axis in axes)


def _concatenate(node: Node, x: Shape) -> Shape:
    axis, shapes = _axis(node["axis"], len(x)), [each.shape for each in node.inputs]
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ModelError(f"shapes {', '.join(map(str, shapes[:8]))} cannot be joined along axis {axis}")
    node.inputs = [each for each in node.inputs if each.size] or node.inputs
    node.attributes["axis"] = axis
    return (*x[:axis], sum(shape[axis] for shape in shapes), *x[axis + 1 :])


def _sliced(node: Node, x: Shape, taken: dict[int, range], dropped: Sequence[int] = ()) -> Shape:
    ranges = tuple(taken.get(axis, range(size)) for axis, size in enumerate(x))
    _become(node, "slice", ranges=ranges)
    return tuple(len(each) for axis, each in enumerate(ranges) if axis not in dropped)


def _slice(node: Node, x: Shape) -> Shape:
    starts = node["starts"]
    axes = _axes(range(len(starts)) if node["axes"] is None else node["axes"], len(x))
    ends, steps = node["sizes"] if node["stops"] is None else node["stops"], node["steps"] or (1,) * len(starts)
    if ends is None or len({len(each) for each in (starts, axes, ends, steps)}) > 1 or 0 in steps:
        raise ModelError("it must have a start, a stop or size, and a step other than 0 for each of its axes")
    taken, dropped = {}, []
    for place, (axis, start, end, step) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        from_start, to_end, drops = (node[mask] >> place & 1 for mask in ("from_start", "to_end", "drops"))
        if drops:
            start = _index(0 if from_start else start, x[axis])
            taken[axis] = range(start, start + 1)
            dropped.append(axis)
        elif node["stops"] is None:
            taken[axis] = range(start, x[axis] if end == -1 else start + end)
            if not 0 <= start <= taken[axis].stop <= x[axis]:
                raise ModelError(f"it takes {end} from {start} of an axis of size {x[axis]}")
        else:
            taken[axis] = range(x[axis])[None if from_start else start : None if to_end else end : step]
    return _sliced(node, x, taken, dropped)


def _index(index: int, size: int) -> int:
    if not -size <= index < size:
        raise ModelError(f"it takes index {index} of an axis of size {size}")
    return index % size


def _split(node: Node, x: Shape) -> Shape:
    axis, part, sizes = _axis(node["axis"], len(x)), node["part"], node["sizes"]
    if sizes is None and 0 < (node["parts"] or 0) <= limits.NODES:
        most = -(-x[axis] // node["parts"])
        sizes = [min(most, max(0, x[axis] - index * most)) for index in range(node["parts"])]
    sizes = [x[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes or ()]
    if sum(sizes) != x[axis] or not 0 <= part < len(sizes) or min(sizes) < 0:
        raise ModelError(f"its parts do not divide an axis of size {x[axis]}")
    return _sliced(node, x, {axis: range(sum(sizes[:part]), sum(sizes[: part + 1]))})


def _gather(node: Node, x: Shape) -> Shape:
    axis, indices = _axis(node["axis"], len(x)), node.inputs[1]
    if not indices.is_constant or indices.array.dtype.kind not in "iu":
        raise ModelError("its indices must be constant integers")
    if indices.size:
        _index(int(indices.array.min()), x[axis]), _index(int(indices.array.max()), x[axis])
    node.attributes["axis"], shape = axis, (*x[:axis], *indices.shape, *x[axis + 1 :])
    places = indices.array.ravel().astype(np.int64) % max(1, x[axis])
    steps = set(np.diff(places).tolist()) or {1}
    if not node.inputs[0].is_constant and len(steps) == 1 and 0 not in steps and places.size:
        step, first = steps.pop(), int(places[0])
        node.inputs.pop()
        _sliced(node, x, {axis: range(first, first + step * places.size, step)})
    return shape


def _scatter(node: Node, x: Shape) -> Shape:
    """Sets `places`: which of the parts of x that an index can name each update replaces."""
    _, indices, updates = node.inputs
    if not indices.is_constant or indices.array.dtype.kind not in "iu" or not indices.rank:
        raise ModelError("its indices must be constant integers")
    depth = indices.shape[-1]
    if not 0 < depth <= len(x) or updates.shape != indices.shape[:-1] + x[depth:]:
        raise ModelError(f"indices of shape {indices.shape} and updates of {updates.shape} do not suit {x}")
    columns = indices.array.reshape(-1, depth).T
    for column, size in zip(columns, x, strict=False) if indices.size else ():
        _index(int(column.min()), size), _index(int(column.max()), size)
    node.attributes.update(places=np.ravel_multi_index(tuple(columns), x[:depth], "wrap"), parts=math.prod(x[:depth]))
    del node.inputs[1]
    return x


def _dequantize(node: Node, x: Shape) -> Shape:
    source = node.inputs[0]
    quantization = node.attributes["stored_as"] = node["stored_as"] or source.quantization
    if source.is_float:
        _become(node, "cast")
    elif not isinstance(quantization, Quantization):
        raise ModelError("its input has no scale and zero point")
    else:
        check_quantization(quantization, source.dtype, x if source.is_constant else None)
    return x


def _expand(node: Node, x: Shape) -> Shape:
    limits.check_shape("its shape", node["shape"])
    return _broadcast(x, node["shape"])


def _tile(node: Node, x: Shape) -> Shape:
    if len(node["repeats"]) != len(x):
        raise ModelError(f"it has {len(node['repeats'])} repeats for shape {x}")
    limits.check_shape("its repeats", node["repeats"])
    return tuple(size * count for size, count in zip(x, node["repeats"], strict=True))


def _range(node: Node, x: Shape) -> Shape:
    if any(each.size != 1 for each in node.inputs):
        raise ModelError("its start, stop and step must be single numbers")
    start, stop, step = (float(each.array.item()) for each in node.inputs)
    if not step or not math.isfinite((stop - start) / step):
        raise ModelError(f"it counts from {start} to {stop} in steps of {step}")
    return (max(0, math.ceil((stop - start) / step)),)


_RULES: dict[str, Callable[[Node, Shape], Shape]] = {
    **dict.fromkeys((*ARITHMETIC, *ON_CONSTANTS, "activation", *FUNCTIONS, "quantize", "cast"), _elementwise),
    **dict.fromkeys((*REDUCTIONS, "product", "min"), _reduction),
    **dict.fromkeys(("softmax", "arg_max"), _along_axis),
    **dict.fromkeys(("max_pool", "average_pool"), images.pool),
    **dict.fromkeys(("conv2d", "conv3d"), images.convolution),
    "conv_transpose2d": images.transposed_convolution,
    **dict.fromkeys(("depth_to_space", "space_to_depth"), images.depth_and_space),
    **dict.fromkeys(("batch_to_space", "space_to_batch"), images.batch_and_space),
    "resize": images.resize,
    "fully_connected": _fully_connected,
    "matmul": _matmul,
    "batch_norm": _batch_norm,
    "clip": _clip,
    "pad": _pad,
    "reshape": _reshape,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "identity": _identity,
    "transpose": _transpose,
    "concatenate": _concatenate,
    "slice": _slice,
    "split": _split,
    "gather": _gather,
    "scatter": _scatter,
    "dequantize": _dequantize,
    "shape": lambda node, x: (len(x),),
    "expand": _expand,
    "tile": _tile,
    "range": _range,
}


def infer_type(node: Node, like: Value) -> None:
    """`like` is its first computed input, or else its first."""
    output = node.output
    if node.operator in ("quantize", "cast") and not output.dtype:
        raise ModelError("it needs a dtype")
    if node.operator == "quantize" and not output.quantization:
        raise ModelError("it needs a quantization")
    own_types = {"dequantize": "float32", "arg_max": "int64", "shape": "int64"}
    is_inherited = node.operator not in (*own_types, "cast") and output.dtype in ("", like.dtype)
    output.dtype = output.dtype or own_types.get(node.operator, like.dtype)
    if is_inherited:
        output.quantization = output.quantization or like.quantization


def infer(node: Node) -> None:
    output = node.output
    infer_type(node, next((each for each in node.inputs if not each.is_constant), node.inputs[0]))
    output.shape = _RULES[node.operator](node, node.inputs[0].shape)
    limits.check_shape("its output", output.shape)
