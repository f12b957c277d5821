"""Describes which part of an axis each device holds.

XLA's shardings are read and written device by device, since not all of them can be spelled with a mesh's axes.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.sharding import GSPMDSharding, get_op_sharding_from_serialized_proto


class Cut(NamedTuple):
    """An axis in equal parts."""

    parts: int
    # The number of the part on each device, in the program's order of devices.
    held: tuple[int, ...]


def uncut(devices: Sequence[Any]) -> Cut:
    return Cut(1, (0,) * len(devices))


def cut_of(array: Any, axis: int, devices: Sequence[Any]) -> Cut:
    """Return how an array's sharding, which may be unknown, cuts one axis."""
    if getattr(array, "sharding", None) is None:
        return uncut(devices)
    # The real sizes need not be multiples of the numbers of parts, as this one is.
    slices = array.sharding.devices_indices_map((len(devices),) * array.ndim)
    starts, held = np.unique([slices[device][axis].start or 0 for device in devices], return_inverse=True)
    return Cut(len(starts), tuple(held.tolist()))


def first_usable(cuts: Iterable[Cut], size: int, other: Cut) -> Cut:
    """Return the first cut that divides a size, and whose parts each meet all parts of another axis equally often."""
    for cut in cuts:
        meetings = np.bincount(np.multiply(cut.held, other.parts) + other.held, minlength=cut.parts * other.parts)
        if cut.parts > 1 and size % cut.parts == 0 and meetings.min() == meetings.max():
            return cut
    return uncut(other.held)


def device_grid(cuts: Sequence[Cut]) -> Any:
    """Return the devices' numbers, with an axis for each cut and a last one for those that hold the same parts."""
    order = np.lexsort([cut.held for cut in reversed(cuts)])
    return order.reshape(*(cut.parts for cut in cuts), -1)


def sharding(cuts: Sequence[Cut], ndim: int, devices: Sequence[Any]) -> GSPMDSharding:
    """Return the sharding that cuts an array's first axes so, and no others."""
    message = get_op_sharding_from_serialized_proto(b"")  # an empty one means "replicated"
    if math.prod(cut.parts for cut in cuts) > 1:
        grid = device_grid(cuts)
        message.type = message.Type.OTHER
        message.tile_assignment_dimensions = [*grid.shape[:-1], *[1] * (ndim - len(cuts)), grid.shape[-1]]
        message.tile_assignment_devices = grid.ravel().tolist()
        message.replicate_on_last_tile_dim = True
    return GSPMDSharding(devices, message)
