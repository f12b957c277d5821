"""Finds the output that gives each pixel of an image a class."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from depthwise.dtypes import HostArray


class Mask(NamedTuple):
    output: int
    classes: HostArray  # one for each pixel
    # How many classes have a score at each pixel, if the output holds those.
    scored: int | None = None


def _pixels(values: HostArray, width: int, height: int, is_planar: bool) -> HostArray | None:
    """Return an output with its channels last, if it has the proportions of the model's image."""
    shape = values.shape
    views = [values[..., np.newaxis]] if len(shape) == 2 else []
    if len(shape) == 3 and shape[0] == 1:
        views.append(values[0, ..., np.newaxis])
    if len(shape) == 3 or (len(shape) == 4 and shape[0] == 1):
        image = values.reshape(shape[-3:])
        views += [image.transpose(1, 2, 0), image] if is_planar else [image, image.transpose(1, 2, 0)]
    for view in views:
        rows, columns, channels = view.shape
        if min(rows, columns) > 1 and channels and abs(rows * width - columns * height) < max(width, height):
            return view
    return None


def find(
    outputs: Sequence[HostArray], size: tuple[int, int], is_planar: bool, has_names: Callable[[int, int], bool]
) -> Mask | None:
    """Return the mask, for an input of this width and height. Integers are classes, and floats are scores.

    `has_names` says whether an output has labels for so many classes. A model with several maps of scores has no mask,
    since those are a detector's or a pose estimator's.
    """
    maps = {index: view for index, each in enumerate(outputs) if (view := _pixels(each, *size, is_planar)) is not None}
    for index, view in maps.items():
        if view.dtype.kind != "f" and view.shape[2] == 1:
            return Mask(index, view[..., 0].astype(np.int64))
    if len(maps) != 1:
        return None
    [(index, scores)] = maps.items()
    if scores.dtype.kind != "f" or not np.isfinite(scores).all():
        return None
    channels, are_fractions = scores.shape[2], scores.min() >= 0 and scores.max() <= 1
    if channels == 1:
        return Mask(index, (scores[..., 0] > 0.5).astype(np.int64)) if are_fractions else None
    if has_names(index, channels) or (are_fractions and np.allclose(scores.sum(axis=2), 1, atol=0.05)):
        return Mask(index, scores.argmax(axis=2), channels)
    return None
