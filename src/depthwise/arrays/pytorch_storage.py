"""Tells whether a PyTorch tensor's values lie at its address. A kernel that read any other would crash or be wrong."""

import functools
from typing import Any

import torch
from torch._C._functorch import unwrap_if_dead

from depthwise.errors import ArgumentError, ArgumentTypeError


class FreedStorageError(ArgumentError, ArgumentTypeError, RuntimeError):
    """Caught by code that expects this library's errors, or PyTorch's."""


@functools.lru_cache(maxsize=4096)
def _elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def span(tensor: torch.Tensor | None) -> int:
    """Return the bytes from the first element to past the last."""
    return 0 if tensor is None else _elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize


def holds(tensor: Any, nbytes: int) -> bool:
    """Say whether there is memory for so many bytes at the tensor's address. Repeated calls remember their `span`."""
    if not nbytes:
        return True
    try:
        # A view of a freed, meta or all-zero tensor has its offset for an address.
        start = tensor.storage_offset() * tensor.itemsize
        return tensor.data_ptr() != start and start + nbytes <= tensor.untyped_storage().nbytes()  # type: ignore[no-any-return]
    except RuntimeError:  # one of `torch.func`'s wrappers
        return False


def has_memory(tensor: torch.Tensor | None) -> bool:
    """Say whether all the elements of a strided tensor are in memory. An absent or empty tensor needs none."""
    return tensor is None or holds(tensor, span(tensor))


def _has_own_operators(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def refuse_freed(**tensors: torch.Tensor | None) -> None:
    """Refuse tensors with freed storage, unless they are only being traced. Call it before a copy, which may crash."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return
    for name, given in tensors.items():
        if given is None or _has_own_operators(given):
            continue
        tensor = unwrap_if_dead(given)
        if tensor.is_meta or not torch._C._has_storage(tensor) or not tensor.numel():
            continue
        needed, found = tensor.storage_offset() * tensor.itemsize + span(tensor), tensor.untyped_storage().nbytes()
        if found < needed:
            raise FreedStorageError(
                f"{name} has no memory: there is no storage for its elements, as after it is freed ({needed} bytes "
                f"are needed, and {found} are there); give a tensor that holds values"
            )


def resolved(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Return the tensor, or a plain one with its values if they are negated, zero without memory, or wrapped."""
    if tensor.layout != torch.strided or tensor.is_nested or _has_own_operators(tensor):
        raise ArgumentTypeError(
            f"{name} is no plain dense tensor, but sparse, nested or of a class with its own operators "
            f"({type(tensor).__name__}); make it one first"
        )
    refuse_freed(**{name: tensor})
    plain = unwrap_if_dead(tensor)
    plain = plain.clone() if plain._is_zerotensor() else plain.resolve_neg()
    if not has_memory(plain):
        raise ArgumentTypeError(
            f"{name} is no plain dense tensor: it has no storage, as on the meta device or from a torch.func "
            "transform; give a tensor that holds values"
        )
    return plain
