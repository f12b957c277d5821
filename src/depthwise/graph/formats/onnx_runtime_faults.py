"""The forms of operators for which ONNX Runtime's result is not the standard's, and which it is therefore not given."""

from collections.abc import Iterable
from typing import Any

from depthwise.graph.formats.files import text

_POOLS = ("AveragePool", "MaxPool", "LpPool")
# It rounds a small loss to 0. These serve only training.
_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
# The `qk_matmul_output_mode` that gives the masked scores.
_MASKED_SCORES = 2


def find(node: Any, functions: Iterable[Any]) -> str:
    """Name such a form in a NodeProto, its branches or the FunctionProtos that it calls, or return nothing."""
    unvisited, waiting = {(each.domain, each.name, each.overload): each for each in functions}, [node]
    while waiting:
        if fault := _fault(node := waiting.pop()):
            return fault
        waiting += [inner for each in node.attribute for body in (each.g, *each.graphs) for inner in body.node]
        if function := unvisited.pop((node.domain, node.op_type, node.overload), None):
            waiting += function.node
    return ""


def _fault(node: Any) -> str:
    kind, attributes = text(node.op_type), {text(each.name): each for each in node.attribute}

    def integer(name: str) -> int:
        return int(attributes[name].i) if name in attributes else 0

    if kind in _POOLS and "dilations" in attributes and max(attributes["dilations"].ints, default=1) > 1:
        if "auto_pad" in attributes and attributes["auto_pad"].s.startswith(b"SAME"):
            return f"{kind} with dilations and auto_pad"  # it pads as if there were no dilation
        # The standard's tests count the part of a last window that lies beyond the padding, and ONNX Runtime does not.
        # Without dilation, such pools come from PyTorch, which means what ONNX Runtime computes.
        if integer("ceil_mode") and integer("count_include_pad"):
            return f"{kind} with dilations, ceil_mode and count_include_pad"
    if kind == "Attention" and any(node.output[3:]) and integer("qk_matmul_output_mode") == _MASKED_SCORES:
        return f"{kind} that gives its masked scores"  # which are finite there, and −∞ in the standard
    return kind if kind in _LOSSES else ""
