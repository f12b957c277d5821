"""Whether writing one view could change another, or itself."""

import numpy as np

from depthwise.arrays.tensor import Tensor, numpy_view

# Past this many steps of NumPy's exact search, two views are taken to overlap.
_SEARCH_STEPS = 100_000
# Keeps the stand-ins for views of a buffer, whose positions start at 0, away from the null address.
_ORIGIN = 4096


def is_same_view(a: Tensor, b: Tensor) -> bool:
    if a.runtime is not b.runtime or a.spec != b.spec:
        return False
    return a.runtime.position(a.address) == b.runtime.position(b.address) and a.has_strides(b.strides)


def overlaps(a: Tensor, b: Tensor) -> bool:
    """Say whether two views share a byte. The test is exact, so two channel slices of one tensor are apart."""
    if a.runtime is not b.runtime or not a.size or not b.size:
        return False
    (a_space, a_start), (b_space, b_start) = a.runtime.position(a.address), b.runtime.position(b.address)
    if a_space != b_space:
        return False
    first = numpy_view(_ORIGIN + a_start, a.shape, a.strides, np.dtype(f"u{a.itemsize}"), None)
    second = numpy_view(_ORIGIN + b_start, b.shape, b.strides, np.dtype(f"u{b.itemsize}"), None)
    try:
        return bool(np.shares_memory(first, second, max_work=_SEARCH_STEPS))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def may_overlap_itself(tensor: Tensor) -> bool:
    """Return True for a broadcast or a sliding window, and False for any slice or transposition of a dense array."""
    covered = tensor.itemsize
    for step, size in sorted(zip(map(abs, tensor.strides), tensor.shape, strict=True)):
        if size > 1 and step < covered:
            return tensor.size > 0
        covered += step * (size - 1)
    return False
