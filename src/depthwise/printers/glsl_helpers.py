"""The functions that GLSL ES 3.1 lacks, or leaves to the driver's taste. Later ones may use earlier ones."""

from depthwise.dtypes import QUANTIZED, DType, limits


def _saturate(scalar: DType) -> str:
    least, greatest = limits(scalar)
    return f"""uint saturate_{scalar}(int a, int b, int c, int d) {{
  uvec4 bytes = uvec4(clamp(ivec4(a, b, c, d), {least}, {greatest}) & 255);
  return bytes.x | (bytes.y << 8) | (bytes.z << 16) | (bytes.w << 24);
}}"""


HELPERS = {
    # There is no `precise`. A zero that the compiler cannot see stops it from fusing or regrouping across a value.
    "settled": """uniform uint hidden_zero;
float settled(float value) { return uintBitsToFloat(floatBitsToUint(value) ^ hidden_zero); }""",
    "is_nan": "bool is_nan(float value) { return (floatBitsToUint(value) & 0x7fffffffu) > 0x7f800000u; }",
    # The built-in functions may drop a NaN, and so may a comparison that the compiler recognises as one of them.
    "min_float32": "float min_float32(float a, float b) { return b < settled(a) ? b : a; }",
    "max_float32": "float max_float32(float a, float b) { return b > settled(a) ? b : a; }",
    # Halves of 12 bits have exact products, so this is as good as a fused operation where the sum cancels.
    "split_fma": """float split_fma(float a, float b, float c) {
  float a_high = uintBitsToFloat(floatBitsToUint(a) & 0xfffff000u), a_low = settled(a - a_high);
  float b_high = uintBitsToFloat(floatBitsToUint(b) & 0xfffff000u), b_low = settled(b - b_high);
  float total = settled(settled(a_high * b_high) + c);
  if ((floatBitsToUint(total) & 0x7f800000u) == 0x7f800000u) return total;
  total = settled(total + a_high * b_low);
  total = settled(total + a_low * b_high);
  return settled(total + a_low * b_low);
}""",
    "rough_exp2": "float rough_exp2(float value) { return exp2(value); }",
    "rough_reciprocal": "float rough_reciprocal(float value) { return 1.0 / value; }",
    "widen_low_float16": "float widen_low_float16(uint word) { return unpackHalf2x16(word).x; }",
    "widen_high_float16": "float widen_high_float16(uint word) { return unpackHalf2x16(word).y; }",
    # A driver may compute mediump in 16 bits, or in more.
    "multiply_add_halves": """uint multiply_add_halves(uint a, uint b, uint c) {
  mediump vec2 x = unpackHalf2x16(a), y = unpackHalf2x16(b), total = unpackHalf2x16(c);
  return packHalf2x16(x * y + total);
}""",
    # packHalf2x16 may round towards zero.
    "round_float16": """uint round_float16(float value) {
  uint bits = floatBitsToUint(value), size = bits & 0x7fffffffu;
  uint normal = min((size + ((size >> 13) & 1u) - 0x37fff001u) >> 13, 0x7c00u);
  uint subnormal = floatBitsToUint(uintBitsToFloat(size) + 0.5) - 0x3f000000u;
  return (size < 0x38800000u ? subnormal : (size > 0x7f800000u ? 0x7e00u : normal)) | ((bits >> 16) & 0x8000u);
}""",
    "narrow_float16": """uint narrow_float16(float low, float high) {
  return round_float16(low) | (round_float16(high) << 16);
}""",
    "widen_low_bfloat16": "float widen_low_bfloat16(uint word) { return uintBitsToFloat(word << 16); }",
    "widen_high_bfloat16": "float widen_high_bfloat16(uint word) { return uintBitsToFloat(word & 0xffff0000u); }",
    "round_bfloat16": """uint round_bfloat16(float value) {
  uint bits = floatBitsToUint(value);
  return is_nan(value) ? 0x7fc00000u : bits + 0x7fffu + ((bits >> 16) & 1u);
}""",
    "narrow_bfloat16": """uint narrow_bfloat16(float low, float high) {
  return (round_bfloat16(low) >> 16) | (round_bfloat16(high) & 0xffff0000u);
}""",
    "multiply_high": """int multiply_high(int a, int b) {
  int high, low;
  imulExtended(a, b, high, low);
  return high;
}""",
    "widen_int8": "int widen_int8(uint word) { return int(word << 24) >> 24; }",
    "widen_uint8": "int widen_uint8(uint word) { return int(word & 255u); }",
    "widen_int16": "int widen_int16(uint word) { return int(word << 16) >> 16; }",
    "pick_byte": """uint pick_byte(uint a, uint b, uint selector) {
  return (((selector & 4u) != 0u ? b : a) >> ((selector & 3u) * 8u)) & 255u;
}""",
    "permute_bytes": """uint permute_bytes(uint a, uint b, uint selector) {
  return pick_byte(a, b, selector) | (pick_byte(a, b, selector >> 4) << 8)
    | (pick_byte(a, b, selector >> 8) << 16) | (pick_byte(a, b, selector >> 12) << 24);
}""",
    **{f"saturate_{scalar}": _saturate(scalar) for scalar in QUANTIZED},
}
