"""Checks the causal convolution's arguments. No tensor's data is read here, so a model may be being traced."""

from typing import Any

import torch

from depthwise import dtypes
from depthwise.arrays.pytorch_storage import refuse_freed
from depthwise.dtypes import DType
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.ir import Scalar

FLOATS: dict[torch.dtype, DType] = {getattr(torch, name): name for name in dtypes.FLOATS}
INTEGERS: dict[torch.dtype, Scalar] = {torch.int32: "int32", torch.int64: "int64"}
UPDATE_NAMES = ("x", "conv_state", "weight", "bias", "cache_seqlens", "conv_state_indices")
# The kernels stage every step that a filter spans, whether or not a tap reads it.
_LONGEST_DILATED_HISTORY = 2**16


def has_silu(activation: object) -> bool:
    if activation is None:
        return False
    if isinstance(activation, str) and activation in ("silu", "swish"):
        return True
    raise ArgumentError(f"activation is {activation!r}; give None, 'silu' or 'swish'")


def check_dilation(dilation: object) -> None:
    if isinstance(dilation, bool) or not isinstance(dilation, (int, torch.SymInt)):
        raise ArgumentTypeError(f"dilation is {dilation!r}; give an int")
    if dilation < 1:
        raise ArgumentError(f"dilation is {dilation}; give 1 or more")


def history_of(weight: torch.Tensor, dilation: int) -> int:
    """Return how many steps before an output's own the filter spans, which is the length of its states."""
    return (weight.shape[1] - 1) * dilation


def _history_name(dilation: int) -> str:
    return "width - 1" if dilation == 1 else "(width - 1) * dilation"


def _check_tensor(name: str, tensor: Any, types: dict[torch.dtype, Any], x: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}; give a torch.Tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentTypeError(f"{name} is a sparse or nested tensor; give a dense one")
    if tensor.dtype not in types:
        raise ArgumentTypeError(f"{name} has type {tensor.dtype}; convert it to one of {', '.join(types.values())}")
    if tensor is not x and tensor.device != x.device:
        raise ArgumentError(f"{name} is on {tensor.device} and x is on {x.device}; move {name} there")


def _check_optional(
    name: str, tensor: Any, types: dict[torch.dtype, Any], x: torch.Tensor, axes: str, shape: tuple[int, ...]
) -> None:
    if tensor is not None:
        _check_tensor(name, tensor, types, x)
        if tensor.shape != shape:
            raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; it must be {axes} = {shape}")


def _check_states(name: str, states: Any, x: torch.Tensor, weight: torch.Tensor, dilation: int) -> None:
    if states is not None:
        axes, shape = f"(batch, dim, {_history_name(dilation)})", (*x.shape[:2], history_of(weight, dilation))
        _check_optional(name, states, FLOATS, x, axes, shape)


def _check_filter(x: torch.Tensor, weight: Any, bias: Any, dilation: int) -> None:
    _check_tensor("weight", weight, FLOATS, x)
    dim, shape = x.shape[1], weight.shape
    if len(shape) != 2 or shape[0] != dim or shape[1] < 1:
        advice = ""
        if len(shape) == 3 and shape[1] == 1:
            advice = ": for a Conv1d's weight, give weight.squeeze(1)"
        elif len(shape) == 2 and x.ndim == 3 and shape[0] == x.shape[2] and shape[1] > 0:
            advice = ": if x is (batch, seqlen, dim), give x.transpose(1, 2)"
        raise ArgumentError(
            f"weight has shape {tuple(shape)} and x has shape {tuple(x.shape)}; "
            f"weight must be (dim, width) with dim = {dim} and width >= 1{advice}"
        )
    _check_optional("bias", bias, FLOATS, x, "(dim,)", (dim,))
    check_dilation(dilation)
    if dilation > 1 and history_of(weight, dilation) > _LONGEST_DILATED_HISTORY:
        raise ArgumentError(
            f"dilation is {dilation} and weight has width {shape[1]}, so the filter reaches back more than "
            f'{_LONGEST_DILATED_HISTORY} steps; use conv1d with padding="causal" for such a filter'
        )


def _check_writable(name: str, tensor: torch.Tensor) -> None:
    if any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)) and tensor.numel():
        raise ArgumentError(
            f"{name} is broadcast, with strides {tuple(tensor.stride())}, and is written to; give {name}.clone()"
        )


