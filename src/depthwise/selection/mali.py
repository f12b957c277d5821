"""Tiles for Mali GPUs, which start from those of Arm Compute Library v52.3 and are then made legal."""

from dataclasses import replace

from depthwise.kernels.common.textures import TEXEL, image_obstacle
from depthwise.kernels.gpu.registers import GpuRegisters
from depthwise.problem.layer import Problem
from depthwise.target import GpuTarget, Target, TileAdvice


def choose(problem: Problem, target: Target) -> GpuRegisters | None:
    """Return the table's recipe, or None where the table does not apply."""
    if not isinstance(target, GpuTarget) or not target.advice:
        return None
    if problem.layout != "NHWC" or problem.task != "output" or not problem.is_plain or problem.is_volume:
        return None
    has_image = _wants_image(problem, target.advice) and not image_obstacle(problem, target, "weights")
    lanes = _lanes(problem, has_image)
    across = problem.out_channels // lanes
    # The table's group is (across, 4, 4) or (8, 4, 2); ours has the same two parts, channels and places.
    widest, places = (across, 16) if across < 32 else (8, 8)
    span = max(span for span in range(1, min(widest, target.max_group) + 1) if across % span == 0)
    group = span * min(places * widest // span, target.max_group // span)
    columns = min(_columns(problem, target.advice), problem.cols.nominal_outputs)
    tabled = GpuRegisters(problem, target, lanes, 1, columns, span, group, unroll=1, weight_image=int(has_image))
    legal = (each for each in (tabled, replace(tabled, unroll=0)) if each.invalid_reason() is None)
    return next((each for each in legal if not each.builds_slowly), None)


def _wants_image(problem: Problem, advice: TileAdvice) -> bool:
    is_whole = problem.multiplier == 1 or problem.multiplier % TEXEL == 0
    return advice.weight_images and not problem.scaling and problem.taps > 1 and is_whole


def _lanes(problem: Problem, has_image: bool) -> int:
    if problem.multiplier > 1:
        most, count = 1 if problem.scaling else 4, problem.multiplier
    else:
        most, count = 8 if problem.itemsize == 2 and not has_image else 4, problem.channels
    return next(lanes for lanes in (8, 4, 2, 1) if lanes <= most and count % lanes == 0)


def _columns(problem: Problem, advice: TileAdvice) -> int:
    cols = problem.cols
    if cols.stride > 1 or cols.dilation > 1:
        return 1
    if problem.scaling:
        return 2 if problem.multiplier == 1 else 1
    if cols.taps == 1 or cols.taps >= 9:
        return 1
    if problem.itemsize > 2:
        return 2
    return advice.half_columns or (5 if cols.nominal_size % 5 == 0 else 4)
