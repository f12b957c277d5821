"""Finds or makes the converted class for a module's own."""

import copyreg
import functools
import inspect
from typing import Any

from torch import nn

from depthwise.torch import modules

CONVERTED: dict[type[nn.Module], type[modules.Converted]] = {
    each.original_class: each
    for each in (modules.Conv1d, modules.Conv2d, modules.ConvTranspose1d, modules.ConvTranspose2d)
}
_ENTRIES = {"forward", "_conv_forward"}


def _base(cls: type) -> type[nn.Module]:
    return next(base for base in CONVERTED if issubclass(cls, base))


def _is_timm_same(cls: type[nn.Module]) -> bool:
    module, name = (getattr(cls.forward, each, "") for each in ("__module__", "__qualname__"))
    return module.startswith("timm.") and name == "Conv2dSame.forward"


def _names(member: Any) -> set[str]:
    """The attributes that a method mentions."""
    return set(inspect.unwrap(member).__code__.co_names) if inspect.isfunction(member) else set()


def would_reach_kernels(cls: type[nn.Module]) -> bool:
    """Whether a subclass seems to leave the convolution itself to its base. A wrong guess changes no result."""
    own = [vars(each) for each in cls.__mro__[: cls.__mro__.index(_base(cls))]]
    if _is_timm_same(cls):
        return True
    if any("_conv_forward" in members and "_conv_forward" not in _names(members["_conv_forward"]) for members in own):
        return False
    if not any("forward" in members for members in own):
        return True
    return any(_ENTRIES & _names(member) for members in own for member in members.values())


@functools.cache
def converted(cls: type[nn.Module]) -> type[nn.Module]:
    """For a subclass, one in which ours comes between it and PyTorch's, so that its `super()` finds the kernels."""
    if cls in CONVERTED:
        return CONVERTED[cls]

    def reduce(self: nn.Module, protocol: int) -> Any:
        # Pickle finds classes by name, and this one has none of its own.
        reduced = cls.__reduce_ex__(self, max(protocol, 2))
        is_usual = reduced[0] is copyreg.__newobj__ and reduced[1] == (made,)  # type: ignore[attr-defined]
        return (_blank, (cls,), *reduced[2:]) if is_usual else reduced

    members = {"original_class": cls, "__reduce_ex__": reduce, "__module__": __name__}
    if _is_timm_same(cls):
        members["forward"] = modules.forward_same
    made: type[nn.Module] = type(cls.__name__, (cls, CONVERTED[_base(cls)]), members)
    return made


def _blank(cls: type) -> nn.Module:
    made = converted(cls)
    return made.__new__(made)