def check_convolution(
    x: Any, weight: Any, bias: Any, seq_idx: Any, initial_states: Any, dilation: int, final_states_out: Any = None
) -> None:
    _check_tensor("x", x, FLOATS, x)
    if x.ndim != 3:
        raise ArgumentError(f"x has shape {tuple(x.shape)}; it must be (batch, dim, seqlen)")
    _check_filter(x, weight, bias, dilation)
    _check_optional("seq_idx", seq_idx, INTEGERS, x, "(batch, seqlen)", (x.shape[0], x.shape[2]))
    _check_states("initial_states", initial_states, x, weight, dilation)
    _check_states("final_states_out", final_states_out, x, weight, dilation)
    if final_states_out is not None:
        _check_writable("final_states_out", final_states_out)
        refuse_freed(final_states_out=final_states_out)


def check_storage(x: Any, weight: Any, bias: Any, seq_idx: Any, initial_states: Any) -> None:
    refuse_freed(x=x, weight=weight, bias=bias, seq_idx=seq_idx, initial_states=initial_states)


def check_update(
    x: Any, conv_state: Any, weight: Any, bias: Any, cache_seqlens: Any, conv_state_indices: Any, dilation: int
) -> None:
    _check_tensor("x", x, FLOATS, x)
    if x.ndim not in (2, 3):
        raise ArgumentError(f"x has shape {tuple(x.shape)}; it must be (batch, dim) or (batch, dim, seqlen)")
    _check_filter(x, weight, bias, dilation)
    _check_tensor("conv_state", conv_state, FLOATS, x)
    batch, dim, history, shape = x.shape[0], x.shape[1], history_of(weight, dilation), conv_state.shape
    if len(shape) != 3 or shape[1] != dim or shape[2] < history:
        raise ArgumentError(
            f"conv_state has shape {tuple(shape)}; it must be (batch, dim, state_len) "
            f"with dim = {dim} and state_len >= {_history_name(dilation)} = {history}"
        )
    if conv_state_indices is None and shape[0] != batch:
        raise ArgumentError(
            f"conv_state has {shape[0]} entries and x has a batch of {batch}; "
            "give one for each, or choose among them with conv_state_indices"
        )
    _check_writable("conv_state", conv_state)
    _check_optional("cache_seqlens", cache_seqlens, INTEGERS, x, "(batch,)", (batch,))
    _check_optional("conv_state_indices", conv_state_indices, INTEGERS, x, "(batch,)", (batch,))
    tensors = (x, conv_state, weight, bias, cache_seqlens, conv_state_indices)
    refuse_freed(**dict(zip(UPDATE_NAMES, tensors, strict=True)))


def check_distinct(indices: list[int], entries: int) -> None:
    """Rows whose index is out of range touch no state, so they may share it."""
    if len(set(indices)) == len(indices):
        return
    rows: dict[int, int] = {}
    for row, entry in enumerate(indices):
        if 0 <= entry < entries and rows.setdefault(entry, row) != row:
            raise ArgumentError(
                f"conv_state_indices names entry {entry} for both rows {rows[entry]} and {row}; "
                "give each row its own entry, or -1 for a row that is padding"
            )


def check_gradients(dy: Any, dfinal: Any, x: torch.Tensor, weight: torch.Tensor, dilation: int) -> None:
    _check_optional("dy", dy, FLOATS, x, "x's shape", tuple(x.shape))
    _check_states("dfinal", dfinal, x, weight, dilation)
    refuse_freed(dy=dy, dfinal=dfinal)


def check_backward_buffers(x: torch.Tensor, weight: torch.Tensor, dout: Any, dfinal_states: Any, dx: Any) -> None:
    _check_tensor("dout", dout, FLOATS, x)
    for name, tensor in (("dout", dout), ("dx", dx)):
        _check_optional(name, tensor, FLOATS, x, "x's shape", tuple(x.shape))
    _check_states("dfinal_states", dfinal_states, x, weight, 1)
    if dx is not None:
        _check_writable("dx", dx)
        refuse_freed(dx=dx)


def check_packed(x: Any, cu_seqlens: Any, state_len: Any) -> None:
    _check_tensor("x", x, FLOATS, x)
    if x.ndim != 2:
        raise ArgumentError(f"x has shape {tuple(x.shape)}; it must be (total_tokens, dim)")
    _check_tensor("cu_seqlens", cu_seqlens, INTEGERS, x)
    if cu_seqlens.ndim != 1 or not cu_seqlens.shape[0]:
        raise ArgumentError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; it must be (batch + 1,)")
    if not isinstance(state_len, (int, torch.SymInt)) or state_len < 0:
        raise ArgumentError(f"state_len is {state_len!r}; give an int that is not negative")
    refuse_freed(x=x, cu_seqlens=cu_seqlens)
