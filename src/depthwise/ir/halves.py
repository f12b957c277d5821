"""Converts 16-bit floats with integer arithmetic, for devices that have no instructions for them."""

from depthwise.ir.expressions import Const, Expr, bitcast, cast, is_nan, select


def _unsigned_bits(value: Expr) -> Expr:
    return cast(bitcast(value, "int16"), "int32") & 0xFFFF


def widen_bfloat16(value: Expr) -> Expr:
    return bitcast(_unsigned_bits(value) << 16, "float32")


def bfloat16_bits(value: Expr) -> Expr:
    """Round a float32 to nearest even. The result is in the low half of an int32 whose high half is arbitrary."""
    bits = bitcast(value, "int32")
    # The rounding carry could turn a NaN into an infinity or a zero, so NaNs go round it.
    safe = select(is_nan(value), 0x7FC00000, bits)
    return (safe + (((safe >> 16) & 1) + 0x7FFF)) >> 16


def widen_float16(value: Expr) -> Expr:
    bits = _unsigned_bits(value)
    magnitude = (bits & 0x7FFF) << 13
    # Multiplying by the difference of the exponent biases also normalises subnormals.
    scaled = bitcast(bitcast(magnitude, "float32") * 2.0**112, "int32")
    unsigned = select(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, scaled)
    return bitcast(unsigned | ((bits & 0x8000) << 16), "float32")


def float16_bits(value: Expr) -> Expr:
    """Round a float32 to nearest even. The result is in the low half of an int32."""
    size = abs(value)
    bits = bitcast(size, "int32")
    normal = (bits + (((bits >> 13) & 1) + (0xFFF - (112 << 23)))) >> 13
    # The last place of 0.5 is 2^-24, the spacing of subnormals, so the addition does the rounding.
    subnormal = bitcast(size + 0.5, "int32") - 0x3F000000
    beyond = select(is_nan(value), Const(0x7E00, bits.type), 0x7C00)
    unsigned = select(size < 2.0**-14, subnormal, select(size < 65536.0, normal, beyond))
    return unsigned | ((bitcast(value, "int32") >> 16) & 0x8000)
