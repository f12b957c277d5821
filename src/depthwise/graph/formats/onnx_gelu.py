"""Find GELU, which exporters spell x · ½ · (1 + erf(x / √2)) before operator set 20."""

import math
from itertools import permutations

from depthwise.graph.formats.onnx_call import Tensors
from depthwise.graph.values import Value


def argument(tensors: Tensors, left: Value, right: Value) -> Value | None:
    """x, if left · right is its GELU, with the three factors in any order."""
    for single, pair in ((left, right), (right, left)):
        if product := tensors.producer(pair, "multiply"):
            for x, half, gate in permutations((single, *product.inputs)):
                if _equals(tensors, half, 0.5) and _gated(tensors, gate) is x:
                    return x
    return None


def _gated(tensors: Tensors, gate: Value) -> Value | None:
    """x, if `gate` is 1 + erf(x / √2)."""
    term = _beside(tensors, gate, "add", 1)
    erf = tensors.producer(term, "erf") if term else None
    if not erf:
        return None
    scaled = erf.inputs[0]
    return _beside(tensors, scaled, "divide", math.sqrt(2)) or _beside(tensors, scaled, "multiply", math.sqrt(0.5))


def _beside(tensors: Tensors, result: Value, operator: str, number: float) -> Value | None:
    """The other operand, if `result` comes from that operator and that number."""
    if node := tensors.producer(result, operator):
        for other, constant in (node.inputs,) if operator == "divide" else permutations(node.inputs):
            if _equals(tensors, constant, number):
                return other
    return None


def _equals(tensors: Tensors, value: Value, number: float) -> bool:
    known = tensors.known(value) if tensors.fixed_shape(value) in ((), (1,)) else None
    if known is None:
        return False
    return math.isclose(known.item(), number, rel_tol=1e-3 if known.dtype == "float16" else 1e-6)
