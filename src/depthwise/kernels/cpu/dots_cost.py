"""Estimates the cycles of the `dots` schedule: those that sum its tiles, and those that stage its rows."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from depthwise.ir import ceil_div
from depthwise.kernels.cpu.channels_cost import L2_REACH
from depthwise.kernels.cpu.tiles import CACHE_LINE
from depthwise.target import CpuTarget

if TYPE_CHECKING:
    from depthwise.kernels.cpu.dots import CpuDots

# What the ring of staged rows should take of the L1 cache.
RING_BYTES = 24576


@dataclass(frozen=True)
class Rates:
    """Holds the cycles for each thing that the cost counts, as fitted by `benchmarks/fit.py`."""

    dot: float = 0.384
    requantize: float = 5
    pack: float = 0.513
    load: float = 0.0993
    spill: float = 1.84
    tile: float = 0.682
    loop: float = 0.819
    row: float = 7.96
    crowding: float = 0.0715
    ring: float = 1.27  # the share of `RING_BYTES` from which it crowds the L1 cache
    stage: float = 2.99  # a register of one slot
    stage_vector: float = 0.17
    slot: float = 0.317
    staged_row: float = 5.41
    miss: float = 0.133
    far_miss: float = 0.106
    prefetched_miss: float = 0.734
    prefetch: float = 0.282
    far: float = 0.149  # for each line from beyond the L2 cache, unless it is prefetched
    far_row: float = 20  # for each short run of such lines, which the processor's own prefetching misses
    idle: float = 0.468  # the items' worth of time for which a thread waits at the end


_AVX512_RATES = Rates(
    dot=0.353,
    requantize=3.76,
    pack=1.75,
    load=0.0124,
    spill=0.0544,
    tile=0.156,
    loop=3.18,
    row=0.154,
    crowding=1.2,
    ring=6.34,
    stage=3.82,
    stage_vector=0.0661,
    slot=0.00745,
    staged_row=0.134,
    miss=0.00244,
    far_miss=0.00215,
    prefetched_miss=0.00249,
    prefetch=0.929,
    far=0.0389,
    far_row=8.58,
    idle=0.326,
)


def rates_for(target: CpuTarget) -> Rates:
    return _AVX512_RATES if target.vector_bytes == 64 else Rates()


def _tile_cycles(recipe: "CpuDots", columns: int, rates: Rates) -> float:
    target, taps, groups = recipe.target, recipe.problem.rows.taps, recipe.groups
    registers = ceil_div(4 * recipe.lanes, target.integer_bytes)
    live = recipe.columns + min(groups, 2) * recipe.sharers + 1
    spilled = max(0, live * registers + 2 - target.registers) / registers
    dots = taps * groups * columns
    inputs = len({recipe.slot(column, group) for column in range(columns) for group in range(groups)})
    loads = taps * (inputs + groups * recipe.sharers * 2 + rates.spill * spilled) + 6
    is_fused = recipe.depth != 2 or target.quad_input is not None
    arithmetic = dots * (2 - is_fused) * rates.dot + columns * (rates.requantize + rates.pack / registers)
    looping = 0 if recipe.unroll or taps == 1 else taps * rates.loop
    return registers * (max(arithmetic, dots / 2, loads / 2) + loads * rates.load) + rates.tile + looping


def cycles(recipe: "CpuDots", rates: Rates) -> float:
    problem, rows, cols = recipe.problem, recipe.problem.rows, recipe.problem.cols
    segments, blocks = ceil_div(cols.nominal_outputs, recipe.width), ceil_div(recipe.vectors, recipe.block)
    tiles: float
    if cols.outputs is None:  # half a tile is left over on average, for the narrowest tiles
        tiles = cols.typical / recipe.columns - 0.5
        left_over = recipe.columns / 2 / recipe.sharers * _tile_cycles(recipe, recipe.sharers, rates)
    else:
        tiles, narrow = divmod(cols.outputs, recipe.columns)
        left_over = narrow and _tile_cycles(recipe, narrow, rates)
    row = tiles * _tile_cycles(recipe, recipe.columns, rates) + left_over
    summing = rows.nominal_outputs * (row + rates.row * segments / recipe.block)
    crowding = 1 + rates.crowding * max(0, math.log2(recipe.ring_bytes / (rates.ring * RING_BYTES)))

    phase, strips = recipe.phases.first, recipe.strips(rows.nominal_outputs)
    staged = strips * min(phase.reach(recipe.strip), phase.nominal_size) * segments
    # What a pixel's block leaves of a cache line, and of a longer run, is fetched again for the next block.
    run = recipe.block * recipe.lanes
    misses = 0 if run >= problem.filters else (CACHE_LINE / min(run, CACHE_LINE) + 1) / recipe.block
    is_far = problem.bytes_per_image > L2_REACH // 2
    miss = rates.prefetched_miss if recipe.prefetch else rates.miss + rates.far_miss * is_far
    registers = ceil_div(4 * recipe.lanes, recipe.target.integer_bytes)
    slot = registers * rates.stage + rates.stage_vector + rates.slot / recipe.block + recipe.step * misses * miss
    slot += rates.prefetch if recipe.prefetch else rates.far * is_far * recipe.step * recipe.lanes / CACHE_LINE
    staging = staged * (recipe.slots * slot + rates.staged_row / recipe.block + rates.far_row * is_far * (segments > 1))
    total = recipe.vectors * summing * crowding + blocks * recipe.block * staging
    return total * (1 + rates.idle / (blocks * strips * segments))
