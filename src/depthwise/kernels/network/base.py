"""What those kernels share: one interface, and the walk over a tensor in vectors along its last axis."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

from depthwise.errors import ArgumentError
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import GROUP, THREAD, WORK_BEGIN, WORK_END, Builder, Int, Name, Type, cast, ceil_div, maximum, minimum
from depthwise.ir.statements import Let
from depthwise.kernels.recipe import Recipe, TargetT
from depthwise.problem.layer import Axis
from depthwise.target import CpuTarget, GpuTarget, Target

# A kernel that treats its tensors as flat may touch this many elements at once, and so overrun them by fewer.
FLAT_LANES = 32
GPU_LANES = 4
_GROUP = 128
_ELEMENTS_PER_ITEM = 1024


class Argument(Name):
    """A size that a kernel takes at run time. It stands in a field of an operation where a number otherwise would."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Argument) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


# Gives the `Argument` that is to take a number's place.
Opener: TypeAlias = Callable[[int], Any]


class Writer(Builder):
    """Its first integer is `count`: the size of the outermost axis, which is the batch or has it as a factor."""

    def __init__(self, operation: "Operation[Target]") -> None:
        self.target = target = operation.target
        self.on_cpu = isinstance(target, CpuTarget)
        own = [each for each in fields(operation)[1:] if not each.kw_only]
        # Of numbers and the library's own words alone.
        described = "\n".join(f"{each.name}: {getattr(operation, each.name)!r}" for each in own)
        super().__init__(f"depthwise_{operation.name}", described, "int64" if self.on_cpu else "int32")
        self.count = self.let_index("count", self.integer("arg_count"))
        for index in range(operation.arguments):
            given = cast(self.integer(f"arg_size{index}"), self.index.scalar)
            self._block.append(Let(Argument(f"size{index}", self.index), given))
        if isinstance(target, GpuTarget):
            self.kernel.group_size, self.kernel.fuses = group_size(target), target.fuses


def group_size(target: GpuTarget) -> int:
    return 1 << min(_GROUP, target.max_group).bit_length() - 1


