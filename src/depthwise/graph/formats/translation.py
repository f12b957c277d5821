"""A graph while a file's operators are translated into it, one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph.form import Graph, Node, add_node
from depthwise.graph.formats.files import UnsupportedError, printable, quoted
from depthwise.graph.values import Quantization, Value


class Translation:
    def __init__(self, rounding: str) -> None:
        self.graph = Graph(rounding)
        self._label = ""
        self._producers: dict[Value, Node] = {}
        self._computed: set[Value] = set()

    def input(self, shape: Sequence[int | str | None], dtype: str, name: str, stored_as: Quantization | None) -> Value:
        value = self.graph.input(shape, dtype, quantization=stored_as, name=name)
        self._computed.add(value)
        return value

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        # Attributes that are already known are checked at once.
        attributes |= {key: each.array for key, each in attributes.items() if getattr(each, "is_constant", False)}
        self.graph.apply(operator, *inputs, **attributes)
        return self._record(self.graph.nodes[-1], self._label)

    def operator(
        self,
        label: str,
        inputs: Sequence[Value],
        names: Sequence[str],
        translate: Callable[[], Value | Sequence[Value]],
    ) -> list[Value]:
        """A value for each of the outputs' `names`. Those that cannot be computed come from unsupported nodes.

        Such nodes keep `inputs`, so that everything in the way of the model's outputs can be named at once.
        """
        self._label = label = printable(label)
        first = len(self.graph.nodes)
        try:
            made = translate()
            results, refusal = [made] if isinstance(made, Value) else list(made), f"{label} with several outputs"
        except UnsupportedError as reason:
            results, refusal = [], f"{label} {reason}".strip()
        except (ArgumentError, ArgumentTypeError) as error:
            raise ModelError(f"{label} {quoted(names[0] if names else '')}: {error}") from None
        if missing := names[len(results) :]:
            add_node(self.graph, node := Node("unsupported", list(inputs), Value("")))
            # One node stands for all of them, so that the operator is counted once.
            results += [self._record(node, refusal), *(self.apply("identity", node.output) for _ in missing[1:])]
        # Errors name a node by its output, and the user knows only the file's names.
        for node in self.graph.nodes[first:] if names else ():
            node.output.name = names[0]
        for value, name in zip(results, names, strict=False):
            value.name = name
        return results[: len(names)]

    def producer(self, value: Value, *operators: str) -> Node | None:
        node = self._producers.get(value)
        return node if node is not None and node.operator in operators else None

    def is_computed(self, value: Value) -> bool:
        """Whether it depends on the inputs' values, rather than on constants and shapes alone."""
        return value in self._computed

    def _record(self, node: Node, label: str) -> Value:
        node.label = label
        self._producers[node.output] = node
        if node.operator != "shape" and not self._computed.isdisjoint(node.inputs):
            self._computed.add(node.output)
        return node.output


def without_zeros(scales: HostArray) -> HostArray:
    """Converters give a filter of zeros, or its bias, the scale 0. The least that float32 has means the same."""
    return np.where(scales == 0, np.finfo(np.float32).tiny, scales) if scales.size > 1 else scales
