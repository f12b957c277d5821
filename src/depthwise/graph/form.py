"""The one form of a network, which both file formats are read into and which Python can build."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from depthwise import quant
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentTypeError, ModelError
from depthwise.graph import limits
from depthwise.graph.operators import OPERATORS, REQUIRED
from depthwise.graph.values import Quantization, Value, check_quantization

# None, or a name that is shared with other inputs, stands for a size that is only known when the model is called.
OpenShape: TypeAlias = tuple[int | str | None, ...]
INPUT_TYPES = ("float32", "float16", "int8", "uint8")


class UnrunnableError(ModelError):
    """A node that may well be valid has no kernel. `step` is the node's, once that is known."""

    step: int | None = None


@dataclass(eq=False)
class Node:
    operator: str
    inputs: list[Value]
    output: Value
    attributes: dict[str, Any] = field(default_factory=dict)
    # The file's own word for it, for errors.
    label: str = ""
    # What the passes have merged into it.
    fused: list[str] = field(default_factory=list)
    # The input whose memory the output takes.
    in_place: Value | None = None
    # Which of a file's operators it comes from.
    step: int | None = None

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def operands(self) -> Iterator[Value]:
        """The inputs, and the attributes that are yet to be computed."""
        yield from self.inputs
        yield from (each for each in self.attributes.values() if isinstance(each, Value))

    def __str__(self) -> str:
        return f"{self.label or self.operator} {reprlib.repr(self.output.name)}"


class State(NamedTuple):
    """A tensor that a streaming network keeps between calls."""

    before: Value  # what a call reads
    after: Value  # what it leaves for the next
    initial: HostArray


