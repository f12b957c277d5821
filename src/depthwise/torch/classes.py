"""Finds or makes the converted class for a module's own."""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from depthwise.torch import modules

CONVERTED: dict[type[nn.Module], type[modules.Converted]] = {
    each.original_class: each
    for each in (
        modules.Conv1d,
        modules.Conv2d,
        modules.Conv3d,
        modules.ConvTranspose1d,
        modules.ConvTranspose2d,
        modules.ConvTranspose3d,
    )
}


def _base(cls: type) -> type[nn.Module]:
    return next(base for base in CONVERTED if issubclass(cls, base))


def _is_timm_same(cls: type[nn.Module]) -> bool:
    module, name = (getattr(cls.forward, each, "") for each in ("__module__", "__qualname__"))
    return module.startswith("timm.") and name == "Conv2dSame.forward"


def _names(member: Any) -> set[str]:
    """The attributes that a method mentions."""
    return set(inspect.unwrap(member).__code__.co_names) if inspect.isfunction(member) else set()


def _calls_base(name: str, member: Any, has_conv_forward: bool) -> bool:
    """Naming PyTorch's class, as in `nn.Conv2d._conv_forward(self, ...)`, skips ours, which `super()` does not."""
    names = _names(member)
    if "super" in names:
        return "forward" in names or "_conv_forward" in names
    # PyTorch's own `forward` comes back to the module's `_conv_forward`, if it has one.
    return has_conv_forward and ("_conv_forward" in names or (name == "forward" and "forward" in names))


def would_reach_kernels(cls: type[nn.Module]) -> bool:
    """Whether a subclass seems to leave the convolution itself to its base. A wrong guess changes no result."""
    if _is_timm_same(cls):
        return True
    base = _base(cls)
    own = [each for parent in cls.__mro__[: cls.__mro__.index(base)] for each in vars(parent).items()]
    if any(name == "_conv_forward" and not {"super", name} <= _names(member) for name, member in own):
        return False
    if all(name != "forward" for name, _ in own):
        return True
    return any(_calls_base(name, member, issubclass(base, nn.Conv1d | nn.Conv2d | nn.Conv3d)) for name, member in own)


@functools.cache
def converted(cls: type[nn.Module]) -> type[nn.Module]:
    """For a subclass, one in which ours comes between it and PyTorch's, so that its `super()` finds the kernels."""
    if cls in CONVERTED:
        return CONVERTED[cls]
    members = {"original_class": cls, "__reduce_ex__": reducer(cls, _blank), "__module__": __name__}
    if _is_timm_same(cls):
        members |= {"forward": modules.forward_same, "__prepare_scriptable__": modules.refuse_scripting}
    return type(cls.__name__, (cls, CONVERTED[_base(cls)]), members)


def reducer(cls: type[nn.Module], blank: Callable[[Any], nn.Module]) -> Callable[[nn.Module, int], Any]:
    """Return `__reduce_ex__` for a class made from `cls`, which has no name of its own for pickle to find it by."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        reduced = cls.__reduce_ex__(self, max(protocol, 2))
        is_usual = reduced[0] is copyreg.__newobj__ and reduced[1] == (type(self),)  # type: ignore[attr-defined]
        is_made = vars(type(self)).get("original_class") is cls
        return (blank, (cls,), *reduced[2:]) if is_usual and is_made else reduced

    return reduce


def _blank(cls: type) -> nn.Module:
    made = converted(cls)
    return made.__new__(made)
