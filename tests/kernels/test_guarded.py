"""The guard pages themselves."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from guarded import ENDS, IS_AVAILABLE, guarded

from depthwise import dtypes

pytestmark = pytest.mark.skipif(not IS_AVAILABLE, reason="it needs mprotect")


@pytest.mark.parametrize("end", ENDS)
def test_a_copy_has_the_values_and_the_strides(end):
    whole = np.arange(60).reshape(3, 4, 5).astype(dtypes.NUMPY["bfloat16"])
    for array in (whole, whole.T, whole[::-1, :, 1:3], whole[:0]):
        copy = guarded(array, end)
        assert np.array_equal(copy, array) and copy.strides == array.strides and not np.shares_memory(copy, whole)


@pytest.mark.parametrize(("end", "inside", "outside"), [("front", 0, -1), ("back", 27, 28)])
def test_the_first_byte_outside_is_a_fault(end, inside, outside):
    code = f"""if True:
        import ctypes, numpy, guarded
        array = guarded.guarded(numpy.zeros((2, 5), numpy.float32)[:, :2], {end!r})
        for offset in ({inside}, {outside}):
            print(ctypes.string_at(array.ctypes.data + offset, 1)[0], flush=True)
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "support", capture_output=True, text=True
    )
    assert done.stdout == "0\n" and -done.returncode in (signal.SIGSEGV, signal.SIGBUS)
