"""The ways in which `banded` serves filters that are too large to keep in registers."""

from dataclasses import replace

import pytest
import trials
from cases import Case
from direct_calls import Call, with_run_time_sizes

import depthwise as dw
from depthwise import runtimes
from depthwise.selection import heuristics

LAYER = Case((20, 24), 8, (17, 13), padding=((8, 8), (6, 6)), batch=5, dtype="bfloat16")
pytestmark = pytest.mark.parametrize("device", ["simulated", "cuda"], indirect=True)


def _banded(device, problem, **options):
    target = runtimes.get(device).target
    trials.skip_without_tensor_cores(target, "banded")
    tile = {"channels": 8, "images": 1, "rows": 20, "blocks": 3, "warps": 4}
    return heuristics.choose(problem, target, dw.Schedule("banded", **tile | options))


@pytest.mark.parametrize("taps", [17, 18])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_filter_rows_are_multiplied_two_at_a_time(device, layout, taps):
    call = Call(replace(LAYER, layout=layout, taps=(taps, 13)))
    recipe = _banded(device, call.problem)
    assert recipe.pairs_rows
    call.verify(recipe, device)


@pytest.mark.parametrize(("streams", "images"), [(1, 1), (2, 1), (2, 2), (9, 1)])
@pytest.mark.parametrize("is_generic", [False, True])
def test_groups_share_out_a_batch_that_they_do_not_divide(device, streams, images, is_generic):
    call = Call(LAYER)
    problem = with_run_time_sizes(call.problem) if is_generic else call.problem
    call.verify(_banded(device, problem, streams=streams, images=images, warps=8), device)


def test_streams_are_refused_where_planes_are_copied_as_they_lie(device):
    with pytest.raises(dw.ArgumentError, match="streams is for NHWC"):
        _banded(device, Call(replace(LAYER, layout="NCHW")).problem, streams=2)
