"""Finds transformers' mixers, and makes the classes that `convert` gives to them."""

import functools
import re
import sys
import warnings
from types import FunctionType
from typing import Any

from torch import nn

from depthwise.torch import bytecode, classes
from depthwise.torch.transformers import copies

# Versions from the first, and before the second, are converted if their functions have the known parameters.
_OLDEST, _TOO_NEW = (5, 15), (6, 0)
# A serving engine may map this function to a kernel that keeps the convolution's states itself.
_STATE_KEEPER = "causal_conv1d_forward"


class ConvertedMixer:
    """A base of every converted mixer's class."""

    # The class that `revert` restores.
    original_class: type


def original(cls: type) -> type:
    return cls.original_class if issubclass(cls, ConvertedMixer) else cls


def _convolving_methods(cls: type) -> dict[str, FunctionType]:
    """Return those that the class itself defines."""
    methods = bytecode.own_methods(cls) if copies.is_from_transformers(cls) else {}
    return {name: method for name, method in methods.items() if name != "__init__" and copies.convolves(method)}


@functools.cache
def _base(cls: type) -> type | None:
    """Return the class of transformers in which a mixer's convolution is written."""
    return next((base for base in cls.__mro__ if _convolving_methods(base)), None)


def is_mixer(module: nn.Module) -> bool:
    # The filter need not be a child: PEFT puts a layer that it trains inside a wrapper.
    has_filter = any(isinstance(each, nn.Conv1d) and each.groups > 1 for each in module.modules())
    return has_filter and _base(original(type(module))) is not None


def why_unsupported(cls: type) -> str:
    """Return why mixers of a class cannot be converted with this version of transformers, or nothing."""
    version = sys.modules["transformers"].__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _TOO_NEW:
        return f"transformers is {version}, and convert needs {_OLDEST[0]}.{_OLDEST[1]} or later, before {_TOO_NEW[0]}"
    try:
        converted(cls)
    except copies.UnknownCodeError as error:
        return f"in transformers {version}, {error}"
    return ""


def why_bypassed(mixer: nn.Module) -> str:
    """Return why a mixer's class has no say in how it convolves, or nothing."""
    if _has_state_keeper(mixer):
        return f"another kernel is mapped to {_STATE_KEEPER}"
    # Accelerate's hooks take the place of `forward`, and call the method that they found there.
    forward = vars(mixer).get("_old_forward", mixer.forward)
    if getattr(forward, "__func__", None) is not type(mixer).forward:
        return f"the forward method of its {type(mixer).__name__} has been replaced"
    return ""


def _has_state_keeper(mixer: nn.Module) -> bool:
    """The `kernels` package records its mapping there, and has no public way to ask for it."""
    mapped = getattr(mixer, "_kernel_funcs", {}).get(_STATE_KEEPER)
    return mapped is not None and mapped.forward.__func__ is not type(mapped).forward


def converted(cls: type) -> type:
    """Return a subclass whose methods call our kernels."""
    base: Any = _base(cls)
    return _converted(cls, base, base.forward)


@functools.cache
def _converted(cls: type, base: type, stock_forward: Any) -> type:
    """`stock_forward` is in the cache's key, since other libraries replace it."""
    members = {"original_class": cls, "__reduce_ex__": classes.reducer(cls, _blank), "__module__": __name__}
    _check_reaches(cls, base)
    if cls is not base:  # ours comes between a user's subclass and transformers' class, where `super()` finds it
        return type(cls.__name__, (cls, converted(base)), members)
    methods = {name: copies.redirect(method) for name, method in _convolving_methods(base).items()}
    if redirected := methods.get("forward"):

        @functools.wraps(redirected)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return (stock_forward if _has_state_keeper(self) else redirected)(self, *args, **kwargs)

        members["forward"] = forward
    return type(cls.__name__, (cls, ConvertedMixer), methods | members)


def _check_reaches(cls: type, base: type) -> None:
    """Check that the forward pass convolves in the base's methods alone, and finds them by `self` or `super()`."""
    own = {bytecode.unwrap(method) for method in _convolving_methods(base).values()}
    methods = bytecode.forward_methods(cls)
    convolving = set(filter(copies.convolves, methods))
    is_direct = any(
        "forward" in each.__code__.co_names and "super" not in each.__code__.co_names for each in set(methods) - own
    )
    if not convolving or not convolving <= own or is_direct:
        raise copies.UnknownCodeError(f"{cls.__name__} convolves in its own way, not by {base.__name__}'s methods")


def warning(cls: type, reason: str) -> str:
    return f"depthwise leaves the convolutions of {cls.__name__} to transformers: {reason}"


def _blank(cls: type) -> Any:
    """A model may be unpickled beside another version of transformers."""
    reason = why_unsupported(cls)
    if reason:
        warnings.warn(warning(cls, reason), stacklevel=2)
    made: Any = cls if reason else converted(cls)
    return made.__new__(made)
