"""CPU: register tiles of pixels × vectors of filters, each input broadcast against a packed panel of weights.

    block of pixels -> stage its input -> panel of filters -> tile of pixels -> terms

A block is a run of pixels, or under a larger filter a part of one output row. Its input is staged in the type that
the instruction takes, with the padding filled in; pointwise float32 input is read where it lies.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from depthwise import dtypes
from depthwise.dtypes import ITEMSIZE, DType, HostArray
from depthwise.ir import Int, Kernel, ceil_div
from depthwise.kernels.cpu.neon_requantization import takes_shifted_sums
from depthwise.kernels.network.cpu_dense_writer import CpuDenseWriter
from depthwise.kernels.network.dense import Dense, DenseLayer
from depthwise.problem.folding import HEADROOM, Folded, Row
from depthwise.target import CpuTarget

# A block's input and output should stay in the L1 cache while every panel passes over them.
_BLOCK_BYTES = 20 * 1024
# Unless the weights are so many that fetching them again for each block would cost more.
_CACHED_WEIGHTS = 128 * 1024
_LARGE_BLOCK_BYTES = 128 * 1024
MOST_PIXELS = 12  # in a tile


@dataclass(frozen=True)
class CpuDense(Dense[CpuTarget]):
    tile: int  # pixels in a tile: no more than a call, or an output row, has
    vectors: int  # of filters, in a panel
    block: int  # tiles

    name = "dense"

    @staticmethod
    def chosen(target: CpuTarget, layer: DenseLayer, count: int, fewest: int | None = None) -> "CpuDense":
        """`fewest` is the least `count` that it will be called with, if that is another."""
        line = count if layer.is_pointwise else layer.cols.nominal_outputs
        best = min(CpuDense._candidates(target, layer, fewest or line), key=lambda each: each._cycles_per_line(line))
        staged = ITEMSIZE[best.staged_dtype]
        inputs = layer.rows.taps * layer.cols.stride * layer.channels * staged
        if layer.terms * layer.filters * ITEMSIZE[best.weight_dtype] > _CACHED_WEIGHTS:
            tiles = min(_LARGE_BLOCK_BYTES // (inputs * best.tile), 128 // best.tile)
        else:
            tiles = _BLOCK_BYTES // ((inputs + min(layer.filters * ITEMSIZE[layer.dtype], 128)) * best.tile)
        needed = ceil_div(line, best.tile)
        return CpuDense(target, layer, best.tile, best.vectors, ceil_div(needed, ceil_div(needed, max(2, tiles))))

    @staticmethod
    def _candidates(target: CpuTarget, layer: DenseLayer, line: int) -> Iterator["CpuDense"]:
        for vectors in (1, 2, 4) if layer.scaling else (1, 2, 3, 4, 8):
            for tile in range(1, min(line, MOST_PIXELS) + 1):
                each = CpuDense(target, layer, tile, vectors, 1)
                # Weights stay in registers if they are used again, and a product of pairs needs one of its own.
                held = vectors * (tile > 1) + 1 + (each.depth == 2 and not target.quad_input)
                held += 2 * (target.architecture == "aarch64")  # there LLVM loads the next inputs early
                if tile * vectors + held <= target.registers and (vectors - 1) * each.native < 2 * layer.filters:
                    yield each

    def _cycles_per_line(self, line: int) -> float:
        steps = self.runs * self.segments * self.groups

        def panel(vectors: int) -> float:
            sums = self.tile * vectors
            latency = 1 if self.depth == 2 and not self.target.quad_input else 4
            loads = (self.tile + vectors) / 2
            return steps * (max(sums / 2, loads, latency) + loads / 8) + sums * (3 if self.layer.scaling else 1) + 8

        whole, left_over = divmod(self.layer.filters, self.lanes)
        tail = panel(self.tail_vectors) if left_over else 0
        return ceil_div(line, self.tile) * (whole * panel(self.vectors) + tail)

    @property
    def native(self) -> int:
        return (self.target.integer_bytes if self.layer.scaling else self.target.vector_bytes) // 4

    @property
    def lanes(self) -> int:
        """The filters in a panel."""
        return self.vectors * self.native

    @property
    def panels(self) -> int:
        return ceil_div(self.layer.filters, self.lanes)

    @property
    def tail_vectors(self) -> int:
        """Of a last panel that is not whole. Bytes are packed from a power of two of them."""
        vectors = ceil_div(self.layer.filters % self.lanes, self.native)
        return 1 << (vectors - 1).bit_length() if self.layer.scaling else vectors

    @property
    def depth(self) -> int:
        """The terms that one instruction sums."""
        if not self.layer.scaling:
            return 1
        if self.target.quad_input and self.layer.weight_dtype == "int8":
            return 4
        return 2 if self.target.architecture == "x86_64" else 1

    @property
    def weight_dtype(self) -> DType:
        return "float32" if not self.layer.scaling else "int8" if self.depth == 4 else "int16"

    @property
    def staged_dtype(self) -> DType:
        return self.target.quad_input or "int8" if self.depth == 4 else self.weight_dtype

    @property
    def shift(self) -> int:
        """What staging adds to inputs, to bring them into the type that the instruction takes."""
        return dtypes.limits(self.staged_dtype)[0] - dtypes.limits(self.layer.dtype)[0] if self.depth == 4 else 0

    @property
    def is_shifted(self) -> bool:
        """Whether the weights and bias bring the sums' headroom with them."""
        return takes_shifted_sums(self.target, self.layer.scaling, self.lanes, self.depth)

    @property
    def is_staged(self) -> bool:
        return not self.layer.is_pointwise or self.layer.dtype != "float32"

    @property
    def pixel(self) -> int:
        """The elements of one pixel in a row of input."""
        return 1 if self.layer.is_planar else self.layer.channels

    @property
    def runs(self) -> int:
        """The rows of input that one output reads, those of each plane apart."""
        return self.layer.rows.taps * self.layer.channels // self.pixel

    @property
    def segments(self) -> int:
        """The stretches of adjacent terms in each."""
        return self.layer.cols.taps if self.layer.cols.dilation > 1 else 1

    @property
    def groups(self) -> int:
        """The instructions that a stretch takes."""
        return ceil_div(self.layer.terms // (self.runs * self.segments), self.depth)

    @property
    def staged_row(self) -> int:
        """In elements, with room for a vector to overrun."""
        return ((self.block * self.tile - 1) * self.layer.cols.stride + self.layer.cols.span) * self.pixel + 64

    @property
    def staged_bytes(self) -> int:
        return self.is_staged * self.runs * self.staged_row * ITEMSIZE[self.staged_dtype]

    def items(self, count: Int) -> Int:
        layer, pixels = self.layer, self.block * self.tile
        if layer.is_pointwise:
            return ceil_div(count, pixels) * self.panels
        return count * (layer.rows.nominal_outputs * ceil_div(layer.cols.nominal_outputs, pixels) * self.panels)

    def work(self, count: int) -> int:
        items = self.items(count)
        assert isinstance(items, int)
        return items

    def cycles(self, count: int) -> float:
        if self.layer.is_pointwise:
            return self._cycles_per_line(count)
        return count * self.layer.rows.nominal_outputs * self._cycles_per_line(self.layer.cols.nominal_outputs)

    def _packed(self, w: HostArray) -> HostArray:
        """[panel][run][segment][group][filter][term], where the last panel may be narrower."""
        filters, steps = self.layer.filters, self.runs * self.segments * self.groups
        w = (w.transpose(0, 2, 1, 3) if self.layer.is_planar else w).reshape(self.runs * self.segments, -1, filters)
        whole = filters - filters % self.lanes
        tail = self.tail_vectors * self.native if whole < filters else 0
        padded = np.zeros((len(w), self.groups * self.depth, whole + tail), dtypes.NUMPY[self.weight_dtype])
        padded[:, : w.shape[1], :filters] = w
        grouped = padded.reshape(steps, self.depth, -1)
        panels = grouped[..., :whole].reshape(steps, self.depth, -1, self.lanes).transpose(2, 0, 3, 1)
        return np.concatenate([panels.ravel(), grouped[..., whole:].transpose(0, 2, 1).ravel()])

    def arrange(self, w: HostArray, bias: HostArray) -> tuple[HostArray, HostArray]:
        return self._packed(w), np.pad(bias, (0, -len(bias) % self.lanes))

    def arrange_folded(self, w: HostArray, folded: Folded) -> tuple[HostArray, HostArray]:
        assert self.layer.scaling
        rows, scale = (
            self.rows_for_stored(folded, self.layer.scaling.input_zero + self.shift),
            1 << HEADROOM * self.is_shifted,
        )
        rows[Row.BIAS] *= scale
        packed = self._packed(w)
        packed *= scale
        return packed, folded.table(rows)

    def build(self) -> Kernel:
        return CpuDenseWriter(self).write()
