"""What every schedule offers: its candidates for a problem, and for each a cost and a kernel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields
from numbers import Integral
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from depthwise.dtypes import DType, HostArray
from depthwise.errors import ArgumentTypeError
from depthwise.ir import Kernel
from depthwise.problem.folding import Folded
from depthwise.problem.layer import Layout, Problem
from depthwise.target import GpuTarget, Target

TargetT = TypeVar("TargetT", bound=Target, covariant=True)
NO_TRANSPOSED = "it takes no transposed layer with a stride, a multiplier or padding beyond its filter"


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
    """The integer arguments of every convolution kernel, in order."""

    batch: int
    x_image: int  # elements from one image to the next
    y_image: int
    height: int
    width: int
    out_height: int
    out_width: int


@dataclass(frozen=True)
class TunableRecipe(ABC, Generic[TargetT]):
    """A schedule applied to a problem. A subclass's own fields are the schedule's options."""

    problem: Problem
    target: TargetT

    name: ClassVar[str]
    summary: ClassVar[str]
    layouts: ClassVar[tuple[Layout, ...]]
    # The options that are switches, 0 or 1, and the sizes that may be 0. All others are at least 1.
    switches: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()
    # Whether it takes spread inputs, negative padding and channels that are summed together.
    takes_transposed: ClassVar[bool] = False

    @classmethod
    def unsupported_reason(cls, problem: Problem, target: TargetT) -> str | None:  # type: ignore[misc]
        """Why no choice of options can serve this problem, if so."""
        if not (problem.is_plain or cls.takes_transposed):
            return NO_TRANSPOSED
        return None if problem.layout in cls.layouts else f"it is for the {cls.layouts[0]} layout"

    @classmethod
    @abstractmethod
    def candidates(cls, problem: Problem, target: TargetT) -> Iterator[Self]:  # type: ignore[misc]
        """The plausible choices of options. Those with a `invalid_reason` are dropped afterwards."""

    @abstractmethod
    def invalid_reason(self) -> str | None:
        """Why these options are illegal, if so."""

    @abstractmethod
    def cost(self) -> float:
        """The estimated cycles for one image."""

    @abstractmethod
    def build(self) -> Kernel: ...

    @abstractmethod
    def work(self, sizes: Sizes) -> int:
        """How many GPU groups, or items of CPU work, a call needs."""

    def sum_order(self, sizes: Sizes) -> Hashable:
        """Return a value that two recipes of one layer share only if they give the same bits for these sizes."""
        return self

    @property
    def weight_dtype(self) -> DType:
        """Of the weights that the kernel reads."""
        return self.problem.weight_dtype

    @property
    def largest_batch(self) -> float:
        """That one launch can take."""
        return math.inf

    def arrange(self, folded: Folded) -> tuple[HostArray, HostArray] | None:
        """An 8-bit layer's weights and table, if the kernel wants them otherwise than as the problem says."""
        return None

    @classmethod
    def option_names(cls) -> list[str]:
        return [field.name for field in fields(cls)][2:]

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.name, **{option: getattr(self, option) for option in self.option_names()})


class GradientRecipe(TunableRecipe[TargetT]):
    """A schedule for the gradients of the weights and bias.

    The batch is split among groups or threads, each of which writes its own row of partial sums. How it
    is split depends on the sizes and the device alone, so every run adds the same numbers in the same order.
    """

    @abstractmethod
    def splits(self, sizes: Sizes) -> int: ...

    def partial_rows(self, splits: int) -> int:
        """The rows of partial sums. With just one, the kernel writes the gradients themselves."""
        return splits

    @property
    def writes_gradients(self) -> bool:
        """Whether the kernel may have all five of its arrays. If not, it leaves even one row as partial sums."""
        return not isinstance(self.target, GpuTarget) or self.target.arrays >= 5


def group_violation(threads: int, target: Target) -> str | None:
    if isinstance(target, GpuTarget) and threads > target.max_group:
        return f"a group has {threads} threads, and the device allows {target.max_group}"
    return None


def even_splits(total: int, largest: int) -> list[int]:
    """The part sizes, up to `largest`, that waste least for their number of parts; largest first."""
    return sorted({-(-total // -(-total // size)) for size in range(1, min(total, largest) + 1)}, reverse=True)