class Graph:
    """A network, built node by node. `dw.Model` runs it. docs/models.md lists the operators.

    `rounding` is "tflite" or "onnx": whose arithmetic the 8-bit operators follow.
    """

    states: tuple[State, ...] = ()

    def __init__(self, rounding: str = "tflite") -> None:
        self.rounding = quant.parse_rounding(rounding)
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.output_names: list[str] = []
        self.nodes: list[Node] = []
        self.input_shapes: list[OpenShape] = []
        self._known: set[Value] = set()

    def input(
        self,
        shape: Sequence[int | str | None],
        dtype: Any = "float32",
        *,
        quantization: Quantization | None = None,
        name: str = "",
    ) -> Value:
        """A size may be None, or a name, if it is to vary from call to call."""
        value = Value(name or f"input{len(self.inputs)}", _type_name(dtype), (), _checked(quantization))
        if value.dtype not in INPUT_TYPES:
            raise ModelError(f"input {value.name!r} has type {value.dtype}; it must be one of {', '.join(INPUT_TYPES)}")
        if not isinstance(shape, tuple | list) or not all(isinstance(s, int | np.integer | str | None) for s in shape):
            raise ArgumentTypeError(f"shape is {reprlib.repr(shape)}; give integers, with None for sizes that vary")
        sizes = tuple(int(size) if isinstance(size, int | np.integer) else size for size in shape)
        limits.check_shape(f"input {value.name!r}", [None if isinstance(size, str) else size for size in sizes])
        if quantization:
            check_quantization(quantization, value.dtype, None)
        self.inputs.append(value)
        self.input_shapes.append(sizes)
        self._known.add(value)
        return value

    def constant(self, data: Any, *, quantization: Quantization | None = None, name: str = "") -> Value:
        """Arrays that are given to `apply` become constants by themselves; this is for quantized ones."""
        try:
            array = np.array(data)
        except (ValueError, TypeError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise ArgumentTypeError(f"a constant is {reprlib.repr(data)}; give an array of numbers, or a graph's value")
        limits.check_shape("a constant", array.shape)
        value = Value.of(array.astype(array.dtype.newbyteorder("="), copy=False), name, _checked(quantization))
        if quantization:
            check_quantization(quantization, value.dtype, value.shape)
        return value

    def apply(
        self,
        operator: str,
        *inputs: Any,
        dtype: Any = None,
        quantization: Quantization | None = None,
        name: str = "",
        **attributes: Any,
    ) -> Value:
        """Add a node, and return its output, which is stored as its first computed input is unless it says otherwise.

        An attribute may be a value that follows from shapes and constants. Inputs that are None at the end are absent.
        """
        if not isinstance(operator, str) or operator not in OPERATORS:
            raise ModelError(f"operator is {reprlib.repr(operator)}; choose one of {', '.join(OPERATORS)}")
        (fewest, most), known, _ = OPERATORS[operator]
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if not fewest <= len(inputs) <= most:
            wanted = fewest if fewest == most else f"from {fewest} to {most}" if most < 9 else f"at least {fewest}"
            raise ModelError(f"{operator} has {len(inputs)} inputs; it takes {wanted}")
        if unknown := sorted(attributes.keys() - known.keys()):
            raise ModelError(f"{operator} has no attribute {unknown[0]!r}; it takes {', '.join(known) or 'none'}")
        parsed = {}
        for key, (parse, default) in known.items():
            given = attributes.get(key)
            if given is None and default is REQUIRED:
                raise ModelError(f"{operator} needs the attribute {key}")
            parsed[key] = default if given is None else given if isinstance(given, Value) else parse(key, given)
        stored = "" if dtype is None else _type_name(dtype)
        output = Value(name or f"{operator}{len(self.nodes)}", stored, (), _checked(quantization))
        values = [each if isinstance(each, Value) else self.constant(each) for each in inputs]
        return add_node(self, Node(operator, values, output, parsed))

    def output(self, value: Value, name: str = "") -> None:
        self._check_own(value)
        self.outputs.append(value)
        self.output_names.append(name or value.name)

    def _check_own(self, *values: Any) -> None:
        for value in values:
            if not isinstance(value, Value) or not (value.is_constant or value in self._known):
                raise ModelError(f"{reprlib.repr(value)} is no value of this graph; give what its methods returned")


def add_node(graph: Graph, node: Node) -> Value:
    """Add a node as it is. One whose operator is not listed makes the graph one that cannot be run."""
    if len(graph.nodes) >= limits.NODES:
        raise ModelError(f"the model has more than {limits.NODES} nodes, which is the most that one may have")
    graph._check_own(*node.operands)
    graph.nodes.append(node)
    graph._known.add(node.output)
    return node.output


def add_state(graph: Graph, initial: HostArray, name: str, quantization: Quantization | None) -> Value:
    """Return the value that a call reads. The caller lists it in `graph.states` once it knows what is left there."""
    graph._known.add(value := Value(name, initial.dtype.name, initial.shape, quantization))
    return value


def check_operators(graph: Graph) -> None:
    """Name every operator that would have to run and cannot."""
    if not graph.inputs or not graph.outputs:
        raise ModelError("the model has no inputs or no outputs")
    if refused := [reason for _, _, reason in walk_operators(graph) if reason]:
        raise ModelError(f"the model has operators that depthwise cannot run: {counted(refused)}")


def walk_operators(graph: Graph) -> Iterator[tuple[Node, list[Value], str]]:
    """Yield each needed node, those of its inputs that are computed at a call, and any reason why it cannot run."""
    computed = {*graph.inputs, *(each.before for each in graph.states)}
    for node in needed_nodes(graph):
        is_listed, is_computed = node.operator in OPERATORS, not computed.isdisjoint(node.operands)
        name, reason = node.label or node.operator, ""
        if not is_listed or (is_computed and not OPERATORS[node.operator].runs):
            reason = name
        elif any(isinstance(each, Value) and each in computed for each in node.attributes.values()):
            reason = f"{name} with parameters that depend on the input's values"
        yield node, [each for each in node.inputs if each in computed], reason
        if not is_listed or (is_computed and node.operator != "shape"):
            computed.add(node.output)


def counted(names: Iterable[str]) -> str:
    return ", ".join(name + f" (×{count})" * (count > 1) for name, count in sorted(Counter(names).items()))


def needed_nodes(graph: Graph) -> list[Node]:
    """The nodes that the outputs depend on."""
    wanted, nodes = {*graph.outputs, *(each.after for each in graph.states)}, []
    for node in reversed(graph.nodes):
        if node.output in wanted:
            wanted.update(node.operands)
            nodes.append(node)
    return nodes[::-1]


def readers_of(graph: Graph) -> defaultdict[Value, list[Node | None]]:
    """Each value's, once for each use. None stands for the caller, who reads the outputs."""
    readers: defaultdict[Value, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    for value in graph.outputs:
        readers[value].append(None)
    return readers


def _type_name(dtype: Any) -> str:
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError):
        parsed = np.dtype(object)
    if parsed.kind not in "biuf":
        raise ArgumentTypeError(f"dtype is {reprlib.repr(dtype)}; give a NumPy type such as 'float32'")
    return str(parsed.name)


def _checked(quantization: Any) -> Quantization | None:
    if quantization is None or isinstance(quantization, Quantization):
        return quantization
    raise ArgumentTypeError(f"quantization is {reprlib.repr(quantization)}; give a dw.Quantization, or None")
