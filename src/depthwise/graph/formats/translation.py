"""A graph while a file's operators are translated into it, one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph.form import INPUT_TYPES, Graph, Node, add_node, add_state
from depthwise.graph.formats.files import NotUnderstoodError, UnsupportedError, printable, quoted
from depthwise.graph.values import Quantization, Value


class Translation:
    def __init__(self, rounding: str) -> None:
        self.graph = Graph(rounding)
        # The steps that depend on the inputs' values, and the names of those that no runtime is to be trusted with.
        self.computed_steps: set[int] = set()
        self.not_understood: dict[int, str] = {}
        self._label, self._step = "", -1
        self._producers: dict[Value, Node] = {}
        self._computed: set[Value] = set()

    def input(self, shape: Sequence[int | str | None], dtype: str, name: str, stored_as: Quantization | None) -> Value:
        """One of a type that kernels do not read comes from an unsupported node, which belongs to no step."""
        if dtype in INPUT_TYPES:
            value = self.graph.input(shape, dtype, quantization=stored_as, name=name)
        else:
            label = f"{dtype or 'untyped'} input {quoted(name)}"
            value = add_node(self.graph, node := Node("unsupported", [], Value(name, dtype), label=label))
            self._producers[value] = node
        self._computed.add(value)
        return value

    def state(self, initial: HostArray, name: str, stored_as: Quantization | None) -> Value:
        self._computed.add(value := add_state(self.graph, initial, name, stored_as))
        return value

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        # Attributes that are already known are checked at once.
        attributes |= {key: each.array for key, each in attributes.items() if getattr(each, "is_constant", False)}
        self.graph.apply(operator, *inputs, **attributes)
        return self._record(self.graph.nodes[-1], self._label)

    def operator(
        self,
        step: int,
        label: str,
        inputs: Sequence[Value],
        names: Sequence[str],
        translate: Callable[[], Value | Sequence[Value]],
        stand_in: Callable[[int], Value],
    ) -> list[Value]:
        """A value for each of the outputs' `names`. Those that cannot be computed come from unsupported nodes.

        Such nodes keep `inputs`, so that everything in the way of the model's outputs can be named at once.
        `stand_in` gives their outputs, stored as the file says.
        """
        self._label, self._step = (label := printable(label)), step
        first = len(self.graph.nodes)
        try:
            made = translate()
            results, refusal = [made] if isinstance(made, Value) else list(made), f"{label} with several outputs"
        except UnsupportedError as reason:
            results, refusal = [], f"{label} {reason}".strip()
            if isinstance(reason, NotUnderstoodError):
                self.not_understood[step] = refusal
        except (ArgumentError, ArgumentTypeError) as error:
            raise ModelError(f"{label} {quoted(names[0] if names else '')}: {error}") from None
        if not results or not self._computed.isdisjoint(results):
            self.computed_steps.add(step)
        for place in range(len(results), len(names)):
            add_node(self.graph, node := Node("unsupported", list(inputs), stand_in(place)))
            results.append(self._record(node, refusal))
        # Errors name a node by its output, and the user knows only the file's names.
        for node in self.graph.nodes[first:] if names else ():
            node.output.name = names[0]
        for value, name in zip(results, names, strict=False):
            value.name = name
        return results[: len(names)]

    def check_readable(self, inputs: Sequence[Value]) -> None:
        """What comes from outside the kernels must have one of the types that a model's inputs may have."""
        for value in inputs:
            if self.producer(value, "unsupported") and value.dtype not in ("", *INPUT_TYPES):
                raise UnsupportedError(f"on {value.dtype}")

    def producer(self, value: Value, *operators: str) -> Node | None:
        node = self._producers.get(value)
        return node if node is not None and node.operator in operators else None

    def is_computed(self, value: Value) -> bool:
        """Whether it depends on the inputs' values, rather than on constants and shapes alone."""
        return value in self._computed

    def _record(self, node: Node, label: str) -> Value:
        node.label, node.step = label, self._step
        self._producers[node.output] = node
        if node.operator == "unsupported" or (
            node.operator != "shape" and not self._computed.isdisjoint(node.operands)
        ):
            self._computed.add(node.output)
        return node.output


def without_zeros(scales: HostArray) -> HostArray:
    """Converters give a filter of zeros, or its bias, the scale 0. The least that float32 has means the same."""
    return np.where(scales == 0, np.finfo(np.float32).tiny, scales) if scales.size > 1 else scales
