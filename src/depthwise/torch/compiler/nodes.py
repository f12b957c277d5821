"""Recognizes the calls in Dynamo's graph, however they were spelled."""

import operator
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from depthwise.activation import Activation
from depthwise.errors import ArgumentError
from depthwise.torch import operators
from depthwise.torch.fused.norms import Norm

_aten = torch.ops.aten
_Signature = Mapping[str, Any]

_TENSORS = {"input": None, "weight": None, "bias": None}
_PLAIN = _TENSORS | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = _TENSORS | {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_GENERAL = _TENSORS | dict.fromkeys(("stride", "padding", "dilation", "transposed", "output_padding", "groups"))
_OURS = _TENSORS | dict.fromkeys(("shape", "stride", "pads", "dilation"))
_NORM = {"input": None, **dict.fromkeys(Norm._fields), "training": False, "momentum": 0.1, "eps": 1e-5}
_ATEN_NORM = dict.fromkeys(("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"))
_BOUNDS, _SLOPE = {"min_val": -1.0, "max_val": 1.0}, {"negative_slope": 0.01}


def _spellings(*names: str) -> list[Any]:
    """List the targets that call ATen's functions of these names. A method's target is its name."""
    packets = [getattr(_aten, name) for name in names]
    functions = [getattr(home, name, None) for name in names for home in (torch, torch._C._nn, functional)]
    overloads = [getattr(packet, each) for packet in packets for each in packet.overloads() if each != "out"]
    return [*names, *filter(None, functions), *packets, *overloads]


_CONVOLUTIONS: dict[Any, _Signature] = {
    **dict.fromkeys(_spellings("conv1d", "conv2d", "conv3d"), _PLAIN),
    **dict.fromkeys(
        _spellings("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _TRANSPOSED | {"transposed": True}
    ),
    **dict.fromkeys(_spellings("convolution"), _GENERAL),
    operators.CONVOLUTIONS[False]: _OURS,
    operators.CONVOLUTIONS[True]: _OURS,
}
_NORMS: dict[Any, _Signature] = dict.fromkeys(_spellings("batch_norm"), _ATEN_NORM) | {functional.batch_norm: _NORM}
# `clamp` is not among them, since its derivative at the bounds is not that of `hardtanh`.
_ACTIVATIONS: dict[Any, tuple[str, _Signature]] = {
    target: (ours, parameters)
    for theirs, ours, parameters in (
        ("relu", "relu", {}),
        ("relu6", "relu6", {}),
        ("hardtanh", "clamp", _BOUNDS),
        ("leaky_relu", "leaky_relu", _SLOPE),
        ("hardswish", "hard_swish", {}),
        ("silu", "silu", {}),
        ("gelu", "gelu", {"approximate": "none"}),
    )
    for target in _spellings(theirs, f"{theirs}_")
}
_PADS: dict[Any, _Signature] = {
    **dict.fromkeys(_spellings("pad"), {"input": None, "pad": None, "mode": "constant", "value": None}),  # noqa: RUF024
    **dict.fromkeys(_spellings("constant_pad_nd"), {"input": None, "pad": None, "value": 0}),  # noqa: RUF024
}
_ADDITIONS = (operator.add, torch.add, "add", _aten.add.Tensor)
_ADDITIONS_IN_PLACE = (operator.iadd, "add_", _aten.add_.Tensor)
_LINEAR = _spellings("linear")
_RESHAPES = {
    *_spellings("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *_spellings("as_strided_", "resize_", "resize_as_", "set_"),
}
_QUERIES = ("size", "dim", "numel", "is_floating_point", _aten.sym_size.int)
_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "is_meta", "is_cuda", "is_nested", "layout")


class Convolution(NamedTuple):
    """A convolution's arguments. Each is a node or a constant."""

    input: Any
    weight: Any
    bias: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    transposed: bool
    output_padding: Any
    # This library's operators have these in place of `padding`: before and after, for each axis in turn.
    pads: Any


def value_of(argument: Any) -> Any:
    """Return the fake tensor or symbolic number that Dynamo traced for a node. A constant stands for itself."""
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """List the nodes of a graph and of those within it, such as the bodies of checkpoints."""
    return [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]


def reshaped(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes whose tensors are reshaped in place. `value_of` gives only the last shape that each had."""
    changed = {id(value_of(node)) for node in graph.nodes if node.op != "placeholder" and node.target in _RESHAPES}
    return {node for node in graph.nodes if id(value_of(node)) in changed}


def _bind(node: fx.Node, signature: _Signature) -> dict[str, Any]:
    return {**signature, **dict(zip(signature, node.args, strict=False)), **node.kwargs}


def _look_up(node: Any, table: Mapping[Any, Any]) -> Any:
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    return table.get(node.target) if is_call and "out" not in node.kwargs else None


def as_convolution(node: fx.Node) -> Convolution | None:
    if not (signature := _look_up(node, _CONVOLUTIONS)):
        return None
    defaults = {"padding": 0, "groups": None, "transposed": node.target is operators.CONVOLUTIONS[True]}
    arguments = defaults | _bind(node, signature)
    return Convolution(*map(arguments.get, Convolution._fields))  # type: ignore[arg-type]


def as_norm(node: Any) -> tuple[fx.Node, Norm] | None:
    """Return a batch norm's input and its other arguments."""
    if not (signature := _look_up(node, _NORMS)):
        return None
    arguments = _bind(node, signature)
    return arguments["input"], Norm(*(arguments[name] for name in Norm._fields))


def as_activation(node: Any) -> tuple[fx.Node, Activation] | None:
    """Return an activation's input, and the activation if the kernels have it."""
    if not (found := _look_up(node, _ACTIVATIONS)):
        return None
    name, parameters = found
    arguments = _bind(node, {"input": None, **parameters})
    values = [value_of(arguments[each]) for each in parameters]
    if name == "gelu":
        return arguments["input"], Activation("gelu_tanh" if values == ["tanh"] else "gelu")
    # With dynamic shapes a module's numbers are symbolic. Kernels have them built in, so `float` adds a guard.
    if any(isinstance(each, torch.Tensor) or not _has_value(each) for each in values):
        return None
    numbers = [float(each) for each in values]
    if name == "clamp" and numbers == [0, 6]:
        return arguments["input"], Activation("relu6")
    keys = {"clamp": ("lower", "upper"), "leaky_relu": ("slope",)}.get(name, ())
    try:
        return arguments["input"], Activation(name, **dict(zip(keys, numbers, strict=True)))
    except ArgumentError:  # such as a slope that is NaN
        return None


def _has_value(number: Any) -> bool:
    return not isinstance(number, torch.SymInt | torch.SymFloat) or number.node.has_hint()


def as_zero_padding(node: Any, rank: int) -> tuple[fx.Node, list[Any]] | None:
    """Return a padding's input, and the zeros that it adds before and after each of the last `rank` axes."""
    if not (signature := _look_up(node, _PADS)):
        return None
    arguments = _bind(node, signature)
    pads, fill = arguments["pad"], arguments["value"]
    if arguments.get("mode", "constant") != "constant" or fill not in (None, 0) or not isinstance(pads, list | tuple):
        return None
    if len(pads) > 2 * rank or not all(_has_value(each) and each >= 0 for each in map(value_of, pads)):
        return None
    last_first = [*pads, *[0] * (2 * rank - len(pads))]
    return arguments["input"], [last_first[2 * axis + side] for axis in reversed(range(rank)) for side in (0, 1)]


def as_addend(node: fx.Node, first: fx.Node) -> fx.Node | None:
    """Return the other tensor that the node adds to `first`, if it changes no tensor but `first`."""
    if len(node.args) != 2 or node.kwargs:
        return None
    other = node.args[node.args[0] is first]
    is_sum = node.target in _ADDITIONS or (node.target in _ADDITIONS_IN_PLACE and node.args[0] is first)
    return other if is_sum and isinstance(other, fx.Node) and other is not first else None


def is_increment(node: fx.Node) -> bool:
    return node.target in _ADDITIONS_IN_PLACE and node.args[1:] == (1,) and not node.kwargs


def is_library_call(node: fx.Node) -> bool:
    """Say whether the node's gradient comes from a kernel that Inductor does not write."""
    return bool(_look_up(node, _CONVOLUTIONS)) or node.target in _LINEAR


def is_query(node: fx.Node) -> bool:
    """Say whether the node asks only for a tensor's shape, type or device."""
    return (node.op != "placeholder" and node.target in _QUERIES) or (
        node.target is getattr and node.args[1] in _ATTRIBUTES
    )


def only_reads(node: fx.Node) -> bool:
    """Say whether the node is known to change none of its arguments, apart from a norm's running statistics."""
    is_known = any(_look_up(node, table) for table in (_CONVOLUTIONS, _NORMS, _PADS))
    return is_known or node.target in _LINEAR or (node.target in _ADDITIONS and "out" not in node.kwargs)


def module_class(node: fx.Node) -> Any:
    """Return the class of the innermost module whose code made the call, or None."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][1] if stack else None


def name_of(node: fx.Node) -> str:
    """Return the path of the module that made the call, as `named_modules` has it, or else the call's place."""
    if stack := list(node.meta.get("nn_module_stack", {}).values()):
        # Dynamo writes a path as code, such as L['self'].blocks[0]._modules['conv'].
        code = stack[-1][0].replace("._modules", "").replace("getattr(", "")
        words = "".join(each if each.isalnum() or each == "_" else " " for each in code).split()
        return ".".join(words[2:] or words[1:])
    places = [line.split('"') for line in (node.stack_trace or "").splitlines() if line.lstrip().startswith('File "')]
    return f"{PurePath(places[-1][1]).name}{places[-1][2].rpartition(', in ')[0]}" if places else node.name
