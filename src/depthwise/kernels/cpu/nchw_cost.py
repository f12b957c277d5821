"""Estimates the cycles of the `rows` and `planes` schedules, which compete and so are fitted together."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from depthwise.ir import ceil_div
from depthwise.kernels.cpu.channels_cost import L2_REACH
from depthwise.kernels.cpu.tiles import CACHE_LINE, L1_BYTES, Walk, generous_outputs, inputs_loaded
from depthwise.target import CpuTarget

if TYPE_CHECKING:
    from depthwise.kernels.cpu.planes import CpuPlanes
    from depthwise.kernels.cpu.rows import CpuRows

# What a staged strip should take of the L1 cache, which also sees the input and output go by.
STRIP_BYTES = 12288


@dataclass(frozen=True)
class Rates:
    """Holds the cycles for each thing that the costs count, as fitted by `benchmarks/fit.py`."""

    load: float = 0.783
    latency: float = 4.55
    # Of `rows`.
    straddle: float = 0.393
    column: float = 0.107
    test: float = 0.45
    narrowing: float = 5.56
    tile: float = 0.814
    store: float = 3.9
    partial_store: float = 0.0594
    staged: float = 1.5
    staged_row: float = 0.319
    strip: float = 17.6
    crowding: float = 0.123
    segment: float = 1.75
    # What run-time sizes add.
    generic_strip: float = 114.0
    generic_row: float = 50.0
    generic_tile: float = 2.12
    # Of `planes`.
    product: float = 1.04
    row: float = 0.0625
    plane_tile: float = 0.22
    transpose_in: float = 2.89
    transpose_out: float = 10.2
    transpose_weight: float = 4.89
    miss: float = 0.0177
    spill: float = 0.0609
    streams: float = 1.37
    generic_test: float = 1
    generic_move: float = 1.2


_AVX512_RATES = Rates(
    load=0.913,
    latency=2.69,
    straddle=0.162,
    column=0.109,
    test=0.552,
    narrowing=5.56,
    tile=0.893,
    store=5.43,
    partial_store=0.0487,
    staged=2.05,
    staged_row=0.546,
    strip=3.09,
    crowding=0.0499,
    segment=0.703,
    generic_strip=8.58,
    generic_row=20.9,
    generic_tile=1.99,
    product=0.765,
    row=0.0655,
    plane_tile=0.214,
    transpose_in=5.67,
    transpose_out=17.7,
    transpose_weight=18.8,
    miss=0.0244,
    spill=0.0745,
    streams=0.619,
    generic_test=2.21,
    generic_move=1.21,
)


def rates_for(target: CpuTarget) -> Rates:
    return _AVX512_RATES if target.vector_bytes == 64 else Rates()


def _tap_cycles(products: float, loads: float, chain: float, rates: Rates) -> float:
    """Estimate the cycles of some multiply-adds, of which `chain` must follow one another."""
    busy = (max(products, loads) + rates.load * loads) / 2
    return max(busy, chain * rates.latency)


def _far_lines(recipe: "CpuRows | CpuPlanes") -> float:
    """Count the cache lines that are moved, weighed by how far from the core they lie."""
    moved = recipe.problem.bytes_per_image
    return moved / CACHE_LINE * min(moved / L2_REACH, 1)


def rows_cycles(recipe: "CpuRows", rates: Rates) -> float:
    problem, rows, cols, walk = recipe.problem, recipe.problem.rows, recipe.problem.cols, recipe.walk
    # Tiles of a fixed size leave out the rows in the padding, and those beyond the plane.
    fill = rows.products_inside() * rows.spread / (walk.tiles * recipe.rows * rows.taps) if rows.size else 1
    products = fill * recipe.rows * recipe.vectors * rows.taps / rows.spread
    inputs = recipe.vectors * min(inputs_loaded(rows, recipe.rows, recipe.taps_at_once), fill * recipe.rows * rows.taps)
    # Unaligned vectors cross cache lines, and then take two loads.
    loads = inputs * (1 + rates.straddle * recipe.target.vector_bytes / CACHE_LINE) + rows.taps
    chain = rows.products_inside() / rows.nominal_outputs if rows.size else rows.taps / rows.spread
    column_cycles = _tap_cycles(products, loads, chain / cols.spread, rates) + rates.column * (not recipe.is_unrolled)
    if rows.size and not walk.is_specialised:  # a tile at an edge tests each row's place
        column_cycles += rates.test * walk.edges / walk.tiles * inputs / recipe.vectors
    across = Walk(cols, recipe.columns * cols.spread, 0).expected_tiles
    reach = ceil_div((cols.nominal_size + recipe.columns * cols.stride) * cols.spread, cols.dilation)
    tile_cycles = problem.depth.mean_taps * min(cols.taps, reach) * column_cycles + rates.tile
    tile_cycles += recipe.sums * (rates.store + rates.narrowing * (problem.itemsize < 4))
    if cols.nominal_outputs < recipe.columns * cols.spread:
        tile_cycles += rates.partial_store * recipe.rows * (cols.nominal_outputs % recipe.lanes).bit_count()
    compute = problem.multiplier * walk.expected_tiles * across * tile_cycles
    strips: float = ceil_div(walk.tiles, recipe.strip) * math.ceil(across / recipe.segment)
    # With run-time sizes, a strip has room for more than a typical plane fills, and takes longer to begin.
    filled, beginning = 1.0, rates.strip
    if rows.size is None:
        strips = max(1, generous_outputs(rows) / (recipe.strip * recipe.rows)) * max(1, 1.5 * across / recipe.segment)
        filled = min(1, walk.expected_tiles / recipe.strip) * min(1, across / recipe.segment)
        beginning += rates.generic_strip
        compute += problem.multiplier * walk.expected_tiles * (rates.generic_row + across * rates.generic_tile)
    staged = (
        rates.staged + problem.prologue_cost / 2
    ) * recipe.plane_size / recipe.lanes + rates.staged_row * recipe.staged_rows
    staging = strips * (filled * staged + beginning / recipe.planes)
    crowding = 1 + rates.crowding * max(0, filled**0.5 * recipe.bytes / STRIP_BYTES - 1) ** 0.5
    scatter = rates.segment * _far_lines(recipe) * (recipe.segment < across and rows.size is not None)
    compute, staging = compute * problem.depth.nominal_outputs, staging * problem.depth.nominal_size
    return float(problem.channels * (compute + staging) * crowding * (0.99 if recipe.prefetch else 1) + scatter)


def planes_cycles(recipe: "CpuPlanes", rates: Rates) -> float:
    problem, rows, cols, walk = recipe.problem, recipe.problem.rows, recipe.problem.cols, recipe.walk
    products, chain = cols.products_inside() / walk.tiles, cols.products_inside() / cols.nominal_outputs
    if recipe.segment:  # a tile is as wide at the edge, though it skips the padding
        products = recipe.columns * chain
    reaching = min(cols.taps, cols.nominal_size + recipe.columns)
    once = cols.nominal_size * ceil_div(reaching, recipe.taps_at_once)
    places = min(inputs_loaded(cols, recipe.columns, recipe.taps_at_once), once, products)
    loads = places + min(reaching, products)
    row_cycles = _tap_cycles(rates.product * products * recipe.registers, loads * recipe.registers, chain, rates)
    tests = 0 if walk.is_specialised else places * walk.edges / walk.tiles
    row_cycles += rates.row + tests * (rates.generic_test if recipe.segment else 1)
    # Between two uses of a line, a window's rows of input and all the weights go by.
    vector_bytes = recipe.lanes * recipe.itemsize
    window = min(rows.taps, rows.nominal_size) * (cols.nominal_size + cols.taps) * vector_bytes
    row_cycles += rates.miss * loads * recipe.registers * (1 - 1 / (1 + (window / L1_BYTES) ** 2))
    strips, segments = ceil_div(rows.nominal_outputs, recipe.strip), ceil_div(cols.nominal_outputs, recipe.width)
    height = min(recipe.strip, rows.nominal_outputs)
    inputs = segments * math.prod(map(min, recipe.staged_size, (rows.nominal_size, cols.nominal_size)))
    outputs = height * cols.nominal_outputs
    per_row = walk.expected_tiles * (rows.mean_taps * row_cycles + rates.plane_tile)
    moves = (rates.transpose_in + problem.prologue_cost / 2) * inputs + rates.transpose_out * outputs
    held = ((inputs + outputs) / segments + problem.taps) * vector_bytes
    moves += rates.spill * (inputs + outputs) * (1 - 1 / (1 + (held / L1_BYTES) ** 2))
    cycles = strips * (height * per_row + moves * recipe.registers * (rates.generic_move if recipe.segment else 1))
    cycles += rates.transpose_weight * problem.taps * recipe.registers
    return ceil_div(problem.filters, recipe.lanes) * cycles + rates.streams * _far_lines(recipe)
