"""What a device can do. Schedules ask these facts, never a device's name."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from depthwise import dtypes


@dataclass(frozen=True)
class CpuTarget:
    """A processor with vector registers."""

    architecture: str  # "x86_64" or "aarch64", as LLVM spells them
    vector_bytes: int
    registers: int
    masked_loads: bool  # loading some lanes costs about as much as loading all
    masked_stores: bool
    converts_float16: bool
    # The widest integer vectors, where they are narrower than the floating-point ones.
    narrower_integers: int | None = None
    # The type of input that one instruction multiplies by int8 weights and sums in fours, if there is one.
    quad_input: Literal["int8", "uint8"] | None = None
    # It cannot start an instruction while an earlier one waits.
    is_in_order: bool = False

    @property
    def integer_bytes(self) -> int:
        return self.narrower_integers or self.vector_bytes

    def sums_per_vector(self, dtype: dtypes.DType) -> int:
        return self.vector_bytes // dtypes.ITEMSIZE[dtypes.accumulator(dtype)]


@dataclass(frozen=True)
class TileAdvice:
    """For a GPU that gains nothing from shared memory, and whose tiles come from its vendor's table."""

    weight_images: bool
    half_columns: int | None = None  # where float16 tiles are of one width


@dataclass(frozen=True)
class GpuTarget:
    """A device that runs groups of threads."""

    units: int  # multiprocessors, or compute units
    max_group: int
    shared_bytes: int  # the most that one group may have
    shared_bytes_per_unit: int
    warp: int = 32
    registers: int = 255  # the most that one thread may have
    registers_per_unit: int = 65536
    threads_per_unit: int = 2048
    groups_per_unit: int = 32
    # Multiply-adds a cycle and unit, in float32.
    lanes_per_unit: int = 128
    # The most arrays that a kernel may use, and the bytes of each that it can reach, if that is limited.
    arrays: int = 16
    array_bytes: int | None = None
    # Stores of less than 32 bits are instructions, rather than atomic updates of a word.
    narrow_stores: bool = True
    # A load cannot be switched off, so a guarded one works out an index of its own and masks it, and then its value.
    masks_loads: bool = False
    # A barrier may stand inside a loop or a branch.
    nested_barriers: bool = True
    # The turns that a thread's outer loops may take, where the driver would silently end longer ones.
    loop_turns: int | None = None
    # Copies from global to shared memory that need no registers.
    async_copy: bool = False
    # 16×8×16 matrix products of 16-bit floats, computed by a warp.
    matrix_products: bool = False
    # NVIDIA's sums of four 8-bit products, byte permutations and saturating packs.
    dot_products: bool = False
    # A kernel may be started before the stream's earlier one has ended, and then waits for it by itself.
    early_starts: bool = False
    # Multiply-adds in float16 itself.
    half_arithmetic: bool = False
    # The width and height, in texels, of the largest image that the texture path can read.
    largest_image: tuple[int, int] | None = None
    # Without it, a multiplication and an addition are faster than a fused multiply-add.
    fuses: bool = True
    # The driver's compiler may fuse and regroup float arithmetic differently in each kernel.
    rearranges_arithmetic: bool = False
    advice: TileAdvice | None = None
    # The most multiply-adds in straight-line code that the driver compiles in good time, if that is few.
    quick_products: int | None = None


Target: TypeAlias = CpuTarget | GpuTarget
