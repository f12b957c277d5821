"""Folds an activation into the node before it, once the gates that exporters spell out have been recognised."""

from depthwise.activation import IDENTITY, Activation
from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.rewriting import merge_pairs, other_input
from depthwise.problem.folding import CLAMPS


def fold_activations(graph: Graph) -> None:
    merge_pairs(graph, _gate)
    merge_pairs(graph, _merge)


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
