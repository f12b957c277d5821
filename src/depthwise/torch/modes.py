"""Tells when a kernel may be launched without an operator. PyTorch has only private names for most of this."""

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from depthwise.arrays.pytorch_storage import has_memory

# The classes of arguments that intercept no operator.
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor has strides, and memory for all its elements."""
    return tensor.layout == torch.strided and not tensor.is_nested and has_memory(tensor)


def is_plain(argument: object) -> bool:
    """Whether an argument is no tensor, or one whose values lie at its address and that intercepts no operator."""
    return not isinstance(argument, torch.Tensor) or (type(argument) in PLAIN and is_dense(argument))


def autocast_type(place: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else None


def is_traced() -> bool:
    """Whether `torch.compile` or forward mode is under way. Native code can see every other watcher by itself."""
    return is_compiling() or forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether forward mode or a `torch.func` transform is under way. An operator's own rule serves neither."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_functionalized() -> bool:
    """Whether `torch.func.functionalize`, which takes no autograd function, is under way."""
    if is_compiling():
        return False
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return any(each.key() == torch._C._functorch.TransformType.Functionalize for each in transforms)


def is_watched() -> bool:
    """Whether any mode, transform or tracer would miss a call that bypassed the operators."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _get_tracing_state()
        or forward_ad._current_level >= 0
    )


def is_intercepted(*tensors: object) -> bool:
    """Whether a tracer, a dispatch mode or one of the arguments needs an operator. The first must be a real tensor."""
    if is_compiling() or _len_torch_dispatch_stack() or _get_tracing_state():
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return True
    return not isinstance(tensors[0], torch.Tensor) or tensors[0].is_meta
