"""The interface of every kernel, and what a layer's schedules add to it: candidates, each with a cost."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from depthwise.dtypes import DType, HostArray
from depthwise.errors import ArgumentTypeError
from depthwise.executable import ExecutableBuilder, Ref
from depthwise.ir import Kernel
from depthwise.problem.arguments import Layer
from depthwise.problem.folding import Folded
from depthwise.problem.layer import Layout, Problem
from depthwise.target import GpuTarget, Target

TargetT = TypeVar("TargetT", bound=Target, covariant=True)
NO_TRANSPOSED = "it takes no transposed layer with a stride, a multiplier or padding beyond its filter"
# The options that only a 3-D layer's schedules have.
_DEPTH_OPTIONS = ("slices", "tap_slices")


@dataclass(frozen=True, init=False, repr=False)
class Schedule:
    """A schedule's name, and values for some or all of its options; the rest are chosen."""

    name: str
    options: tuple[tuple[str, int], ...]

    def __init__(self, name: str, **options: int) -> None:
        if not isinstance(name, str):
            raise ArgumentTypeError(f"schedule is {name!r}; give a schedule's name or a dw.Schedule")
        for option, value in options.items():
            if not isinstance(value, Integral):
                raise ArgumentTypeError(f"schedule {name!r} has {option}={value!r}; options are integers")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "options", tuple(sorted((key, int(v)) for key, v in options.items())))

    def __getitem__(self, option: str) -> int:
        return dict(self.options)[option]

    def __repr__(self) -> str:
        return f"Schedule({self.name!r}{''.join(f', {key}={value}' for key, value in self.options)})"


class Sizes(NamedTuple):
    """The integer arguments of every convolution kernel, in order. Only a 3-D layer's kernel takes the last two."""

    batch: int
    x_image: int  # elements from one image to the next
    y_image: int
    height: int
    width: int
    out_height: int
    out_width: int
    depth: int = 1
    out_depth: int = 1

    @staticmethod
    def of(layer: Layer, x_image: int, y_image: int) -> "Sizes":
        size, out_size = layer.size, layer.out_size
        return Sizes(layer.batch, x_image, y_image, *size[-2:], *out_size[-2:], *size[:-2], *out_size[:-2])

    @property
    def pixels(self) -> int:
        """Count the positions in one image of x."""
        return self.depth * self.height * self.width

    @property
    def out_pixels(self) -> int:
        return self.out_depth * self.out_height * self.out_width

    def transposed(self) -> "Sizes":
        """Return the sizes of the layer that takes y's gradient back to x."""
        plane = self.out_height, self.out_width, self.height, self.width
        return Sizes(self.batch, self.y_image, self.x_image, *plane, self.out_depth, self.depth)


