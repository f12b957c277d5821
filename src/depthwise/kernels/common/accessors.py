"""Every schedule uses these two hooks to turn what it loads into terms, and its sums into what it stores.

A schedule keeps its own address arithmetic for x and y, and tells the accessor where each vector lies. The accessor
loads the operands of the fused operations from those coordinates, so coordinates that nothing uses leave no code.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from depthwise import dtypes
from depthwise.ir import Bool, Const, Expr, Int, Pointer, Type, cast, is_constant, lane, pack, resize, select
from depthwise.kernels.common.fused import emit
from depthwise.kernels.common.requantization import Requantization, load_requantization, requantize
from depthwise.problem.fused import Side, Steps
from depthwise.problem.layer import FULL_ALIGNMENT

if TYPE_CHECKING:
    from depthwise.kernels.common.builders import LayerBuilder

# Whether a vector lies inside its tensor. A list gives the answer for each lane, and allows any alignment.
Inside: TypeAlias = Bool | list[Bool]


@dataclass(frozen=True)
class Channels:
    """Names the channels in a vector's lanes, and holds their values of the per-channel operands."""

    first: Int
    # Each lane's distance from the first channel. A single entry serves every lane.
    offsets: Sequence[Int]
    values: Mapping[str, Expr]
    requantization: Requantization = field(default_factory=dict)


class Coord(NamedTuple):
    """Says where a vector lies in x or y. Its lanes run along the channels or along a row, but not along both.

    On a GPU, its first lane must lie a multiple of its lanes into the image. In a volume, rows are counted through
    all the slices, as `Accessor.row_at` does.
    """

    image: Int
    channels: Channels
    row: Int
    column: Int
    columns: int = 1  # the lanes along the row
    stride: int = 1  # the columns from one of those lanes to the next

    def moved(self, rows: Int, columns: Int, lanes: int = 1) -> "Coord":
        """Return the coordinates of a vector that lies so many rows and columns on, with `lanes` along its row."""
        return Coord(self.image, self.channels, self.row + rows, self.column + columns, lanes)


def lanes_of(vector: Expr) -> list[Expr]:
    return [lane(vector, index) for index in range(vector.type.lanes)]


def _joined(vectors: Sequence[Expr]) -> Expr:
    return vectors[0] if len(vectors) == 1 else pack([each for vector in vectors for each in lanes_of(vector)])


