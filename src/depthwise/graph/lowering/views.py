"""Strided views, with as few axes as will describe them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from depthwise.problem.arguments import Shape


class Walk(NamedTuple):
    """One axis of several views."""

    size: int
    strides: tuple[int, ...]
    # Anything else about it. An axis that has some is kept as it is.
    note: Any = None


def strides_of(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Shape, whole: Shape) -> tuple[int, ...]:
    padded = (1,) * (len(whole) - len(shape)) + shape
    return tuple(stride * (size > 1) for size, stride in zip(padded, strides_of(padded), strict=True))


def merged(walks: Sequence[Walk]) -> list[Walk]:
    """Without axes of size 1, and with those joined that are one run in every view."""
    result: list[Walk] = []
    for walk in walks:
        if walk.size == 1 and not walk.note:
            continue
        last = result[-1] if result else None
        if last and not (last.note or walk.note) and last.strides == tuple(walk.size * each for each in walk.strides):
            result[-1] = Walk(last.size * walk.size, walk.strides)
        else:
            result.append(walk)
    return result
