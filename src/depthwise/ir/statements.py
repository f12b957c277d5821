"""Defines the statements, and the kernel that holds them. Indices count elements, never bytes."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from depthwise.ir.expressions import Expr, Name
from depthwise.ir.types import Scalar

# "shared" memory belongs to a GPU group, and "scratch" memory to a CPU thread.
Space: TypeAlias = Literal["global", "shared", "scratch"]


@dataclass(frozen=True, eq=False)
class Pointer:
    name: str
    scalar: Scalar
    space: Space
    writable: bool


@dataclass(eq=False)
class Let:
    """Name a value; if it is `mutable`, `Assign` may change it."""

    target: Name
    value: Expr
    mutable: bool = False


@dataclass(eq=False)
class Assign:
    target: Name
    value: Expr


@dataclass(eq=False)
class Allocate:
    """Reserve an uninitialised array, which is aligned for any access."""

    target: Pointer
    count: int


@dataclass(eq=False)
class Offset:
    """Make a pointer that lies some elements from another. It may point outside the array until it is used."""

    target: Pointer
    base: Pointer
    index: Expr


@dataclass(eq=False)
class Load:
    """Read lanes `stride` apart. Where `guard` is false, nothing is read and the result is zero.

    On a GPU, the lanes are adjacent, the address is a multiple of their size, and the guard is a scalar.
    """

    target: Name
    pointer: Pointer
    index: Expr
    guard: Expr | None
    stride: int


@dataclass(frozen=True, eq=False)
class Texture:
    """Shows an array parameter again through the texture path, as rows of `width` texels of four elements each.

    If it `is_batched`, it has `rows` for each image; the kernel's first integers count the images and part them.
    """

    name: str
    source: Pointer
    width: int
    rows: int
    is_batched: bool


@dataclass(eq=False)
class LoadTexel:
    """Read four elements, or zeros outside the texture. float16 ones come as float32."""

    target: Name
    texture: Texture
    column: Expr
    row: Expr


@dataclass(eq=False)
class Store:
    """Write adjacent lanes, under the same rules as `Load`."""

    pointer: Pointer
    index: Expr
    value: Expr
    guard: Expr | None


@dataclass(eq=False)
class Prefetch:
    """Hint that an address is about to be used. It need not be valid."""

    pointer: Pointer
    index: Expr


@dataclass(eq=False)
class AsyncCopy:
    """Copy 4, 8 or 16 aligned bytes to shared memory, or zeros where `guard` is false.

    The copy is complete after the whole group's next `Barrier`.
    """

    destination: Pointer
    destination_index: Expr
    source: Pointer
    source_index: Expr
    lanes: int
    guard: Expr | None


@dataclass(eq=False)
class Barrier:
    """Wait for every thread of the group, or of the warp, and for their accesses to shared memory."""

    whole_group: bool


@dataclass(eq=False)
class LoadMatrices:
    """A warp reads one, two or four 8×8 matrices of 16-bit values from shared memory.

    Thread 8m + r gives the address of row r of matrix m. Thread 4r + c receives, in lane m of the
    int32 `target`, elements 2c and 2c + 1 of row r of matrix m, or of its transpose.
    """

    target: Name
    pointer: Pointer
    index: Expr
    is_transposed: bool


@dataclass(eq=False)
class MatrixProduct:
    """A warp adds (16 × 8k)·(8k × 8) to the float32 `total`, with k = 1 or 2.

    Operands are int32 words of two `scalar` values, spread over the warp as `LoadMatrices` leaves
    them. `a` lists the upper then the lower matrix of each 8 columns; `b` lists transposed blocks;
    `total` has the upper matrix's two lanes, then the lower's.
    """

    total: Name
    a: tuple[Expr, ...]
    b: tuple[Expr, ...]
    scalar: Scalar


@dataclass(eq=False)
class Loop:
    """Count from `start` while below `stop`. Loops stay loops: schedules unroll in Python."""

    counter: Name
    start: Expr
    stop: Expr
    step: int
    body: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    condition: Expr
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


Statement: TypeAlias = (
    Let
    | Assign
    | Allocate
    | Offset
    | Load
    | LoadTexel
    | Store
    | Prefetch
    | AsyncCopy
    | Barrier
    | LoadMatrices
    | MatrixProduct
    | Loop
    | Branch
)


@dataclass(eq=False)
class Kernel:
    """Holds a function of some arrays and integers, which runs once for each index of a range of work.

    On a GPU each index is a group of `group_size` threads. On a CPU the body is given a part of
    the range, from `WORK_BEGIN` up to `WORK_END`.
    """

    name: str
    comment: str
    pointers: list[Pointer] = field(default_factory=list)
    integers: list[Name] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    group_size: int = 1
    # The registers that the compiler is told a thread may use, where it takes such advice.
    register_budget: int | None = None
    shared_bytes: int = 0
    textures: list[Texture] = field(default_factory=list)
    # Whether `multiply_add` should be one instruction.
    fuses: bool = True
