"""Large results on the CPU lie in huge pages, whoever allocated them."""

import mmap
import re
from pathlib import Path

import numpy as np
import pytest

import depthwise as dw

HUGE_PAGE = 2 << 20


def _advised_ranges():
    found = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return [range(int(start, 16), int(stop, 16)) for start, stop, flags in found if "hg" in flags.split()]


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages")
@pytest.mark.parametrize(("rows", "is_advised"), [(1025, True), (255, False)])
def test_only_the_inside_of_a_large_result_is_advised(rows, is_advised):
    x = np.ones((1, rows, 1024, 8), np.float32)
    block = mmap.mmap(-1, x.nbytes + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    y = np.ndarray(x.shape, np.float32, block, HUGE_PAGE + 64)
    dw.conv2d(x, np.full((1, 1, 8), 3, np.float32), out=y)
    assert (y == 3).all()
    first, last = y.ctypes.data, y.ctypes.data + y.nbytes
    advised = [
        any(address in each for each in _advised_ranges())
        for address in (first - 1, first + HUGE_PAGE, last - HUGE_PAGE, last)
    ]
    assert advised == [False, is_advised, is_advised, False]