@dataclass(frozen=True)
class Operation(Recipe[TargetT]):
    """One of a network's kernels. Its fields are its own problem, and `count` is left to run time."""

    target: TargetT
    # How many sizes in its other fields are an `Argument`.
    arguments: int = field(default=0, kw_only=True)

    def lower(self, sizes: int, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        self._launch(self, [sizes], arrays, into)

    def lower_for_any_size(self, count: int, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        """Append the same work, done by a kernel that serves images of other sizes too."""
        integers, index = [count], Type("int64" if isinstance(self.target, CpuTarget) else "int32")

        def argument(size: int) -> Argument:
            integers.append(size)
            return Argument(f"size{len(integers) - 2}", index)

        opened = self.opened(argument)
        self._launch(replace(opened, arguments=len(integers) - 1), integers, arrays, into)

    def opened(self, argument: Opener) -> Self:
        """Return the operation with arguments for the sizes that follow an image's. It must divide its work alike."""
        return self

    def _launch(self, kernel: Self, integers: list[int], arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        most = self.target.loop_turns if isinstance(self.target, GpuTarget) else None
        if most and self.loop_turns > most:
            raise ArgumentError(f"its loops take {self.loop_turns} turns, and this device allows {most}; use another")
        into.launch(kernel, self.work(integers[0]), integers, self.cycles(integers[0]), arrays)

    @abstractmethod
    def work(self, count: int) -> int:
        """How many GPU groups, or items of CPU work, a call needs."""

    @abstractmethod
    def cycles(self, count: int) -> float:
        """Roughly, on a CPU: it decides how many threads are asked."""

    @property
    def loop_turns(self) -> int:
        """That one GPU thread makes."""
        return 0


@dataclass(frozen=True)
class Mapped(Operation[Target]):
    """Computes each vector of an array of shape (count, *shape) by itself."""

    shape: tuple[int, ...]
    # The lanes that suited the sizes which are now arguments.
    opened_lanes: int = field(default=0, kw_only=True)

    cycles_per_element: ClassVar[float] = 0.5
    may_overlap: ClassVar[bool] = False

    @property
    def alignment(self) -> int:
        """A number of elements that divides every vector's offset, where a GPU needs one."""
        return self.shape[-1]

    @property
    def cpu_lanes(self) -> int:
        assert isinstance(self.target, CpuTarget)
        return max(16, self.target.vector_bytes // 2)

    @property
    def lanes(self) -> int:
        if self.opened_lanes:
            return self.opened_lanes
        return self.cpu_lanes if isinstance(self.target, CpuTarget) else math.gcd(GPU_LANES, self.alignment)

    @property
    def _chunk(self) -> Any:
        """Of the last axis but one, in an item of a CPU's work."""
        return maximum(_ELEMENTS_PER_ITEM // self.shape[-1], 1)

    def with_open_shape(self, argument: Opener, *, has_channels: bool = False, **changes: Any) -> Self:
        """A short last axis stays as it is, and so does one that is known to hold an image's channels."""
        *outer, last = self.shape
        shape = (*map(argument, outer), last if has_channels or last <= GPU_LANES else argument(last))
        return replace(self, shape=shape, opened_lanes=self.lanes, **changes)

    def work(self, count: int) -> int:
        if isinstance(self.target, GpuTarget):
            return ceil_div(count * math.prod(self.shape) // self.lanes, group_size(self.target))
        *outer, inner, _ = count, *self.shape
        return math.prod(outer) * ceil_div(inner, int(self._chunk))

    def cycles(self, count: int) -> float:
        return count * math.prod(self.shape) * self.cycles_per_element

    @contextmanager
    def _rows(self, k: Writer) -> Iterator[list[Int]]:
        *outer, inner, _ = k.count, *self.shape
        with k.loop("item", WORK_BEGIN, WORK_END) as item:
            axes = {f"index{axis}": outer[axis] for axis in range(len(outer) - 1, 0, -1)}
            chunk, *place = k.unflatten(item, chunk=ceil_div(inner, self._chunk), **axes) if outer else [item]
            first = k.let("first", chunk * self._chunk)
            with k.loop("row", first, minimum(first + self._chunk, inner)) as row:
                yield [*place[::-1], row]

    def each_vector(self, k: Writer) -> Iterator[tuple[list[Int], int]]:
        """The indices of a vector's first element, and its lanes."""
        lanes, last = self.lanes, self.shape[-1]
        if not k.on_cpu:
            flat = k.let("flat", GROUP * k.kernel.group_size + THREAD)
            axes = {f"index{axis + 1}": size for axis, size in reversed(list(enumerate(self.shape[:-1])))}
            vector, *place = k.unflatten(flat, vector=last // lanes, **axes)
            with k.when(place[-1] < k.count):
                yield [*place[::-1], k.let("channel", vector * lanes)], lanes
            return
        with self._rows(k) as place:
            # Where elements may be written twice, one wider vector does for several narrow ones.
            rest = last % lanes if self.may_overlap and isinstance(last, int) else 0
            width = 1 << (rest - 1).bit_length() if rest else 0
            overlaps = bool(rest) and width <= last
            for channel, own in cpu_vectors(k, last - rest * overlaps, lanes):
                yield [*place, channel], own
            if overlaps:
                yield [*place, last - width], width


def open_strides(strides: Sequence[int], argument: Opener) -> tuple[int, ...]:
    """Strides of 0 and 1 decide how a kernel loads, so they stay."""
    return tuple(each if each in (0, 1) else argument(each) for each in strides)


def open_axis(axis: Axis, argument: Opener) -> Axis:
    return replace(
        axis, size=argument(axis.nominal_size), outputs=argument(axis.nominal_outputs), pad=argument(axis.pad)
    )


def cpu_vectors(k: Builder, count: Int, lanes: int) -> Iterator[tuple[Int, int]]:
    """Whole vectors in a loop, and then what is left in ever smaller powers of two."""
    if not isinstance(count, int):
        start: Int = 0
        for width in sorted({lanes, min(lanes, 8), 1}, reverse=True):
            stop = k.let("stop", count - count % width)
            with k.loop("channel", start, stop, width) as channel:
                yield channel, width
            start = stop
        return
    done = count - count % lanes
    if done:
        with k.loop("channel", 0, done, lanes) as channel:
            yield channel, lanes
    for power in reversed(range(lanes.bit_length())):
        if count - done >= 1 << power:
            yield done, 1 << power
            done += 1 << power


def offset_of(place: Sequence[Int], strides: Sequence[int]) -> Int:
    return sum((index * stride for index, stride in zip(place, strides, strict=True) if stride), 0)


def dense_steps(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of an array of shape (count, *shape)."""
    return tuple(math.prod(shape[axis:]) for axis in range(len(shape) + 1))
