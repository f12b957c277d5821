"""Makes a streaming network leave each state in the memory that the next call reads it from."""

from depthwise.graph.form import Graph, Node
from depthwise.graph.passes.in_place import is_view
from depthwise.graph.values import Value


def _copy(source: Value, over: Value | None = None) -> Node:
    return Node("expand", [source], source.like(source.shape), label="state", in_place=over)


def keep_states(graph: Graph, count: int) -> None:
    """The states are the graph's last `count` inputs, and what they become its last outputs."""
    first = len(graph.outputs) - count
    states = graph.inputs[len(graph.inputs) - count :]
    viewed = {each: each for each in states}
    for node in graph.nodes:
        if is_view(node) and node.inputs[0] in viewed:
            viewed[node.output] = viewed[node.inputs[0]]
    # An output that is an old state must be saved before any is overwritten.
    for place, value in enumerate(graph.outputs):
        if value in viewed:
            graph.nodes.append(saved := _copy(value))
            graph.outputs[place] = saved.output
    last_read = {viewed[each]: step for step, node in enumerate(graph.nodes) for each in node.inputs if each in viewed}
    writers = {node.output: (step, node) for step, node in enumerate(graph.nodes) if not is_view(node)}
    for place, state in enumerate(states, first):
        step, writer = writers.get(graph.outputs[place], (-1, None))
        if writer and not writer.in_place and step > last_read.get(state, -1):
            writer.in_place = state
        else:
            graph.nodes.append(update := _copy(graph.outputs[place], state))
            graph.outputs[place] = update.output
