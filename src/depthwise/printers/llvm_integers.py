"""The IR's integer operations, as expressions and intrinsics that LLVM turns into the instructions meant."""

from collections.abc import Callable, Sequence

from depthwise import dtypes
from depthwise.ir import Expr, Op, Type, bitcast, cast, maximum, minimum, mix, shuffle
from depthwise.target import CpuTarget

_PAIR_PRODUCTS = {16: "x86.sse2.pmadd.wd", 32: "x86.avx2.pmadd.wd", 64: "x86.avx512.pmaddw.d.512"}


class Intrinsic(Op):
    __slots__ = ("name",)

    def __init__(self, name: str, type: Type, *operands: Expr) -> None:
        super().__init__("intrinsic", type, *operands)
        self.name = name


def lower_integers(op: Op, target: CpuTarget) -> Expr:
    if op.op == "saturate" and target.architecture == "aarch64" and op.type.lanes in (8, 16, 32, 64):
        return _narrowed_on_arm(op.operands[0], op.type)
    if op.op == "saturate" and target.integer_bytes == 64 and op.type.lanes in (32, 64):
        return _packed_with_avx512(op.operands[0], op.type)
    if op.op == "saturate":
        return _clamped_and_cut(op.operands[0], op.type)
    if op.op == "dot":
        return _dot(target, *op.operands)
    a, b = (cast(each, "int64") for each in op.operands)
    high = cast((a * b) >> 32, "int32")
    if target.architecture == "aarch64" and not target.is_in_order and op.type.lanes == 8:
        # Pinned values keep their order. LLVM would form all of a tile's 64-bit products first, and spill.
        return _in_registers(lambda part: Op("pinned", part.type, part), [high], 2)
    return high


def lower_neon(op: Op) -> Expr:
    """Apply the instruction that an operation such as "neon.sqadd" names to each register. Scalars are immediates."""
    count = op.operands[0].type.nbytes // 16
    vectors, immediates = ([each for each in op.operands if (each.type.lanes > 1) == kind] for kind in (True, False))
    type = op.type.with_lanes(op.type.lanes // count)
    name = f"aarch64.{op.op}.v{type.lanes}i{8 * type.itemsize}"
    return _in_registers(lambda *parts: Intrinsic(name, type, *parts, *immediates), vectors, count)


def _narrowed_on_arm(value: Expr, wanted: Type) -> Expr:
    """Saturate in two narrowing steps. LLVM would clamp first, and then gather the bytes from a table."""

    def to_shorts(part: Expr) -> Expr:
        return Intrinsic("aarch64.neon.sqxtn.v4i16", part.type.with_scalar("int16"), part)

    def to_bytes(part: Expr) -> Expr:
        instruction = "sqxtn" if wanted.scalar == "int8" else "sqxtun"
        return Intrinsic(f"aarch64.neon.{instruction}.v8i8", wanted.with_lanes(8), _in_registers(to_shorts, [part], 2))

    return _in_registers(to_bytes, [value], wanted.lanes // 8)


def _packed_with_avx512(value: Expr, wanted: Type) -> Expr:
    """Saturate with the packing instructions. LLVM would narrow each register alone, and then join the pieces."""

    def to_shorts(pair: Expr) -> Expr:
        return Intrinsic("x86.avx512.packssdw.512", Type("int16", 32), _half(pair, 0), _half(pair, 1))

    if wanted.lanes == 32:
        packed = _clamped_and_cut(to_shorts(value), wanted)
    else:
        instruction = "packsswb" if wanted.scalar == "int8" else "packuswb"
        packed = Intrinsic(f"x86.avx512.{instruction}.512", wanted, *(to_shorts(_half(value, side)) for side in (0, 1)))
    # Each quarter of the result holds four lanes of every register.
    quarter = wanted.lanes // 4
    return shuffle(packed, [lane % 16 // 4 * quarter + lane // 16 * 4 + lane % 4 for lane in range(wanted.lanes)])


def _clamped_and_cut(value: Expr, wanted: Type) -> Expr:
    least, greatest = dtypes.limits("int8" if wanted.scalar == "int8" else "uint8")
    return cast(minimum(maximum(value, least), greatest), wanted.scalar)


def _in_registers(function: Callable[..., Expr], operands: Sequence[Expr], count: int) -> Expr:
    """Apply a function to each of `count` equal pieces of its operands, and join the results."""
    if count == 1:
        return function(*operands)
    low, high = (_in_registers(function, [_half(each, side) for each in operands], count // 2) for side in (0, 1))
    return mix(low, high, range(2 * low.type.lanes))


def _half(value: Expr, side: int) -> Expr:
    lanes = value.type.lanes // 2
    return shuffle(value, range(side * lanes, (side + 1) * lanes))


def _dot(target: CpuTarget, a: Expr, b: Expr, total: Expr) -> Expr:
    depth, is_x86 = a.type.lanes // total.type.lanes, target.architecture == "x86_64"
    nbytes = min(target.integer_bytes, total.type.nbytes)

    def pairs(a: Expr, b: Expr, total: Expr) -> Expr:
        return total + Intrinsic(_PAIR_PRODUCTS[nbytes], total.type, a, b)

    def quads(a: Expr, b: Expr, total: Expr) -> Expr:
        if is_x86:
            words = (bitcast(a, "int32"), bitcast(b, "int32"))
            return Intrinsic(f"x86.avx512.vpdpbusd.{8 * nbytes}", total.type, total, *words)
        # Only the last operand can be one lane of a register, and pointwise layers repeat `a` in every lane.
        return Intrinsic("aarch64.neon.sdot.v4i32.v16i8", total.type, total, b, a)

    if nbytes >= 16 and depth == 2 and is_x86:
        return _in_registers(pairs, (a, b, total), total.type.nbytes // nbytes)
    if nbytes >= 16 and depth == 4 and a.type.scalar == target.quad_input:
        return _in_registers(quads, (a, b, total), total.type.nbytes // nbytes)
    products = cast(a, "int32") * cast(b, "int32")
    return sum((shuffle(products, range(first, a.type.lanes, depth)) for first in range(depth)), total)
