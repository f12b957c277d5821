"""Describes what a compiled model runs."""

from dataclasses import replace

from depthwise.graph import timing
from depthwise.graph.compiled import Compiled
from depthwise.graph.form import Node
from depthwise.graph.passes.rewriting import is_depthwise, is_pointwise
from depthwise.graph.values import Value
from depthwise.text import table_lines

_ROUNDS = 20
_LONGEST_NAME = 32


def _name(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    plain = "".join(each if each.isprintable() else "?" for each in text[-_LONGEST_NAME - 1 :])
    return plain if len(text) <= _LONGEST_NAME else "..." + plain[4:]


def _kind(node: Node) -> str:
    if node.operator == "pair":
        return " + ".join(map(_kind, node["layers"]))
    if node.label == "state":
        return "copy of state"
    if node.operator not in ("conv2d", "conv3d"):
        return node["activation"].name if node.operator == "activation" else node.operator
    if is_pointwise(node):
        return "pointwise"
    taps, stride = "×".join(str(each.taps) for each in node["walks"]), max(each.stride for each in node["walks"])
    return f"{'depthwise' if is_depthwise(node) else 'dense'} {taps}" + f"/{stride}" * bool(stride > 1)


def _tensor(value: Value) -> str:
    return f"{'×'.join(map(str, value.shape)) or 'scalar'} {value.dtype}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:.2f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"


def _times(compiled: Compiled, nodes: list[Node]) -> list[float]:
    """A streaming model's own workspace is never idle, so its state stays as it is."""
    space = compiled.take()
    try:
        whole = compiled.executable
        parts = [replace(whole, launches=whole.launches[compiled.launches[node]]) for node in nodes]
        return timing.seconds([compiled.constants.load(part, space.block) for part in parts], compiled.runtime, _ROUNDS)
    finally:
        compiled.idle.append(space)


def describe(compiled: Compiled, with_times: bool) -> str:
    graph, memory = compiled.graph, compiled.memory
    nodes = [node for node in graph.nodes if compiled.executable.launches[compiled.launches[node]]]
    rows = [["node", "output", "shape", "fused", "in place"]]
    rows += [
        [
            _kind(node),
            _name(node.output.name),
            _tensor(node.output),
            ", ".join(map(_name, node.fused)),
            "yes" * bool(node.in_place),
        ]
        for node in nodes
    ]
    totals = []
    if with_times:
        seconds = _times(compiled, nodes)
        for row, text in zip(rows, [f"{'µs':>9}", *(f"{each * 1e6:9.1f}" for each in seconds)], strict=True):
            row.append(text)
        totals.append(f"time: {sum(seconds) * 1e3:.3f} ms, as the sum of the nodes'")
    state = sum(initial.nbytes for _, initial in compiled.states)
    pairs = sum(node.operator == "pair" for node in nodes)
    return "\n".join(
        [
            f"{', '.join(map(_tensor, graph.inputs))} on {compiled.runtime.device}",
            *table_lines(rows),
            f"nodes: {len(nodes)}, with {sum(len(node.fused) for node in nodes)} more fused into them; "
            f"{pairs} depthwise + pointwise pairs; {sum(bool(node.in_place) for node in nodes)} in place",
            f"peak memory: {_size(memory.nbytes)}, where the most that is alive at once is {_size(memory.most_alive)}",
            *[f"state: {_size(state)}, kept between calls"] * bool(state),
            *totals,
        ]
    )
