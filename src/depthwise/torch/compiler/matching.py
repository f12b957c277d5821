"""Decides whether a convolution can be replaced, and which of its neighbours can be fused into it.

The fused call takes the place of the last node of its chain, so the others run later than they did. A neighbour joins
only if nothing else reads the value that would vanish, and nothing on the way could tell the delay.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from depthwise.activation import IDENTITY, Activation
from depthwise.torch import modules
from depthwise.torch.compiler import calls, nodes
from depthwise.torch.compiler.nodes import value_of
from depthwise.torch.fused.norms import Norm, summed_type

_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
# These return nothing, and change nothing either.
_CHECKS = (torch._C._are_functorch_transforms_active, torch._check, torch.ops.aten._assert_scalar.default)


@dataclass
class Match:
    """A convolution, and the neighbours that have joined it. The norms' fields are nodes or constants."""

    convolution: nodes.Convolution
    # The nodes to replace, in order, and the input of the first.
    chain: list[fx.Node]
    source: fx.Node
    input_norm: Norm | None = None
    input_activation: Activation = IDENTITY
    pads: list[Any] | None = None
    norm: Norm | None = None
    activation: Activation = IDENTITY
    residual: fx.Node | None = None
    # Why other neighbours were left.
    reasons: list[str] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return int(value_of(self.convolution.weight).ndim - 2)


def _unsuitable(name: str, tensor: Any) -> str:
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided or tensor.is_nested:
        return f"its {name} is a tensor subclass, or is not dense"
    if tensor.dtype not in modules.DTYPES:
        return f"its {name} has type {tensor.dtype}"
    if tensor.device.type == "meta" or not modules.is_supported(tensor.device):
        return f"it is on {tensor.device}, and the kernels are for the CPU and NVIDIA GPUs"
    if free_unbacked_symbols(tensor):
        return f"its {name} has a size that depends on data"
    return f"its {name} is empty" if tensor.numel() == 0 else ""


def obstacle(call: nodes.Convolution) -> str:
    """Say why a convolution must be left to PyTorch, or return nothing."""
    for name in ("input", "weight", "bias"):
        if getattr(call, name) is not None and (reason := _unsuitable(name, value_of(getattr(call, name)))):
            return reason
    w, groups = value_of(call.weight), value_of(call.groups)
    if groups is not None:
        if groups == 1:
            return "not depthwise: groups is 1"
        if w.shape[1] != 1 and not (call.transposed and w.shape[0] == groups):
            return f"not depthwise: {groups} groups for {value_of(call.input).shape[1 - w.ndim]} input channels"
    return ""


def grow(node: fx.Node, call: nodes.Convolution) -> Match:
    """Return a plain convolution with all the neighbours that can join it."""
    match = Match(call, [node], call.input)
    if value_of(node).ndim == match.rank + 2:  # without a batch, a norm's channels would be another axis
        _take_padding(match)
        _take_input_norm(match)
        _take_norm(match)
        _take_activation(match)
        _take_residual(match)
    return match


def storages(*arguments: Any) -> set[StorageWeakRef]:
    """Return the memory behind the nodes among the arguments. Views of one tensor give the same."""
    values = tree_leaves([value_of(each) for each in tree_leaves(arguments)])
    tensors = [each for each in values if isinstance(each, torch.Tensor) and each.layout == torch.strided]
    return {StorageWeakRef(each.untyped_storage()) for each in tensors}  # type: ignore[no-untyped-call]


def _following(node: fx.Node, end: fx.Node | None = None) -> Iterator[fx.Node]:
    while (node := node.next) is not end and node.op != "output":
        yield node


def _can_wait(chain: list[fx.Node]) -> bool:
    """Say whether the chain's nodes can all run where its last one does."""
    read: set[StorageWeakRef] = set()
    statistics: set[StorageWeakRef] = set()
    for node in (chain[0], *_following(chain[0], chain[-1])):
        if node in chain:
            read |= storages(node.all_input_nodes)
            statistics |= storages(norm[1][:2]) if (norm := nodes.as_norm(node)) else set()
        elif not (node.op in ("placeholder", "get_attr") or nodes.is_query(node) or node.target in _CHECKS):
            # A call with no value is there for its effect, such as a switch of autocast or of gradients.
            if not all(isinstance(each, _VALUES) for each in tree_leaves(value_of(node))):
                return False
            touched, is_harmless = storages(node.all_input_nodes), nodes.only_reads(node) or node.target is calls.layer
            if touched & statistics or (touched & read and not is_harmless):
                return False
    return True


def _readers(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.users if not nodes.is_query(each)]