class Recipe(ABC, Generic[TargetT]):
    """A frozen record of everything that one kernel's code depends on. Its `repr` is the kernel's key in the cache."""

    target: TargetT
    name: ClassVar[str]

    @abstractmethod
    def build(self) -> Kernel:
        """Return the kernel's IR."""

    @abstractmethod
    def lower(self, sizes: Any, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        """Append the launches of one call. `sizes` holds whatever this kind of kernel leaves to run time."""


@dataclass(frozen=True)
class TunableRecipe(Recipe[TargetT]):
    """A schedule applied to a depthwise layer. A subclass's own fields are the schedule's options."""

    problem: Problem
    target: TargetT

    summary: ClassVar[str]
    layouts: ClassVar[tuple[Layout, ...]]
    # The options that are switches, 0 or 1, and the sizes that may be 0. All others are at least 1.
    switches: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()
    # Whether it takes spread inputs, negative padding and channels that are summed together.
    takes_transposed: ClassVar[bool] = False
    takes_volumes: ClassVar[bool] = False

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: TargetT) -> str | None:  # type: ignore[misc]
        """Say why no choice of options can serve this problem, or return None."""
        if not (problem.is_plain or cls.takes_transposed):
            return NO_TRANSPOSED
        if problem.is_volume and not cls.takes_volumes:
            return "it takes no 3-D layer"
        return None if problem.layout in cls.layouts else f"it is for the {cls.layouts[0]} layout"

    @classmethod
    @abstractmethod
    def candidates(cls, problem: Problem, target: TargetT) -> Iterator[Self]:  # type: ignore[misc]
        """Yield the plausible choices of options. Those with a `invalid_reason` are dropped afterwards."""

    @abstractmethod
    def invalid_reason(self) -> str | None:
        """Say why these options are illegal, or return None."""

    @abstractmethod
    def cost(self) -> float:
        """Estimate the cycles that one image takes."""

    @abstractmethod
    def work(self, sizes: Sizes) -> int:
        """Return how many GPU groups, or items of CPU work, a call needs."""

    def lower(self, sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        into.launch(self, self.work(sizes), self.arguments(sizes), self.cycles(sizes), arrays)

    @property
    def argument_names(self) -> tuple[str, ...]:
        return Sizes._fields if self.problem.is_volume else Sizes._fields[:-2]

    def arguments(self, sizes: Sizes) -> tuple[int, ...]:
        """Return the sizes that the kernel takes."""
        return sizes[: len(self.argument_names)]

    @cached_property
    def cycles_per_output(self) -> float:
        return self.cost() / self.problem.outputs_per_image

    def cycles(self, sizes: Sizes) -> float:
        return sizes.batch * self.problem.out_channels * sizes.out_pixels * self.cycles_per_output

    def sum_order(self, sizes: Sizes) -> Hashable:
        """Return a value that two recipes of one layer share only if they give the same bits for these sizes."""
        return self

    @property
    def weight_dtype(self) -> DType:
        """Return the type of the weights that the kernel reads."""
        return self.problem.weight_dtype

    @property
    def largest_batch(self) -> float:
        """Return the largest batch size that one launch can process."""
        return math.inf

    def arrange(self, folded: Folded) -> tuple[HostArray, HostArray] | None:
        """Return an 8-bit layer's weights and table in the kernel's own layout, or None if it has none."""
        return None

    @classmethod
    def option_names(cls) -> list[str]:
        return [field.name for field in fields(cls)][2:]

    @classmethod
    def options_for(cls, problem: Problem) -> list[str]:
        return [name for name in cls.option_names() if problem.is_volume or name not in _DEPTH_OPTIONS]

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.name, **{option: getattr(self, option) for option in self.options_for(self.problem)})


class GradientRecipe(TunableRecipe[TargetT]):
    """A schedule for the gradients of the weights and bias.

    The batch is split among groups or threads, each of which writes its own row of partial sums. How it
    is split depends on the sizes and the device alone, so every run adds the same numbers in the same order.
    """

    @abstractmethod
    def splits(self, sizes: Sizes) -> int:
        """Return the number of parts that the batch is split into."""

    def lower(self, sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
        """Append the launch that fills `partial`. The engine adds the one that sums its rows."""
        into.launch(self, self.work(sizes), (*self.arguments(sizes), self.splits(sizes)), self.cycles(sizes), arrays)

    def partial_rows(self, splits: int) -> int:
        """Return the number of rows of partial sums. With just one, the kernel writes the gradients themselves."""
        return splits

    @property
    def writes_gradients(self) -> bool:
        """Say whether the kernel may have all five of its arrays. If not, it leaves even one row as partial sums."""
        return not isinstance(self.target, GpuTarget) or self.target.arrays >= 5


def group_violation(threads: int, target: Target) -> str | None:
    if isinstance(target, GpuTarget) and threads > target.max_group:
        return f"a group has {threads} threads, and the device allows {target.max_group}"
    return None


def even_splits(total: int, largest: int) -> list[int]:
    """Return the part sizes, up to `largest`, that waste least for their number of parts; largest first."""
    return sorted({-(-total // -(-total // size)) for size in range(1, min(total, largest) + 1)}, reverse=True)
