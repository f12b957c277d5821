"""Rounds as TFLite does with NEON's saturating instructions, from the same table as `common/requantization.py`.

`sqrdmulh` is TFLite's first rounding. The second is done in 16 bits, where an instruction takes twice as many lanes.
"""

from depthwise import dtypes
from depthwise.ir import Builder, Const, Expr, Op, Pointer, Type, bitcast, shuffle
from depthwise.kernels.common.requantization import Requantization, Scaled, clamped, requantize
from depthwise.problem.folding import HEADROOM, Row
from depthwise.problem.layer import Scaling
from depthwise.target import CpuTarget

# The bits that a 16-bit result keeps below the point. The other twelve hold more than any 8-bit range.
_FRACTION = 4


def _suits_neon(target: CpuTarget, scaling: Scaling, lanes: int) -> bool:
    """Say whether NEON serves vectors of so many sums, which must not be shifted by their headroom."""
    is_served = scaling.method in ("narrow", "wide") and not scaling.has_lookup
    return target.architecture == "aarch64" and is_served and lanes % 8 == 0


def takes_shifted_sums(target: CpuTarget, scaling: Scaling | None, lanes: int, depth: int) -> bool:
    """Say whether weights and bias are shifted by the sums' headroom beforehand. Only 16-bit weights have room."""
    if not scaling or _suits_neon(target, scaling, lanes):
        return False
    return depth < 4 and scaling.method == "narrow" and not scaling.has_large_ratio


def requantize_vector(
    k: Builder, target: CpuTarget, layer: Scaled, total: Expr, rows: Requantization, table: Pointer, is_shifted: bool
) -> Expr:
    """Scale a vector of sums to 8 bits, in the fewest instructions that this processor has for it."""
    assert layer.scaling
    if _suits_neon(target, layer.scaling, total.type.lanes):
        return _on_neon(k, layer.dtype, layer.scaling, total, rows)
    return requantize(k, layer, total, rows, table, True, is_shifted)


def _neon(instruction: str, *operands: Expr) -> Expr:
    return Op(f"neon.{instruction}", operands[0].type, *operands)


def _on_neon(k: Builder, dtype: dtypes.DType, scaling: Scaling, total: Expr, rows: Requantization) -> Expr:
    is_narrow = scaling.method == "narrow"
    right = rows[Row.RIGHT] - int(is_narrow)
    if scaling.has_large_ratio:  # sums that would overflow saturate the output anyway
        total = k.let("shifted", _neon("sqshl", total, rows[Row.LEFT] - HEADROOM * is_narrow))
    high = k.let("high", _neon("sqrdmulh", total, rows[Row.MULTIPLIER]))
    if scaling.lower < scaling.output_zero:  # else negative results are clamped, however their ties go
        # One less sends a negative tie away from zero, but only in a channel that is shifted right.
        are_all_shifted = is_narrow and not scaling.has_large_ratio
        high = k.let("high", high + ((high if are_all_shifted else high & (0 - right)) >> 31))
    placed = k.let("placed", bitcast(_neon("sqshl", high, 16 + _FRACTION - right), "int16"))
    steps = k.let("steps", shuffle(placed, range(1, placed.type.lanes, 2)))
    if scaling.output_zero:
        steps = k.let("steps", _neon("sqadd", steps, Const(scaling.output_zero << _FRACTION, steps.type)))
    narrowing = "neon.sqrshrn" if dtype == "int8" else "neon.sqrshrun"
    result = k.let("bytes", Op(narrowing, steps.type.with_scalar(dtype), steps, Const(_FRACTION, Type("int32"))))
    return clamped(k, result, (scaling.lower, scaling.upper), dtypes.limits(dtype))
