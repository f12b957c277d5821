"""Lets `torch.fx` record a converted layer as it does PyTorch's own, without losing the kernels.

Its passes, such as the folding of batch norms, find a layer by its exact class. A traced Conv1d to Conv3d therefore
takes PyTorch's class again, and keeps the converted class's method as an attribute.
"""

import functools
from typing import Any

from torch import nn

_ATTRIBUTES = ("_conv_forward", "__reduce_ex__")


def attach(module: Any, converted: Any) -> Any:
    """Give the module the original class of `converted`, and that one's convolution. Returns the module."""
    module.__class__ = converted.original_class
    module._conv_forward = functools.partial(converted._conv_forward, module)
    module.__reduce_ex__ = functools.partial(_reduce, module, converted)
    return module


def is_attached(module: nn.Module) -> bool:
    return getattr(vars(module).get("__reduce_ex__"), "func", None) is _reduce


def detach(module: nn.Module) -> None:
    if is_attached(module):
        for name in _ATTRIBUTES:
            delattr(module, name)


def _reduce(module: nn.Module, converted: type, protocol: int) -> Any:
    """A copy gets attributes of its own, which would otherwise read the original's settings."""
    state = {name: value for name, value in module.__getstate__().items() if name not in _ATTRIBUTES}  # type: ignore[no-untyped-call]
    return _blank, (converted,), state


def _blank(converted: Any) -> Any:
    return attach(converted.__new__(converted), converted)
