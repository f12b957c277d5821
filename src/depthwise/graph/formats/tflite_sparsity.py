"""Expands TFLite's sparse tensors, whose axes, and those of their blocks, are each dense or compressed like CSR."""

import math
from typing import Any

import numpy as np
import tflite

from depthwise.dtypes import HostArray
from depthwise.errors import ModelError
from depthwise.graph import limits
from depthwise.graph.formats.files import check_count
from depthwise.problem.arguments import Shape

_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}


def _integers(found: Any) -> HostArray:
    """The schema's accessors give 0 for a vector that is absent."""
    return found.astype(np.int64) if isinstance(found, np.ndarray) else np.zeros(0, np.int64)


def _listed(kind: int, table: Any) -> HostArray:
    vector = _VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return _integers(vector.ValuesAsNumpy())


def expand(sparsity: Any, shape: Shape, values: HostArray) -> HostArray:
    """Return the dense tensor. `values` are those that are stored, in the order of the traversal."""
    count = check_count("axes in a sparse tensor", sparsity.DimMetadataLength(), 2 * limits.RANK)
    levels = [sparsity.DimMetadata(level) for level in range(count)]
    order, blocked = (_integers(each) for each in (sparsity.TraversalOrderAsNumpy(), sparsity.BlockMapAsNumpy()))
    if not shape or len(shape) + blocked.size != count or not np.array_equal(np.sort(order), range(count)):
        raise ModelError(f"a sparse tensor of shape {shape} does not describe each of its axes once")
    # The coordinates, along the levels so far, of all that is stored.
    places: list[HostArray] = []
    for level in levels:
        parents = places[0].size if places else 1
        if level.Format() == tflite.DimensionType.DENSE:
            check_count("values in a sparse tensor", parents * level.DenseSize(), math.prod(shape))
            counts, own = np.full(parents, level.DenseSize()), np.tile(np.arange(level.DenseSize()), parents)
        else:
            counts = np.diff(_listed(level.ArraySegmentsType(), level.ArraySegments()))
            own = _listed(level.ArrayIndicesType(), level.ArrayIndices())
            if counts.size != parents or counts.sum() != own.size:
                raise ModelError("a sparse tensor's segments do not match its indices")
        places = [*(np.repeat(each, counts) for each in places), own]
    if values.size != places[0].size:
        raise ModelError(f"a sparse tensor has {values.size} values and {places[0].size} places for them")
    where = np.argsort(order)
    indices = [places[level] for level in where[: len(shape)]]
    for axis, level in zip(blocked, where[len(shape) :], strict=True):
        indices[axis] = indices[axis] * levels[level].DenseSize() + places[level]
    dense = np.zeros(shape, values.dtype)
    dense.flat[np.ravel_multi_index(indices, shape)] = values
    return dense
