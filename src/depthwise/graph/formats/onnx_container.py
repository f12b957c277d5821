"""The nodes of an ONNX file: parsed, checked against each other, and in an order in which they can run."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats.files import check_count, quoted, text
from depthwise.graph.formats.onnx_schema import ModelProto

_MOST_ATTRIBUTES = 256
_MOST_EDGES = 16 * limits.NODES
# The newest that have been read through. A later one may add a field, or give an operator another meaning.
_NEWEST_FORMAT, _NEWEST_OPSET = 14, 29


@dataclass(frozen=True)
class Operator:
    # With its domain in front, unless that is the standard one.
    name: str
    inputs: list[str]  # "" for one that is absent
    outputs: list[str]
    attributes: dict[str, Any]  # of AttributeProto
    node: Any  # the NodeProto
    # The tensors that the graphs in its attributes read from outside themselves.
    captured: list[str]


def parse(content: bytes) -> Any:
    """The ModelProto."""
    try:
        model = ModelProto.FromString(content)
    except (DecodeError, UnicodeDecodeError):
        model = ModelProto()
    # A file that is cut between two fields still parses, but lacks the later ones.
    if not model.graph.output or not model.opset_import:
        raise ModelError("the file is truncated, damaged or not an ONNX model")
    if model.ir_version > _NEWEST_FORMAT:
        raise ModelError(
            f"the file has IR version {model.ir_version}; export it with {_NEWEST_FORMAT} or an earlier one"
        )
    graph = model.graph
    check_count("nodes", len(graph.node))
    check_count("outputs", len(graph.output))
    check_count("operator sets", len(model.opset_import))
    for what, listed in (("inputs", graph.input), ("initializers", graph.initializer)):
        check_count(what, len(listed), 8 * limits.NODES)
    check_count("sparse initializers", len(graph.sparse_initializer), 8 * limits.NODES)
    return model


def _is_standard(domain: str | bytes) -> bool:
    return domain in ("", "ai.onnx")


def opset(model: Any) -> int:
    versions: list[int] = [each.version for each in model.opset_import if _is_standard(each.domain)]
    if not versions or min(versions) < 1:
        raise ModelError("the model does not say which version of ONNX's operators it uses")
    if versions[-1] > _NEWEST_OPSET:
        raise ModelError(
            f"the model uses operator set {versions[-1]}; export it with {_NEWEST_OPSET} or an earlier one"
        )
    return versions[-1]


def initializers(model: Any) -> dict[str, Any]:
    """Each TensorProto or SparseTensorProto by its name."""
    found = {}
    named = [(each.name, each) for each in model.graph.initializer]
    for raw, tensor in named + [(each.values.name, each) for each in model.graph.sparse_initializer]:
        if (name := text(raw)) in found:
            raise ModelError(f"tensor {quoted(name)} is written twice")
        found[name] = tensor
    return found


def operators(model: Any, given: Collection[str]) -> list[Operator]:
    """`given` names the inputs and initializers. The file's order is kept where it can be."""
    nodes = model.graph.node
    check_count("inputs and outputs of nodes", sum(len(node.input) + len(node.output) for node in nodes), _MOST_EDGES)
    found = [_operator(node) for node in nodes]
    writers: dict[str, int] = {}
    for place, operator in enumerate(found):
        for name in filter(None, operator.outputs):
            if name in writers or name in given:
                raise ModelError(f"tensor {quoted(name)} is written twice")
            writers[name] = place

    waits_for: list[set[int]] = []
    followers = defaultdict(list)
    for place, operator in enumerate(found):
        names = [name for name in operator.inputs + operator.captured if name and name not in given]
        if missing := [name for name in names if name not in writers]:
            raise ModelError(f"tensor {quoted(missing[0])} is read, and nothing writes it")
        waits_for.append({writers[name] for name in names})
        for writer in waits_for[place]:
            followers[writer].append(place)

    ready, ordered = [place for place, earlier in enumerate(waits_for) if not earlier], []
    while ready:
        ordered.append(found[place := heapq.heappop(ready)])
        for follower in followers[place]:
            waits_for[follower].remove(place)
            if not waits_for[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(found):
        stuck = next(name for name, place in writers.items() if waits_for[place])
        raise ModelError(f"the nodes form a cycle, so tensor {quoted(stuck)} can never be computed")
    return ordered


def _operator(node: Any) -> Operator:
    check_count("attributes in a node", len(node.attribute), _MOST_ATTRIBUTES)
    name = text(node.op_type) if _is_standard(node.domain) else f"{text(node.domain)}.{text(node.op_type)}"
    if node.overload:  # it calls one of the model's own functions
        name += f":{text(node.overload)}"
    attributes = {text(each.name): each for each in node.attribute}
    if len(attributes) < len(node.attribute) or any(each.ref_attr_name for each in node.attribute):
        raise ModelError(f"a node of type {quoted(name)} has an attribute twice, or one that refers to a function's")
    inputs, outputs = [*map(text, node.input)], [*map(text, node.output)]
    return Operator(name or "(unnamed)", inputs, outputs, attributes, node, list(dict.fromkeys(_captured(node))))


def _bodies(node: Any) -> Iterator[Any]:
    for each in node.attribute:
        yield from [each.g] if each.HasField("g") else each.graphs


def _captured(node: Any) -> Iterator[str]:
    for body in _bodies(node):
        own = {each.name for each in (*body.input, *body.initializer, *(s.values for s in body.sparse_initializer))}
        own |= {"", *(name for inner in body.node for name in inner.output)}
        read = [name for inner in body.node for name in (*inner.input, *_captured(inner))]
        yield from (text(name) for name in (*read, *(each.name for each in body.output)) if name not in own)


def nested(node: Any) -> Iterator[Operator]:
    """The operators in a node's branches or loop, at any depth."""
    for body in _bodies(node):
        for inner in body.node:
            yield _operator(inner)
            yield from nested(inner)
