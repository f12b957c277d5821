"""Copies transformers' functions so that the copies call ours. The originals stay as they are, for other models.

A copy runs the same bytecode with the same globals, and only looks some of them up under other names. It therefore
costs nothing at run time, `torch.compile` traces it as it does the original, and it sees later changes to its module.
"""

import inspect
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from depthwise.torch import bytecode
from depthwise.torch.transformers import functions

_PREFIX = "_depthwise_"


class UnknownCodeError(Exception):
    """Says why a function cannot be copied safely."""


def is_from_transformers(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def function_in(value: Any, name: str) -> Any:
    """Return a global's function, which the `kernels` package, if it is installed, has put in a module."""
    if not isinstance(value, nn.Module):
        return value
    enclosed = bytecode.enclosed(inspect.getattr_static(type(value), "forward")).values()
    return next((each for each in enclosed if inspect.isfunction(each) and each.__name__ == name), None)


def _helpers(function: FunctionType) -> dict[str, FunctionType]:
    """Return the global functions that a function uses, and that may convolve for it."""
    helpers = {}
    for name in bytecode.global_names(function) - functions.REPLACERS.keys():
        helper = function_in(function.__globals__.get(name), name)
        if inspect.isfunction(helper) and (helper.__module__ == function.__module__ or "causal_conv1d" in name):
            helpers[name] = helper
    return helpers


def convolves(function: FunctionType, callers: tuple[FunctionType, ...] = ()) -> bool:
    """Return whether a function, or a helper of it, mentions one of the causal convolution's functions."""
    function = bytecode.unwrap(function)
    if any(step.argval in functions.KNOWN_PARAMETERS for step in bytecode.name_loads(function)):
        return True
    return function not in callers and any(
        convolves(each, (*callers, function)) for each in _helpers(function).values()
    )


def redirect(function: FunctionType) -> FunctionType:
    """Return a copy of a function, in copies of its decorators, that reaches our kernels."""
    if (wrapped := bytecode.wrapped(function)) is not None:
        places = {place for place, value in bytecode.enclosed(function).items() if value is wrapped}
        if not places or not inspect.isfunction(wrapped):
            raise UnknownCodeError(f"{function.__qualname__} has a decorator of an unknown kind")
        cells, inner = function.__closure__ or (), redirect(wrapped)
        closure = tuple(CellType(inner) if place in places else cell for place, cell in enumerate(cells))
        copy = _copy(function, set(), closure)
        if hasattr(copy, "__wrapped__"):
            vars(copy)["__wrapped__"] = inner
        return copy
    namespace = function.__globals__
    replacements: dict[str, functions.Function] = {
        name: redirect(helper) for name, helper in _helpers(function).items() if convolves(helper)
    }
    for name in bytecode.global_names(function) & functions.REPLACERS.keys():
        _check_known(name, function_in(namespace.get(name), name))
        replacements[name] = functions.REPLACERS[name](namespace[name])
    if attributes := bytecode.attribute_names(function) & {*replacements, *functions.KNOWN_PARAMETERS}:
        raise UnknownCodeError(f"{function.__qualname__} finds {min(attributes)} in an attribute")
    namespace.update({_PREFIX + name: replacement for name, replacement in replacements.items()})
    return _copy(function, set(replacements), function.__closure__)


def _check_known(name: str, stock: Any) -> None:
    if not (inspect.isfunction(stock) and is_from_transformers(stock)):
        raise UnknownCodeError(f"its {name} is not transformers' own")
    parameters = tuple(inspect.signature(stock).parameters)
    if name in functions.KNOWN_PARAMETERS and parameters not in functions.KNOWN_PARAMETERS[name]:
        raise UnknownCodeError(f"its {name} has the unknown parameters ({', '.join(parameters)})")


def _renamed(code: CodeType, names: set[str]) -> CodeType:
    return code.replace(
        co_names=tuple(_PREFIX + name if name in names else name for name in code.co_names),
        co_consts=tuple(_renamed(each, names) if isinstance(each, CodeType) else each for each in code.co_consts),
    )


def _copy(function: FunctionType, names: set[str], closure: tuple[CellType, ...] | None) -> FunctionType:
    code = _renamed(function.__code__, names)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy
