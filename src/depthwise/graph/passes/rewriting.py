"""What several passes need."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from depthwise.graph.evaluation import evaluate
from depthwise.graph.form import Graph, Node, readers_of
from depthwise.graph.inference import infer
from depthwise.graph.operators import OPERATORS
from depthwise.graph.values import Value


class Expansion:
    """Collects the nodes that replace one, each with its shapes worked out."""

    def __init__(self, node: Node) -> None:
        self._node, self._nodes = node, list[Node]()

    def apply(self, operator: str, *inputs: Value, like: Value | None = None, **attributes: Any) -> Value:
        """Add a node, whose output is stored as `like` is, or else as its first computed input."""
        defaults = {key: default for key, (_, default) in OPERATORS[operator].attributes.items()}
        output = like.like(()) if like else Value(self._node.output.name)
        infer(node := Node(operator, list(inputs), output, defaults | attributes, self._node.label))
        if all(each.is_constant for each in inputs) and (constant := evaluate(node, "tflite")):
            return constant
        self._nodes.append(node)
        return output

    def pad(self, x: Value, pads: Sequence[Sequence[int]]) -> Value:
        """Pad the axes after the first, or with negative numbers crop them."""
        flat = tuple(each for pair in pads for each in pair)
        return self.apply("pad", x, pads=flat, axes=range(1, len(pads) + 1)) if any(flat) else x

    def finish(self) -> list[Node]:
        """Return the nodes. The last writes the output of the one that they replace."""
        self._nodes[-1].output = self._node.output
        self._nodes[0].fused = self._node.fused
        return self._nodes


def has_computed_weights(node: Node) -> bool:
    return not all(each.is_constant for each in node.inputs[1:3])


def is_depthwise(node: Node) -> bool:
    """With one input channel a layer is dense too, and runs faster as that, if its weights can be packed at load."""
    if node.operator not in ("conv2d", "conv3d") or node.inputs[1].shape[-2] > 1:
        return False
    return node.inputs[0].shape[-1] > 1 or has_computed_weights(node)


def is_pointwise(node: Node) -> bool:
    """Whether it is a dense layer over the last axis alone."""
    if node.operator != "conv2d" or is_depthwise(node) or "is_planar" in node.attributes:
        return node.operator == "fully_connected"
    return all((walk.taps, walk.stride, walk.pad, walk.size) == (1, 1, 0, walk.outputs) for walk in node["walks"])


def merge_pairs(graph: Graph, merge: Callable[[Node, Node], Node | None]) -> None:
    """Offer `merge` each node with the only reader of its output. The node that it returns replaces both."""
    readers = readers_of(graph)
    makers: dict[Value, Node] = {}
    for node in graph.nodes:
        output = node.output
        for value in node.inputs:
            first = makers.get(value)
            if first and len(readers[value]) == 1 and (merged := merge(first, node)):
                absorbed = first if merged is node else node
                merged.fused += [absorbed.label or absorbed.operator, *absorbed.fused]
                del makers[value]
                node, merged.output = merged, output
                break
        makers[output] = node
    graph.nodes = list(makers.values())


def expand_nodes(graph: Graph, expand: Callable[[Node], Iterable[Node]]) -> None:
    graph.nodes = [part for node in graph.nodes for part in expand(node)]


def other_input(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]