class Accessor:
    """Holds a batch of images as a kernel sees it, and the fused operations that apply to its values."""

    def __init__(self, k: "LayerBuilder", pointer: Pointer, side: Side, steps: Steps) -> None:
        problem, is_input = k.problem, side == "input"
        self.k, self.problem, self.pointer = k, problem, pointer
        # `step` counts the elements from one image to the next, and `pitch` those from one NHWC pixel to the next.
        self.step, self.pitch = (k.x_image, problem.x_pitch) if is_input else (k.y_image, problem.y_pitch)
        self.height, self.width = (k.height, k.width) if is_input else (k.out_height, k.out_width)
        self.depth = k.depth if is_input else k.out_depth
        self.channels = problem.channels if is_input else problem.out_channels
        self._steps = steps
        self._operands = [operand for _, operands in self._steps for operand in operands]

    @property
    def pixels(self) -> Int:
        """Count the positions in one image."""
        return self.depth * self.height * self.width

    def row_at(self, slice: Int, row: Int) -> Int:
        """Return the number of a slice's row among all the rows of its volume."""
        return row if is_constant(slice, 0) else slice * self.height + row

    def element(self, image: Int, channel: Int, row: Int, column: Int) -> Int:
        """Return an element's index in this tensor, and in every operand that is shaped like it."""
        if self.problem.layout == "NHWC":
            return image * self.step + ((row * self.width + column) * self.pitch + channel)
        return image * self.step + ((channel * (self.depth * self.height) + row) * self.width + column)

    def for_channels(self, first: Int, lanes: int | Sequence[Int] = 1) -> Channels:
        """Load the per-channel operands for so many adjacent channels, or for those at these offsets from `first`.

        The loads happen here, so call this outside the loops over pixels. All the channels must exist.
        """
        values = {}
        for name in (operand.name for operand in self._operands if not operand.is_image):
            if isinstance(lanes, int):
                parts = self._load_adjacent(self.k.arrays[name], first, lanes, self.problem.access.weight_alignment)
            else:
                parts = [self.k.load(name, self.k.arrays[name], first + offset) for offset in lanes]
            values[name] = parts[0] if len(parts) == 1 else self.k.let(name, _joined(parts))
        return Channels(first, range(lanes) if isinstance(lanes, int) else lanes, values)

    def load_channels(self, name: str, first: Int, lanes: int) -> Expr:
        """Load adjacent values of one of the problem's per-channel operands."""
        parts = self._load_adjacent(self.k.arrays[name], first, lanes, self.problem.access.weight_alignment)
        return self.k.let(name, _joined(parts))

    def _load_adjacent(
        self, pointer: Pointer, index: Int, lanes: int, alignment: int, guard: Bool = True, stride: int = 1
    ) -> list[Expr]:
        """Load lanes in as few vectors as the device allows from an array with this alignment."""
        widest = max(1, min(alignment, FULL_ALIGNMENT) // Type(pointer.scalar).itemsize)
        width = lanes if self.k.on_cpu else math.gcd(lanes, widest)
        return [
            self.k.load(pointer.name, pointer, index + start, width, guard, stride) for start in range(0, lanes, width)
        ]

    def _load_image(self, pointer: Pointer, at: Coord, inside: Inside) -> Expr:
        """Load an operand that is shaped like this tensor, in the type in which fused operations compute."""
        k, first, offsets = self.k, at.channels.first, at.channels.offsets
        places = [(offset, column * at.stride) for offset in offsets for column in range(at.columns)]
        is_adjacent = at.columns == 1 and isinstance(offsets, range)
        is_vector = is_adjacent if self.problem.layout == "NHWC" else len(offsets) == 1
        if is_vector and not isinstance(inside, list):
            index = self.element(at.image, first + offsets[0], at.row, at.column)
            parts = self._load_adjacent(pointer, index, len(places), self.problem.access.alignment, inside, at.stride)
        else:
            guards = inside if isinstance(inside, list) else [inside] * len(places)
            parts = [
                k.load(pointer.name, pointer, self.element(at.image, first + own, at.row, at.column + across), 1, guard)
                for (own, across), guard in zip(places, guards, strict=True)
            ]
        summed = dtypes.accumulator(self.problem.dtype)
        return k.let(pointer.name, _joined([cast(part, summed) for part in parts]))

    def _operand_values(self, at: Coord, inside: Inside) -> dict[str, Expr]:
        names = (operand.name for operand in self._operands if operand.is_image)
        return {**at.channels.values, **{name: self._load_image(self.k.arrays[name], at, inside) for name in names}}

    def _apply(self, value: Expr, operands: Mapping[str, Expr]) -> Expr:
        """Run the chain, in float32 at least. On a CPU, `value` may have spare lanes that the operands lack."""
        if self._steps and value.type.is_half:
            value = self.k.let("widened", cast(value, "float32"))
        for op, own in self._steps:
            loaded = [operands[operand.name] for operand in own]
            fitted = [each if each.type.lanes == 1 else resize(each, value.type.lanes) for each in loaded]
            value = emit(self.k, op, value, fitted, self.k.is_rough and isinstance(self, Input))
        return value


class Input(Accessor):
    """Turns the values that a schedule loads into terms of its sums."""

    @property
    def has_prologue(self) -> bool:
        """Say whether loaded values change, so that a raw copy cannot stage them for tensor cores."""
        return bool(self._steps)

    @property
    def zero_point(self) -> int:
        return self.problem.scaling.input_zero if self.problem.scaling else 0

    def value(self, name: str, raw: Expr, at: Coord, inside: Bool = True) -> Expr:
        """Run the prologue on a loaded vector and widen it. Where it is not `inside`, it was loaded as zeros."""
        return self.widen(name, self.transform(raw, at, inside), inside)

    def read(self, name: str, image: Int, channel: Int, row: Int, column: Int) -> Expr:
        """Load one element that lies inside the tensor, and return its `value`."""
        raw = self.k.load(name, self.pointer, self.element(image, channel, row, column))
        return self.value(name, raw, Coord(image, self.for_channels(channel), row, column))

    def transform(self, raw: Expr, at: Coord, inside: Bool = True) -> Expr:
        """Run the prologue, make the padding zero again, and round to the data's type as a separate layer would."""
        if not self._steps or isinstance(raw, Const):
            return raw
        value = self._apply(raw, self._operand_values(at, inside))
        if inside is not True:
            value = self.k.let("padded", select(inside, value, 0.0))
        return (
            value if value.type.scalar == self.problem.dtype else self.k.let("rounded", cast(value, self.problem.dtype))
        )

    def apply(self, loaded: Sequence[Expr], channels: Channels) -> Expr:
        """Run the prologue on a vector, followed by those of its image operands. It neither pads nor rounds."""
        value, *images = (self.k.widen("widened", each) for each in loaded)
        names = (operand.name for operand in self._operands if operand.is_image)
        return self._apply(value, {**channels.values, **dict(zip(names, images, strict=True))})

    def widen(self, name: str, stored: Expr, inside: Bool = True) -> Expr:
        """Convert to the type of the sums, and subtract an 8-bit layer's zero point except in the padding."""
        value = self.k.widen(name, stored)
        return self.k.let(name, select(inside, value - self.zero_point, 0)) if self.zero_point else value

    def with_zero_point(self, raw: Expr, inside: Bool) -> Expr:
        """Put the zero point in the padding of 8-bit values, for schedules that multiply them as they are stored."""
        return select(inside, raw, Const(self.zero_point, raw.type)) if self.zero_point else raw


class Output(Accessor):
    """Says what sums start from, and turns complete sums into the values that a schedule stores."""

    def __init__(self, k: "LayerBuilder", pointer: Pointer, bias: Pointer | None) -> None:
        super().__init__(k, pointer, "output", k.fusion.epilogue)
        # An 8-bit layer has its table of requantization parameters here, whose first row is the bias.
        self.bias = bias

    def initial(self, channel: Int, lanes: int = 1) -> Expr:
        """Return the vector from which the sums of adjacent channels start."""
        if not self.bias:
            return Const(0.0, Type(self.k.accumulator, lanes))
        return self.k.widen("start", self.k.load("bias", self.bias, channel, lanes))

    def initial_each(self, channel: Int, count: int) -> list[Expr]:
        """Return the scalars from which the sums of adjacent channels start. `count` must divide `channel`."""
        if not self.bias:
            return [self.initial(channel)] * count
        loaded = self._load_adjacent(self.bias, channel, count, self.problem.access.weight_alignment)
        return [each for vector in loaded for each in lanes_of(self.k.widen("start", vector))]

    def for_channels(self, first: Int, lanes: int | Sequence[Int] = 1, register_lanes: int | None = None) -> Channels:
        """Also load an 8-bit layer's requantization parameters, for `register_lanes` if a vector has spare lanes."""
        channels = super().for_channels(first, lanes)
        if not self.bias:
            return channels
        count = register_lanes or len(channels.offsets)
        width = count if self.k.on_cpu else math.gcd(4, count)
        return replace(
            channels, requantization=load_requantization(self.k, self.problem, self.bias, first, count, width)
        )

    def finish(self, total: Expr, at: Coord, inside: Inside = True) -> Expr:
        """Run the epilogue on a vector of complete sums, and round it to the data's type."""
        if self.problem.scaling:
            return self.requantize(total, at.channels)
        return self.round(self.transform(total, at, inside))

    def finish_each(self, sums: Sequence[Expr], at: Coord, inside: Inside = True) -> Expr:
        """Do as `finish` does for sums that are separate scalars, and return the results as one vector."""
        k = self.k
        if self.problem.scaling:
            return k.let("out", self.requantize(k.let("sums", pack(sums)), at.channels))
        operands = self._operand_values(at, inside).items()
        results = [
            self._apply(total, {name: lane(each, index % each.type.lanes) for name, each in operands})
            for index, total in enumerate(sums)
        ]
        return k.let("out", self.round(pack(results)))

    def write(self, total: Expr, image: Int, channel: Int, row: Int, column: Int) -> None:
        """Finish one sum and store it."""
        result = self.finish(total, Coord(image, self.for_channels(channel), row, column))
        self.k.store(self.pointer, self.element(image, channel, row, column), result)

    def transform(self, total: Expr, at: Coord, inside: Inside = True) -> Expr:
        """Run the epilogue alone, for a schedule that rearranges its results before it calls `round`."""
        return self._apply(total, self._operand_values(at, inside))

    def round(self, value: Expr) -> Expr:
        return cast(value, self.problem.dtype)

    def requantize(self, total: Expr, channels: Channels) -> Expr:
        """Scale an 8-bit layer's sums to its output."""
        assert self.bias
        return requantize(self.k, self.problem, total, channels.requantization, self.bias, self.k.on_cpu)
