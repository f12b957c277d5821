"""Arrays that lie flush against pages which may not be touched, so that a stray access ends the process."""

import ctypes
import mmap
import os

import numpy as np

# Which of an array's ends touches its guard. The other has less than a page to spare.
ENDS = ("front", "back")
IS_AVAILABLE = os.name == "posix"
# More than a page, since a stray access may be a whole row or plane away.
_GUARD_BYTES = 16 << 20
_NO_ACCESS = 0


def guarded_empty(shape, dtype, end):
    """A dense array whose bytes are all ones, which is a NaN in every float type."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    for guard in (whole, whole[_GUARD_BYTES + room :]):
        if protect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(_GUARD_BYTES), _NO_ACCESS):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    whole[_GUARD_BYTES : _GUARD_BYTES + room] = 0xFF
    start = _GUARD_BYTES + {"front": 0, "back": room - nbytes}[end]
    return whole[start : start + nbytes].view(dtype).reshape(shape)


def guarded(array, end):
    """A copy with the same strides, whose lowest ("front") or highest ("back") byte is the last that may be used."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if array.size]
    low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
    memory = guarded_empty(high - low + array.itemsize * bool(array.size), np.uint8, end)
    copy = np.ndarray(array.shape, array.dtype, memory, -low, array.strides)
    copy[...] = array
    return copy
