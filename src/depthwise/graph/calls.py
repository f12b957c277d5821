"""Checks the arrays of a model's call against its inputs."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.graph import limits
from depthwise.graph.values import Quantization
from depthwise.problem.arguments import Shape


def in_order(names: Sequence[str], given: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return an array for each input, from those that were given by position and by name."""
    rest = names[len(given) :]
    if len(given) + len(named) == len(names) and all(name in named for name in rest):
        return (*given, *(named[name] for name in rest))
    listed = f"the model takes {len(names)} inputs ({', '.join(map(repr, names))})"
    for name in named:
        if name not in rest:
            fault = "was given twice" if name in names else "is not one of them"
            raise ArgumentTypeError(f"{listed}, and {reprlib.repr(name)} {fault}")
    missing = "".join(f"; {name!r} is missing" for name in rest if named and name not in named)
    raise ArgumentTypeError(f"{listed}, and was given {len(given) + len(named)}{missing}")


def check_type(name: str, found: str, wanted: str, scales: Quantization | None) -> None:
    if found != wanted:
        how = f" with dw.quantize(x, {scales.scale!r}, {scales.zero_point}, {wanted!r})" if scales else ""
        raise ArgumentTypeError(
            f"input {reprlib.repr(name)} has type {found}, and the model takes {wanted}; convert it{how}"
        )


def check_shape(name: str, found: Shape, wanted: Sequence[int | str | None]) -> None:
    what, sizes = f"input {reprlib.repr(name)}", zip(wanted, found, strict=False)
    if len(found) != len(wanted) or any(isinstance(size, int) and size != given for size, given in sizes):
        raise ArgumentError(f"{what} has shape {found}, and the model takes {reprlib.repr(wanted)}")
    limits.check_shape(what, found)
