"""Folds an activation into the node before it, once the gates that exporters spell out have been recognised."""

import math
from itertools import permutations

from depthwise.activation import IDENTITY, Activation
from depthwise.graph.form import Graph, Node, needed_nodes
from depthwise.graph.passes.rewriting import merge_pairs, other_input
from depthwise.graph.values import Value
from depthwise.problem.lookups import CLAMPS

_RELU6 = Activation("relu6")


def fold_activations(graph: Graph) -> None:
    merge_pairs(graph, _gate)
    merge_pairs(graph, _merge)


def _beside(node: Node | None, operator: str, number: float) -> Value | None:
    """Return the other input, if the node applies that operator with that number."""
    if node and node.operator == operator:
        for x, constant in [node.inputs] if operator == "divide" else permutations(node.inputs):
            is_scalar = constant.is_constant and constant.size == 1 and x.shape == node.output.shape
            if is_scalar and math.isclose(constant.real().item(), number, rel_tol=1e-6):
                return x
    return None


def find_hard_swish(graph: Graph) -> None:
    """Older exporters spell it x · relu6(x + 3) / 6, and take the sixth before or after the product."""
    makers = {node.output: node for node in graph.nodes if node.output.is_float}

    def before_sixth(value: Value) -> Value | None:
        node = makers.get(value)
        if not node or node.attributes.get("activation") != IDENTITY:
            return None
        return _beside(node, "divide", 6) or _beside(node, "multiply", 1 / 6)

    def is_gate(value: Value | None, x: Value) -> bool:
        if not (node := makers.get(value) if value else None) or node.attributes.get("activation") != _RELU6:
            return False
        if node.operator == "activation" and (node := makers.get(node.inputs[0])):
            return node.attributes.get("activation") == IDENTITY and _beside(node, "add", 3) is x
        return _beside(node, "add", 3) is x

    for node in graph.nodes:
        undivided = before_sixth(node.output)
        product = makers.get(undivided or node.output)
        if product and product.operator == "multiply" and product["activation"] == IDENTITY:
            for x, gate in permutations(product.inputs):
                if x.is_stored_as(node.output) and is_gate(gate if undivided else before_sixth(gate), x):
                    node.operator, node.inputs, node.label = "activation", [x], "hard_swish"
                    node.attributes = {"activation": Activation("hard_swish")}
    graph.nodes = needed_nodes(graph)


def _gate(gate: Node, product: Node) -> Node | None:
    """x·sigmoid(x) and x·hard_sigmoid(x)."""
    if (gate.operator, product.operator) != ("activation", "multiply") or product["activation"] != IDENTITY:
        return None
    x, activation = gate.inputs[0], gate["activation"]
    if other_input(product, gate.output) is not x or not (x.is_float and gate.output.is_float):
        return None
    # Files keep 1/6 in float32.
    is_hard = (
        activation.name == "hard_sigmoid" and abs(activation["alpha"] * 6 - 1) < 1e-6 and activation["beta"] == 0.5
    )
    if not is_hard and activation.name != "sigmoid":
        return None
    gate.attributes["activation"] = Activation("hard_swish" if is_hard else "silu")
    return gate


def _merge(first: Node, second: Node) -> Node | None:
    if second.operator != "activation" or first.attributes.get("activation") != IDENTITY:
        return None
    # In 8 bits, only a clamp between equal scales gives the same bytes fused as apart.
    if not first.output.is_stored_as(second.output) or not (
        first.output.is_float or second["activation"].name in CLAMPS
    ):
        return None
    first.attributes["activation"] = second["activation"]
    return first
