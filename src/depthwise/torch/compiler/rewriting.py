"""Replaces the depthwise convolutions of a graph, with their neighbours, by the functions of `calls`."""

from collections import Counter
from typing import Any

import torch
from torch import fx

from depthwise.activation import IDENTITY
from depthwise.torch.compile_reports import CompileEntry
from depthwise.torch.compiler import calls, matching, nodes
from depthwise.torch.compiler.matching import Match
from depthwise.torch.compiler.nodes import value_of
from depthwise.torch.fused import activations
from depthwise.torch.geometry import is_channels_last

# With these, a graph starts forward mode or a `torch.func` transform. An operator's own derivative serves neither.
_TRANSFORMS = ("_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting", "_enter_dual_level")


def rewrite(module: fx.GraphModule, prefers_channels_last: bool) -> list[CompileEntry]:
    """Rewrite a graph and those within it in place, and return an entry for each convolution."""
    is_transformed = any(getattr(node.target, "__name__", "") in _TRANSFORMS for node in nodes.all_nodes(module))
    return _rewrite(module, prefers_channels_last, "the graph uses torch.func or forward mode" * is_transformed)


def _rewrite(module: fx.GraphModule, prefers_channels_last: bool, obstacle: str) -> list[CompileEntry]:
    graph, entries, reshaped = module.graph, [], nodes.reshaped(module.graph)
    for node in list(graph.nodes):
        if nodes.is_query(node) and not node.users:
            graph.erase_node(node)
    for node in list(graph.nodes):
        if node.op == "get_attr" and isinstance(body := getattr(module, node.target, None), fx.GraphModule):
            entries += _rewrite(body, prefers_channels_last, obstacle)
        elif call := nodes.as_convolution(node):
            reason = obstacle or _reshaping([node], reshaped) or matching.obstacle(call)
            entries.append(_replace(node, call, prefers_channels_last, reason, reshaped))
    if any("batch_norm" in (*entry.before, *entry.after) for entry in entries):
        _join_counters(graph)
    module.recompile()
    return entries


def _reshaping(chain: list[fx.Node], reshaped: set[fx.Node]) -> str:
    is_clear = all(reshaped.isdisjoint((node, *node.all_input_nodes)) for node in chain)
    return "" if is_clear else "one of its tensors is reshaped in place"


def _replace(
    node: fx.Node, call: nodes.Convolution, prefers_channels_last: bool, obstacle: str, reshaped: set[fx.Node]
) -> CompileEntry:
    name, is_ours = nodes.name_of(node), call.pads is not None
    if is_ours and (obstacle or call.transposed):
        return CompileEntry(name, "replaced", reason=obstacle)
    if obstacle:
        return CompileEntry(name, "left", reason=obstacle)
    if call.transposed:
        settings = (call.stride, call.padding, call.dilation, call.groups, call.output_padding)
        _substitute([node], calls.transposed_layer, (*call[:3], *settings), {})
        return CompileEntry(name, "replaced")
    match = matching.grow(node, call)
    if _reshaping(match.chain, reshaped):
        match = Match(call, [node], call.input, reasons=["its neighbours are left: a tensor is reshaped in place"])
    # Those who asked an earlier value for its shape can ask the source, which has the same.
    for earlier in match.chain[: match.chain.index(node)]:
        earlier.replace_all_uses_with(match.source, nodes.is_query)
    _substitute(match.chain, calls.layer, (match.source, *call[1:3]), _settings(match, prefers_channels_last))
    before = (*["batch_norm"] * bool(match.input_norm), match.input_activation.name, *["pad"] * bool(match.pads))
    after = (*["batch_norm"] * bool(match.norm), match.activation.name, *["add"] * bool(match.residual))
    before, after = (tuple(each for each in side if each != IDENTITY.name) for side in (before, after))
    return CompileEntry(name, "fused" if before or after else "replaced", before, after, "; ".join(match.reasons))


def _settings(match: Match, prefers_channels_last: bool) -> dict[str, Any]:
    call, result = match.convolution, value_of(match.chain[-1])
    return {
        "stride": call.stride,
        "padding": call.padding,
        "pads": [each for each in (call.pads, match.pads) if each],
        "dilation": call.dilation,
        "input_norm": match.input_norm and tuple(match.input_norm),
        "input_activation": activations.to_text(match.input_activation),
        "norm": match.norm and tuple(match.norm),
        "activation": activations.to_text(match.activation),
        "residual": match.residual,
        "dtype": result.dtype,
        # Later nodes were traced for the result's strides: a `view` may work with no others.
        "channels_last": bool(is_channels_last(result if result.ndim == match.rank + 2 else result[None], 0)),
        "prefers_channels_last": prefers_channels_last and match.rank == 2,
    }


def _substitute(chain: list[fx.Node], function: Any, arguments: tuple[Any, ...], settings: dict[str, Any]) -> None:
    last, graph = chain[-1], chain[-1].graph
    with graph.inserting_before(last):
        new = graph.call_function(function, arguments, settings)
    last.replace_all_uses_with(new, propagate_meta=True)
    for node in reversed(chain):
        graph.erase_node(node)


def _join_counters(graph: fx.Graph) -> None:
    """Increment the norms' batch counters together at the end. On a GPU, each would otherwise take a launch."""
    uses = Counter(memory for node in graph.nodes for memory in matching.storages(node.all_input_nodes))
    increments = [
        node
        for node in graph.nodes
        if nodes.is_increment(node)
        and not node.users
        and node.all_input_nodes[0].op == "placeholder"
        and isinstance(counter := value_of(node.args[0]), torch.Tensor)
        and (counter.dtype, counter.ndim) == (torch.int64, 0)
        and all(uses[memory] == 1 for memory in matching.storages(node.args[0]))
    ]
    if len(increments) > 1:
        with graph.inserting_before(graph.output_node()):
            graph.call_function(torch._foreach_add_, ([node.args[0] for node in increments], 1))
        for node in increments:
            graph.erase_node(node)
