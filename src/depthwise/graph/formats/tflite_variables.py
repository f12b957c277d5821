"""Turns TFLite's operators on variables into tensors that one call leaves for the next."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from depthwise.dtypes import HostArray
from depthwise.graph.form import INPUT_TYPES
from depthwise.graph.formats.source import Variable
from depthwise.graph.formats.tflite_call import quantization
from depthwise.graph.formats.tflite_container import Container, Operator, Subgraph

OPERATORS = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_COUNTS = dict(zip(OPERATORS, [(0, 0), (0, 1), (1, 1), (2, 0)], strict=True))  # of inputs and outputs
# From a subgraph, its operators and some of its tensors to their values, or to None if they are not constants.
Evaluate = Callable[[Subgraph, list[Operator], list[int]], list[HostArray] | None]


class Resolved(NamedTuple):
    """A subgraph without its operators on variables."""

    operators: dict[int, Operator]  # by their places in the file
    # For a tensor that is read from a variable, the one that already has its values.
    aliases: dict[int, int]
    # By variable: the tensor that a call begins by reading, and the one that it holds in the end.
    first: dict[object, int]
    last: dict[object, int]
    initialisers: list[int]  # subgraphs


def _resolve(subgraph: Subgraph) -> Resolved | None:
    found, handles = Resolved({}, {}, {}, {}, []), dict[int, object]()
    for place, operator in enumerate(subgraph.operators):
        inputs = [found.aliases.get(each, each) for each in operator.inputs]
        if operator.is_custom or operator.name not in OPERATORS:
            if not handles.keys().isdisjoint(inputs):
                return None
            found.operators[place] = replace(operator, inputs=inputs)
            continue
        if (len(inputs), len(operator.outputs)) != _COUNTS[operator.name] or (inputs and inputs[0] not in handles):
            return None
        if operator.name == "CALL_ONCE":
            if found.last:
                return None
            found.initialisers.extend(operator.options("CallOnce", "InitSubgraphIndex"))
        elif operator.name == "VAR_HANDLE":
            handles[operator.outputs[0]] = tuple(
                name or b"" for name in operator.options("VarHandle", "Container", "SharedName")
            )
        elif operator.name == "ASSIGN_VARIABLE":
            found.last[handles[inputs[0]]] = inputs[1]
        elif (variable := handles[inputs[0]]) not in found.last:
            found.first[variable] = found.last[variable] = operator.outputs[0]
        else:
            read, held = subgraph.tensor(operator.outputs[0]), subgraph.tensor(found.last[variable])
            if (read.dtype, quantization(read)) != (held.dtype, quantization(held)):
                return None
            found.aliases[operator.outputs[0]] = found.last[variable]
        if operator.obstacle or operator.stored_options.unread:
            return None
    return found


def resolve(container: Container, main: Subgraph, evaluate: Evaluate) -> tuple[Resolved, list[Variable]] | None:
    """Return None if the variables do more than that, as when a loop uses them or their shapes change."""
    if (found := _resolve(main)) is None:
        return None
    initial: dict[object, HostArray] = {}
    for index in range(1, container.subgraph_count):
        subgraph = container.subgraph(index)
        if index not in found.initialisers:
            if any(each.name in OPERATORS for each in subgraph.operators):
                return None
            continue
        own = _resolve(subgraph)
        if not own or own.first or own.initialisers or not all(each.outputs for each in own.operators.values()):
            return None
        if (values := evaluate(subgraph, list(own.operators.values()), list(own.last.values()))) is None:
            return None
        initial.update(zip(own.last, values, strict=True))
    variables = [
        Variable(index, found.last[name], initial[name]) for name, index in found.first.items() if name in initial
    ]
    for before, after, value in variables:
        for tensor in map(main.tensor, (before, after)):
            if (
                tensor.dtype != value.dtype.name
                or tensor.shape not in ((), value.shape)
                or tensor.dtype not in INPUT_TYPES
            ):
                return None
    return (found, variables) if len(variables) == len(found.first) else None
