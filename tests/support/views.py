"""Views into a larger buffer on any device, whose surroundings must stay as they were."""

from dataclasses import replace

import numpy as np

import depthwise as dw

_MARGIN = 64


class View:
    """`values` inside a buffer of `filler`, moved by `shift` elements, with `spare` more along `axis`."""

    def __init__(self, values, device, filler, shift=0, axis=0, spare=0):
        wider = list(values.shape)
        wider[axis] += spare
        self._wider, self._start = wider, _MARGIN + shift
        self._slices = (slice(None),) * (axis % values.ndim) + (slice(spare // 2, spare // 2 + values.shape[axis]),)
        self._initial = np.full(self._start + np.prod(wider) + _MARGIN, filler, values.dtype)
        inside = self._inside(self._initial)
        inside[...] = values
        self._buffer = dw.to_device(self._initial, device)
        whole, skipped = self._buffer._tensor, inside.ctypes.data - self._initial.ctypes.data
        moved = replace(whole, address=whole.runtime.advance(whole.address, skipped), owner=whole)
        self.array = dw.DeviceArray(moved.viewed(inside.shape, inside.strides))

    def _inside(self, flat):
        return flat[self._start : -_MARGIN].reshape(self._wider)[self._slices]

    def read(self):
        flat = self._buffer.numpy()
        values = self._inside(flat).copy()
        self._inside(flat)[...] = self._inside(self._initial)
        is_intact = flat.tobytes() == self._initial.tobytes()
        assert is_intact, "memory outside the view was written"
        return values
