"""Reads from a module's bytecode, without running it, what it does with the layers that it holds."""

import contextlib
import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Code that asks a weight for these does not compute with it.
_METADATA = ("device", "dtype", "is_cuda", "ndim", "requires_grad", "shape", "size")
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def name_loads(function: FunctionType) -> list[dis.Instruction]:
    loads = ("LOAD_GLOBAL", "LOAD_SUPER_ATTR", *_ATTRIBUTE_LOADS)
    return [step for step in _instructions(function.__code__) if step.opname in loads]


def global_names(function: FunctionType) -> set[str]:
    return {step.argval for step in name_loads(function) if step.opname == "LOAD_GLOBAL"}


def attribute_names(function: FunctionType) -> set[str]:
    return {step.argval for step in name_loads(function) if step.opname != "LOAD_GLOBAL"}


def enclosed(function: FunctionType) -> dict[int, Any]:
    """Return the values in a function's closure, by their places in it."""
    values = {}
    for place, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            values[place] = cell.cell_contents
    return values


def wrapped(function: Any) -> Any:
    """Return what a decorator's function wraps, or None. Not every decorator says so with `functools.wraps`."""
    if hasattr(function, "__wrapped__"):
        return function.__wrapped__
    if not inspect.isfunction(function) or not function.__code__.co_flags & inspect.CO_VARARGS:
        return None
    functions = filter(inspect.isfunction, enclosed(function).values())
    methods = [each for each in functions if each.__code__.co_varnames[:1] == ("self",)]
    return methods[0] if len(methods) == 1 else None


def unwrap(function: Any) -> Any:
    chain = [function]
    while (inner := wrapped(chain[-1])) is not None and inner not in chain:
        chain.append(inner)
    return chain[-1]


def own_methods(cls: type) -> dict[str, FunctionType]:
    return {
        name: member
        for name, member in vars(cls).items()
        if inspect.isfunction(member) and inspect.isfunction(unwrap(member))
    }


def forward_methods(cls: type) -> list[FunctionType]:
    """Return `forward` and the methods that it may call, without their decorators."""
    bases = [own_methods(base) for base in cls.__mro__ if base is not nn.Module]
    names, found = ["forward"], []
    for name in names:
        for method in (unwrap(methods[name]) for methods in bases if name in methods):
            found.append(method)
            names += attribute_names(method) - set(names)
            if name not in method.__code__.co_names:  # it calls no base's method of that name
                break
    return found


class _Uses(NamedTuple):
    """What a class's forward pass does with the attributes of `self`, by their names."""

    read: set[str]  # it computes with their `weight`
    called: set[str]
    passed: set[str]  # it passes them on, and so they may be called elsewhere
    convolutions: set[str]  # the functions that it mentions, and that convolve


def _is_called(load: dis.Instruction) -> bool:
    return load.opname == "LOAD_METHOD" or (sys.version_info >= (3, 12) and bool((load.arg or 0) & 1))


def _is_self(load: dis.Instruction) -> bool:
    """One instruction may load two variables."""
    return bool(load.argval[-1:] == ("self",) if isinstance(load.argval, tuple) else load.argval == "self")


def _convolves_with_weights(helper: object) -> bool:
    inner = unwrap(helper) if inspect.isfunction(helper) else None
    mentioned = inner.__code__.co_names if inspect.isfunction(inner) else ()
    return "weight" in mentioned and any(map(_CONVOLUTION.search, mentioned))


@functools.cache
def _uses(cls: type) -> _Uses:
    uses = _Uses(set(), set(), set(), set())
    for method in forward_methods(cls):
        steps = list(_instructions(method.__code__))
        attributes = [step.argval if step.opname in _ATTRIBUTE_LOADS else None for step in steps] + [None, None]
        for at, step in enumerate(steps):
            name, member, detail = attributes[at : at + 3]
            if name is not None and _is_self(steps[at - 1]):
                if _is_called(step) or member in ("forward", "_conv_forward"):
                    uses.called.add(name)
                elif member is None:
                    uses.passed.add(name)
                elif member == "weight" and detail not in _METADATA:
                    uses.read.add(name)
            elif name is not None and _CONVOLUTION.search(name):
                uses.convolutions.add(name)
        for name in global_names(method):
            if _CONVOLUTION.search(name) or _convolves_with_weights(method.__globals__.get(name)):
                uses.convolutions.add(name)
    return uses


def why_bypassed(owner: type, name: str) -> str:
    """Return why a module's class seems to convolve with a child's weights rather than call the child, or nothing."""
    uses, kind = _uses(owner), owner.__name__
    if uses.convolutions and (name in uses.read or name in uses.passed - uses.called):
        return f"{kind} convolves with its weights by {min(uses.convolutions)}"
    if name in uses.read - uses.called - uses.passed:
        return f"{kind} computes with its weights, and never calls it"
    return ""
