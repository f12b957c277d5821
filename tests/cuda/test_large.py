"""Sizes at which 16-bit grid axes and 32-bit offsets give out."""

import math
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import LAYOUTS, Case, on_host

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.selection import heuristics

pytestmark = pytest.mark.usefixtures("cuda")

# Each has a little over 2^32 elements.
HUGE = [
    Case((56, 56), 128, batch=10_800),
    Case((56, 56), 128, batch=10_800, layout="NCHW"),
    Case((8200, 8200), 64, batch=1),
    Case((8200, 8200), 64, batch=1, layout="NCHW"),
    Case((65_600, 65_600), 1, batch=1, layout="NCHW"),
    Case((1, 2**26 + 1000), 64, (1, 3), batch=1, layout="NLC"),
    Case((1, 2**32 + 1000), 1, (1, 3), batch=1, layout="NCL"),
]
_PIECE = 2**28
_REACH = 5


def _plans(case, w, bias, device):
    """One plan for each schedule that can run the case."""
    offered = heuristics.candidates(trials.layer_of(case).problem, runtimes.get(device).target)
    names = sorted({recipe.name for recipe in offered})
    return [case.plan(case.shape, w, bias, device=device, schedule=name) for name in names]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("batch", "channels"), [(1, 65_536), (1, 65_537), (65_536, 1), (65_537, 3)])
def test_many_channels_or_images(cuda, layout, batch, channels):
    case = Case((4, 5), channels, batch=batch, layout=layout, dtype="float16")
    x, w, bias = case.operands()
    expected, given = case.expected(x, w, bias), dw.to_device(x, cuda)
    for plan in _plans(case, w, bias, cuda):
        case.check(plan(given, out=dw.to_device(case.blank(x.shape), cuda)), expected, plan.schedule)


def _error_around(offset, case, x, w, bias, y):
    """The error ratio of the pixels near one element. The image is cut, so the cut's border is left out."""
    where = dict(zip(case.layout, map(int, np.unravel_index(offset, case.shape)), strict=True))
    cut, inner = [], []
    for axis, size in zip(case.layout, case.shape, strict=True):
        if axis in "NC":
            cut.append(slice(where["N"], where["N"] + 1) if axis == "N" else slice(None))
            inner.append(slice(None))
        else:
            start, stop = max(0, where[axis] - _REACH), min(size, where[axis] + _REACH)
            cut.append(slice(start, stop))
            inner.append(slice(1 if start else 0, -1 if stop < size else None))
    expected = case.expected(on_host(x[tuple(cut)]), w, bias)[tuple(inner)]
    return reference.error_ratio(on_host(y[tuple(cut)])[tuple(inner)], expected, case.dtype, math.prod(case.taps))


def test_offsets_past_32_bits(cuda):
    """One test with one pair of buffers, 18 GB, so that parallel workers cannot multiply the memory."""
    torch = pytest.importorskip("torch")
    most = max(math.prod(case.shape) for case in HUGE)
    if torch.cuda.mem_get_info()[0] < 4 * most + 2**31:
        pytest.skip("it needs 20 GB of free GPU memory")
    source, result = (torch.empty(most, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    torch.manual_seed(0)
    for piece in source.split(_PIECE):
        piece.normal_()
    wrong = []
    for case in (replace(each, dtype="bfloat16") for each in HUGE):
        count, (_, w, bias) = math.prod(case.shape), replace(case, size=(3, 3), batch=1).operands()
        x, y, pieces = source[:count].view(case.shape), result[:count].view(case.shape), result[:count].split(_PIECE)
        offsets = [0, count - 1, *(2**bits + step for bits in (30, 31, 32) for step in (-1, 0)), count * 4 // 5]
        for plan in _plans(case, w, bias, cuda):
            for piece in pieces:
                piece.fill_(torch.nan)
            plan(x, out=y)
            errors = [_error_around(offset, case, x, w, bias, y) for offset in offsets]
            if max(errors) > 1 or any(piece.isnan().any() for piece in pieces):
                wrong.append((case.layout, case.shape, plan.schedule, errors))
    del source, result, x, y, piece, pieces
    torch.cuda.empty_cache()
    assert not wrong
