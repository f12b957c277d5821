"""Which nodes have kernels, as far as their operators and types tell."""

from dataclasses import replace

from depthwise.dtypes import QUANTIZED
from depthwise.graph.form import Graph, Node, readers_of, walk_operators
from depthwise.graph.inference import infer_type
from depthwise.graph.operators import LAYERS, MOVES
from depthwise.graph.values import Value

_COPIES: tuple[str, ...] = (*MOVES, "tile", "rearrange", "gather", "scatter")
# Those that become copies once shapes are known.
_COPIES += ("flatten", "squeeze", "unsqueeze", "identity", "split")
_COPIES += ("depth_to_space", "space_to_depth", "batch_to_space", "space_to_batch")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_INDICES = ("int32", "int64")


def type_without_kernel(node: Node, computed: list[Value]) -> str:
    """Return a type that the node would have to compute on and cannot, or nothing."""
    x, output = node.inputs[0], node.output
    if node.operator in _COPIES and all(value.is_stored_as(output) for value in computed):
        if output.dtype in ("float32", "float16", *_INDICES, *QUANTIZED):
            return ""
    elif node.operator in ("cast", "dequantize") and x.dtype in (*QUANTIZED, *_INDICES):
        computed = []
    is_index = node.operator == "arg_max" or (node.operator == "cast" and not x.is_float)
    checked = computed if is_index and output.dtype in (*_INDICES, *QUANTIZED) else [*computed, output]
    return next((v.dtype for v in checked if v.dtype not in ("float32", "float16") and not v.quantization), "")


def weights_without_kernel(node: Node, computed: list[Value]) -> str:
    """Return what is wrong with a layer's computed weights or bias, or nothing."""
    if node.operator == "conv_transpose2d" and node.inputs[1] in computed:
        return "computed weights"
    if node.operator not in LAYERS or not any(each in computed for each in node.inputs[1:]):
        return ""
    return "" if all(each.is_float for each in (*computed, node.output)) else "computed weights in 8 bits"


def refusals(graph: Graph) -> dict[Node, str]:
    """Return the nodes that have no kernel, whatever the shapes are, each with a few words that name it."""
    found, typed, readers = {}, dict[Value, Value](), readers_of(graph)
    indices = set[Value]()  # that an arg max can write in any type
    for node, computed, reason in walk_operators(graph):
        inputs, known = ([typed.get(each, each) for each in values] for values in (node.inputs, computed))
        own = replace(node, inputs=inputs, output=node.output.like(()))
        if node.operator != "unsupported":
            infer_type(own, (known or inputs)[0])
            if node.operator in _COMPARISONS:
                own.output.dtype, own.output.quantization = "bool", None
            if node.operator == "where":
                own.output.dtype = node.output.dtype or inputs[1].dtype
        typed[node.output] = own.output
        if node.operator == "arg_max" and len(readers[node.output]) == 1:
            indices.add(own.output)
        if not reason and known and node.operator != "shape" and (fault := _fault(own, known, indices)):
            reason = f"{node.label} {fault}"
        if reason:
            found[node] = reason
    return found


def _fault(node: Node, computed: list[Value], indices: set[Value]) -> str:
    x = node.inputs[0]
    if not all(each.dtype for each in computed):  # it follows a node that is refused already
        return ""
    parameters = {"batch_norm": node.inputs[1:], "gather": node.inputs[1:], "scatter": node.inputs[1:2]}
    if any(each in computed for each in parameters.get(node.operator, ())):
        return "with computed parameters"
    if fault := weights_without_kernel(node, computed):
        return f"with {fault}"
    is_cast = node.operator in ("cast", "dequantize") and x.dtype != node.output.dtype
    if is_cast and x.dtype in _INDICES and x not in indices:
        return f"on {x.dtype}"
    dtype = type_without_kernel(node, computed)
    return dtype and f"on {dtype}"
