"""Estimates the cycles of the `channels` schedule: first its arithmetic, and then what the caches add."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from depthwise import dtypes
from depthwise.ir import ceil_div
from depthwise.kernels.cpu.tiles import CACHE_LINE, L1_BYTES, Phases, blended, inputs_loaded
from depthwise.target import CpuTarget

if TYPE_CHECKING:
    from depthwise.kernels.cpu.channels import CpuChannels

_PAGE = 4096
# Tensors of this size in all no longer gain from the L2 cache.
L2_REACH = 2**21
_CYCLES_PER_TEST = 0.8


@dataclass(frozen=True)
class Rates:
    """Holds the cycles for each thing that the cost counts, as fitted by `benchmarks/fit.py`."""

    load: float = 0.746
    latency: float = 2.04  # of one tap's multiply-adds, which follow the last tap's
    blend: float = 2.37  # the norm that combines throughput and latency
    row: float = 0.435
    shared_row: float = 0.0103
    overhang: float = 0.357
    tile: float = 0.0549
    block: float = 7.47
    miss: float = 1.8
    crowding: float = 0.319  # how much fuller the L1 cache is than the data alone would make it
    conflict: float = 4.04
    weight_conflict: float = 0.552
    store_conflict: float = 0.744
    sets: float = 0.323
    copy: float = 1.36
    copy_vector: float = 2.99
    copy_weight: float = 2.2
    stream: float = 0.156
    tall: float = 0.579  # exponents: of the new input rows in a tile, and of its pixels' distance
    apart: float = 0.0285
    run: float = 1.99
    page: float = 0.303
    straddle: float = 0  # of an input that is not staged, and so may lie across two cache lines
    far_input: float = 0  # for each line that a tile reads, if the tensors have left the L2 cache
    slice: float = 0  # the same for a volume's lines, which come back only at the next output slice
    halo: float = 0  # for the lines that a strip copies from far
    ring: float = 8  # the same for a volume's, once they come from main memory
    parted: float = 0  # for each output line, where threads take different channels and fetch each other's lines
    idle: float = 0  # the items' worth of time for which a thread waits at the end
    odd: float = 0  # and more, where two threads cannot have as many items each
    lone_line: float = 0  # for each line of input or output that is fetched without its neighbour
    restaged: float = 0  # the further times that the weights are staged, if every thread needs them all


_AVX512_RATES = Rates(
    load=0.48,
    latency=0.867,
    blend=1.18,
    row=2.8,
    shared_row=0.00866,
    overhang=0.202,
    tile=0.047,
    block=12,
    miss=0.731,
    crowding=0.855,
    conflict=0.76,
    weight_conflict=0.194,
    store_conflict=5.55,
    sets=0.392,
    copy=4.75,
    copy_vector=0.259,
    copy_weight=0.21,
    stream=0.0352,
    tall=0.298,
    apart=0.0286,
    run=1.04,
    page=0.0668,
    straddle=0.561,
    far_input=0.246,
    slice=0.227,
    halo=4.46,
    ring=1.8,
    parted=0.2,
    idle=0.046,
    odd=0.11,
    lone_line=0.233,
    restaged=0.208,
)


def rates_for(target: CpuTarget) -> Rates:
    return _AVX512_RATES if target.vector_bytes == 64 else Rates()


def cycles(recipe: "CpuChannels", rates: Rates) -> float:
    problem, rows, cols = recipe.problem, recipe.problem.rows, recipe.phases.first
    walk = recipe.walk(cols)
    across = walk.expected_tiles * recipe.phases.count
    width = ceil_div(recipe.vector_bytes, recipe.target.vector_bytes)
    inputs = inputs_loaded(cols, recipe.columns, recipe.taps_at_once)
    met = cols.taps / cols.spread
    gather = 1 if problem.weight_order == "taps" else recipe.lanes / width
    is_raw = problem.weight_order == "taps" and problem.weight_dtype == dtypes.accumulator(problem.dtype)
    # The share of a filter row's inputs that the tile's other rows have not loaded.
    down = Phases(rows, is_split=True).first
    share = min(1, down.reach(recipe.rows) / (recipe.rows * rows.taps))
    loads = share * inputs + cols.taps * (1 if recipe.stage_weights or is_raw else 2 * gather)
    loads += 0 if recipe.strip else rates.straddle * share * inputs
    conversions = (problem.itemsize <= 2) + (problem.multiplier > 1) + problem.prologue_cost
    # On Arm, a conversion holds one of the two vector units for two cycles, and delays the multiply-adds behind it.
    is_slow = problem.dtype == "float16" and recipe.target.architecture == "aarch64"
    # The last tile of a row is only as wide as it needs to be, but waits for its sums just as long.
    fill = problem.cols.nominal_outputs / (across * recipe.columns)
    products = recipe.columns * met + (0 if recipe.strip else share * inputs * (conversions + 2 * is_slow))
    products *= 2 if problem.scaling else 1  # integers have no fused multiply-add
    busy = fill * width * (max(products, loads) + rates.load * loads) / 2
    if cols.outputs is None:  # a tile at an edge tests each input's place
        busy += min(1, (2 + cols.span / recipe.columns) / walk.expected_tiles) * share * inputs * _CYCLES_PER_TEST
    row_cycles = blended(busy, met * rates.latency * share, rates.blend) + _miss_cycles(recipe, inputs, share, rates)
    row_cycles += rates.row if recipe.rows == 1 else rates.shared_row * share * met
    beyond = -down.nominal_outputs % recipe.rows if down.outputs else (recipe.rows - 1) / 2
    row_cycles *= 1 + rates.overhang * beyond / down.nominal_outputs
    slices = problem.depth.nominal_outputs
    tiles, row_cycles = recipe.vectors * across * slices, row_cycles * problem.depth.mean_taps
    cycles = tiles * (rows.products_inside() * row_cycles + rows.nominal_outputs * rates.tile / recipe.rows)
    cycles += tiles * rows.nominal_outputs * recipe.columns * (problem.fan_in - 1 + 5 * bool(problem.scaling)) * width

    moved = problem.bytes_per_image
    far, lines = moved / (moved + L2_REACH), recipe.lanes * problem.itemsize / CACHE_LINE
    if not recipe.strip:
        read = tiles * rows.products_inside() * problem.depth.mean_taps * fill * share * inputs * lines
        cycles += read * far * (rates.slice if problem.is_volume else rates.far_input)
    blocks = ceil_div(recipe.vectors, recipe.block)
    if lines <= 1 and blocks > 1 and not recipe.strip:
        cycles += rates.lone_line * moved / CACHE_LINE
    cycles += blocks * slices * rows.nominal_outputs * rates.block * across / recipe.rows
    # The items of work for one block in one slice.
    items = recipe.strips(rows.nominal_outputs) * ceil_div(walk.tiles, recipe.segment_tiles)
    stagings = recipe.bands(rows.nominal_outputs)[0] * recipe.slabs(slices)[0] if blocks > 1 else 1 + rates.restaged
    if recipe.has_ring:
        stagings = items
    cycles += stagings * recipe.stage_weights * recipe.vectors * problem.taps * width * gather * rates.copy_weight
    if recipe.strip:
        staged = math.prod(map(min, recipe.staged_size, (rows.nominal_size, cols.nominal_size)))
        staged *= min(problem.depth.nominal_size, slices * problem.depth.taps)
        copying = width * (rates.copy + conversions) + rates.copy_vector + rates.halo * far * lines
        copying += rates.ring * recipe.has_ring * lines * moved / (moved + 4 * L2_REACH)
        cycles += recipe.vectors * items * staged * copying
    # Hardware prefetchers follow a few streams at once, and only within a page.
    streams = recipe.columns * cols.stride * min(recipe.phases.count, 2) * (recipe.rows * rows.stride) ** rates.tall
    scatter = rates.stream * streams * min(1, problem.x_pitch * problem.itemsize / _PAGE) ** rates.apart
    if blocks > 1:
        per_run = rates.run + rates.page * min(1, problem.x_pitch * problem.itemsize / _PAGE)
        scatter += per_run * CACHE_LINE / (recipe.block * recipe.lanes * problem.itemsize)
    distance = moved / L2_REACH
    cycles += moved / CACHE_LINE * scatter * min(distance, math.sqrt(distance), 3)
    if blocks > 1 and not problem.is_volume:
        cycles += rates.parted * problem.outputs_per_image * problem.itemsize / CACHE_LINE
    items *= blocks * slices
    return float(cycles * (1 + (rates.idle + rates.odd * (items % 2)) / items))


def _miss_cycles(recipe: "CpuChannels", inputs: int, share: float, rates: Rates) -> float:
    """Estimate the cycles that one vector's filter row loses to lines that have left the L1 cache."""
    problem, rows, cols = recipe.problem, recipe.problem.rows, recipe.phases.first
    places, height = min(inputs, cols.reach(recipe.columns), cols.nominal_size), min(rows.taps, rows.nominal_size)
    height *= min(problem.depth.taps, problem.depth.nominal_size)
    window = height * min(problem.cols.nominal_size, recipe.segment_tiles * recipe.columns * recipe.phases.count)
    nbytes = recipe.vector_bytes if recipe.strip else recipe.lanes * problem.itemsize
    # Between two uses of a line, the block's whole window of input and all its weights go by.
    crowd = recipe.block * (window * nbytes + height * cols.taps * recipe.vector_bytes) / L1_BYTES
    evicted = 1 - 1 / (1 + (crowd * rates.crowding) ** 2)
    missed = share * places * nbytes + cols.taps * recipe.vector_bytes / recipe.rows
    cycles = evicted * rates.miss * missed / CACHE_LINE

    def conflicts(lines: float, pitch: int) -> float:
        # Lines a power of two apart compete for a few of the cache's sets.
        room = L1_BYTES // max(CACHE_LINE, math.gcd(pitch * problem.itemsize, _PAGE))
        return (1 - 1 / (1 + (rates.sets * lines / room) ** 2)) * ceil_div(nbytes, CACHE_LINE)

    stored = recipe.rows * recipe.columns
    lines = (0 if recipe.strip else places * height * recipe.rows * share) + stored
    weights = 0 if recipe.stage_weights else cols.taps * height
    if not recipe.strip:
        crowded = conflicts(lines + weights, problem.x_pitch * recipe.phases.count)
        cycles += rates.conflict * share * min(inputs, cols.nominal_size) * crowded
    if weights:
        cycles += rates.weight_conflict * cols.taps * conflicts(lines + weights, problem.out_channels)
    crowded = conflicts(lines + weights, problem.y_pitch * recipe.phases.count)
    return cycles + rates.store_conflict * recipe.columns / height * crowded