def _joins(match: Match, name: str, chain: list[fx.Node], is_shared: bool, reason: str = "") -> bool:
    """Make this the match's chain, or record why the neighbour with this name is left."""
    if not reason and is_shared:
        reason = "the value between it and the layer has a second reader"
    if not reason and not _can_wait(chain):
        reason = "a call between it and the layer may change their tensors, or a mode"
    if reason:
        match.reasons.append(f"{name} is left: {reason}")
    else:
        match.chain = chain
    return not reason


def _norm_obstacle(node: fx.Node, source: fx.Node, norm: Norm, result: torch.Tensor) -> str:
    if isinstance(kind := nodes.module_class(node), type) and issubclass(kind, nn.SyncBatchNorm):
        return "it is a SyncBatchNorm"
    x, tensors = value_of(source), [value_of(each) for each in norm[:4] if each is not None]
    if reason := next(filter(None, (_unsuitable("argument", each) for each in (x, *tensors))), ""):
        return reason
    if x.dtype != result.dtype:
        return f"it works in {x.dtype}, and the layer in {result.dtype}"
    if any(each.ndim != 1 or each.dtype not in (x.dtype, summed_type(x)) for each in tensors):
        return "its parameters have an unusual shape or type"
    if any(isinstance(value_of(each), torch.Tensor) for each in norm[4:]) or not isinstance(norm.training, bool):
        return "its settings are tensors"
    return "it has one value for each channel" if norm.training and x.numel() == x.shape[1] else ""


def _may_change(source: fx.Node, reader: fx.Node) -> bool:
    """Say whether a tensor may change after this reader. The fused layer's backward pass will read it again."""
    memory = storages(source)
    return bool(value_of(source)._version) and any(
        memory & storages(each.all_input_nodes) and not (nodes.only_reads(each) or nodes.is_query(each))
        for each in _following(reader)
    )


def _take_padding(match: Match) -> None:
    node = match.source
    if not (found := nodes.as_zero_padding(node, match.rank)) or _unsuitable("input", value_of(found[0])):
        return
    reason = "its input may change" * _may_change(found[0], node)
    if _joins(match, "the padding", [node, *match.chain], len(node.users) > 1, reason):
        match.source, match.pads = found


def _take_input_norm(match: Match) -> None:
    """Take a norm with any activation after it. Alone, an activation is free in the kernel that makes its input."""
    activation = nodes.as_activation(match.source)
    steps = [activation[0], match.source] if activation else [match.source]
    if not (found := nodes.as_norm(steps[0])):
        return
    reason = _norm_obstacle(steps[0], *found, value_of(match.chain[-1]))
    # A norm with a gradient saves its input anyway, so a program cannot have changed that.
    if not reason and value_of(match.chain[-1]).requires_grad and not value_of(steps[0]).requires_grad:
        reason = "its input may change" * _may_change(found[0], steps[0])
    is_shared = any(len(_readers(each)) > 1 for each in steps)
    if _joins(match, "the norm before it", [*steps, *match.chain], is_shared, reason):
        match.source, match.input_norm = found
        match.input_activation = activation[1] if activation else IDENTITY


def _take_norm(match: Match) -> None:
    last = match.chain[-1]
    for node in last.users:
        if (found := nodes.as_norm(node)) and found[0] is last:
            reason = _norm_obstacle(node, *found, value_of(last))
            if _joins(match, "the norm after it", [*match.chain, node], len(last.users) > 1, reason):
                match.norm = found[1]
            return


def _take_activation(match: Match) -> None:
    last = match.chain[-1]
    for node in last.users:
        if found := nodes.as_activation(node):
            # The backward kernel would need a gradient in memory that Inductor otherwise never writes.
            is_free = value_of(node).requires_grad and not all(map(nodes.is_library_call, _readers(node)))
            reason = "Inductor fuses it with what follows" * is_free
            if _joins(match, f"the {found[1].name} after it", [*match.chain, node], len(last.users) > 1, reason):
                match.activation = found[1]
            return


def _take_residual(match: Match) -> None:
    """Take an addition where the kernel writes the block's result, which it does only in inference."""
    last = match.chain[-1]
    node = next(iter(last.users), None)
    if not (node and (other := nodes.as_addend(node, last))) or _unsuitable("residual", value_of(other)):
        return
    y, residual = value_of(last), value_of(other)
    if value_of(node).requires_grad or (match.norm and match.norm.training):
        return
    if (residual.dtype, residual.ndim) != (y.dtype, y.ndim):
        return
    is_alike = statically_known_true(sym_eq((*residual.shape, *value_of(node).stride()), (*y.shape, *y.stride())))
    if is_alike and _joins(match, "the addition after it", [*match.chain, node], len(last.users) > 1):
        match.residual = other
