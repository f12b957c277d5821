"""The causal convolution in PyTorch's own operations, which can be differentiated any number of times, in any mode."""

import torch
from torch import Tensor


def _padded_ids(ids: Tensor, history: int) -> Tensor:
    """The initial states belong to the first step's sequence."""
    return torch.cat([ids[:, :1].expand(-1, history), ids], dim=1)[:, None]


def _padded(x: Tensor, initial: Tensor | None, history: int) -> Tensor:
    return torch.nn.functional.pad(x, (history, 0)) if initial is None else torch.cat([initial.to(x.dtype), x], dim=2)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dilation: int,
) -> Tensor:
    length, width = x.shape[2], weight.shape[1]
    history, summed = (width - 1) * dilation, torch.promote_types(x.dtype, torch.float32)
    inputs, weight = _padded(x, initial, history).to(summed), weight.to(summed)
    own = None if ids is None or not length else ids[:, None]
    sources = None if own is None else _padded_ids(own[:, 0], history)
    total = inputs.new_zeros(()) if bias is None else bias.to(summed)[:, None]
    for tap in range(width):
        steps = slice(tap * dilation, tap * dilation + length)
        value = inputs[..., steps]
        if own is not None and sources is not None:
            value = torch.where((sources[..., steps] == own) & (own >= 0), value, 0)
        total = total + value * weight[:, tap, None]
    total = torch.nn.functional.silu(total) if silu else total
    return (total if own is None else torch.where(own >= 0, total, 0)).to(x.dtype)


def keep_last_sequence(states: Tensor, ids: Tensor | None) -> Tensor:
    """Final states, or their gradients, with zeros for the steps before the last sequence."""
    history = states.shape[2]
    if ids is None or not history or not ids.shape[1]:
        return states
    tail = _padded_ids(ids, history)[..., -history:]
    return torch.where((tail == tail[..., -1:]) & (tail >= 0), states, 0)


def final_states(x: Tensor, ids: Tensor | None, initial: Tensor | None, history: int) -> Tensor:
    """This may be a view of x."""
    length = x.shape[2]
    states = x[..., length - history :] if length >= history else _padded(x, initial, history)[..., length:]
    return keep_last_sequence(states, ids)


def state_history(state: Tensor, positions: Tensor | None, indices: Tensor | None, history: int) -> Tensor:
    """A copy of the steps of a decoding state that the next output reads. An index out of range reads any entry."""
    if indices is not None:
        if not state.shape[0]:
            return state.new_zeros(indices.shape[0], state.shape[1], history)
        state = state[indices.clamp(0, state.shape[0] - 1)]
    if positions is None or not history:
        return state[..., state.shape[2] - history :].clone()
    slots = (positions[:, None] % state.shape[2] + torch.arange(-history, 0, device=state.device)) % state.shape[2]
    return state.gather(2, slots[:, None].expand(-1, state.shape[1], -1))
