"""OpenCL C 1.2, with no extension but those that float64 data and half arithmetic need."""

from dataclasses import replace

from depthwise.printers.clike import Dialect
from depthwise.printers.clike_integers import integer_helpers
from depthwise.target import GpuTarget

_HELPERS = {
    # Activations track their rounding errors, which fusing behind their back would spoil.
    "": "#pragma OPENCL FP_CONTRACT OFF",
    "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
    **{
        f"{name}_{scalar}": f"{kind} {name}_{scalar}({kind} a, {kind} b) {{ return b {order} a ? b : a; }}"
        for scalar, kind in (("float32", "float"), ("float64", "double"))
        for name, order in (("min", "<"), ("max", ">"))
    },
    "rough_exp2": "float rough_exp2(float value) { return native_exp2(value); }",
    "rough_reciprocal": "float rough_reciprocal(float value) { return native_recip(value); }",
    "texel_sampler": """__constant sampler_t texel_sampler =
    CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;""",
    "texel_float": """float4 texel_float(__read_only image2d_t source, int x, int y) {
  return read_imagef(source, texel_sampler, (int2)(x, y));
}""",
    "texel_bytes2": """uint2 texel_bytes2(__read_only image2d_t source, int x, int y) {
  uint4 parts = read_imageui(source, texel_sampler, (int2)(x, y));
  return (uint2)(parts.x | parts.y << 16, parts.z | parts.w << 16);
}""",
    "texel_bytes1": """uint texel_bytes1(__read_only image2d_t source, int x, int y) {
  uint4 parts = read_imageui(source, texel_sampler, (int2)(x, y));
  return parts.x | parts.y << 8 | parts.z << 16 | parts.w << 24;
}""",
    # NVIDIA's driver takes the operators, though it advertises no extension; only those that do have `fma`.
    "multiply_add_halves": """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
uint multiply_add_halves(uint a, uint b, uint c) {
#if defined(cl_khr_fp16) && !defined(__NV_CL_C_VERSION)
  return as_uint(fma(as_half2(a), as_half2(b), as_half2(c)));
#else
  union { uint word; half parts[2]; } x = {a}, y = {b}, z = {c};
  z.parts[0] = x.parts[0] * y.parts[0] + z.parts[0];
  z.parts[1] = x.parts[1] * y.parts[1] + z.parts[1];
  return z.word;
#endif
}""",
    "widen_low_float16": """float widen_low_float16(uint word) {
  ushort bits = (ushort)word;
  return vload_half(0, (const __private half*)&bits);
}""",
    "widen_high_float16": "float widen_high_float16(uint word) { return widen_low_float16(word >> 16); }",
    "narrow_float16": """uint narrow_float16(float low, float high) {
  ushort low_bits, high_bits;
  vstore_half_rte(low, 0, (__private half*)&low_bits);
  vstore_half_rte(high, 0, (__private half*)&high_bits);
  return low_bits | (uint)high_bits << 16;
}""",
    "widen_low_bfloat16": "float widen_low_bfloat16(uint word) { return as_float(word << 16); }",
    "widen_high_bfloat16": "float widen_high_bfloat16(uint word) { return as_float(word & 0xffff0000u); }",
    "round_bfloat16": """uint round_bfloat16(float value) {
  uint bits = as_uint(value);
  return value != value ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1u);
}""",
    "narrow_bfloat16": """uint narrow_bfloat16(float low, float high) {
  return round_bfloat16(low) >> 16 | (round_bfloat16(high) & 0xffff0000u);
}""",
}

_DIALECT = Dialect(
    scalars={
        "bool": "bool",
        "int8": "char",
        "uint8": "uchar",
        "int16": "ushort",
        "int32": "int",
        "int64": "long",
        "uint32": "uint",
        "uint64": "ulong",
        "float16": "ushort",
        "bfloat16": "ushort",
        "float32": "float",
        "float64": "double",
    },
    vector=lambda part, count: f"{part}{count}",
    make_vector="({type})({parts})",
    bitcasts={"int32": "as_int", "int64": "as_long", "float32": "as_float", "float64": "as_double"},
    spaces={"global": "__global ", "shared": "__local "},
    shared_array="__local {type} {name}[{count}] __attribute__((aligned(16)));",
    # NVIDIA's compiler ignores the budget of registers in its options if the group's size is stated.
    signature="#ifndef HAS_REGISTER_BUDGET\n{bounds}\n#endif\n__kernel void {name}({parameters})",
    bounds=lambda kernel: f"__attribute__((reqd_work_group_size({kernel.group_size}, 1, 1)))",
    # A buffer cannot be passed at an offset, so each comes with one.
    pointer_parameter="{type}* restrict {name}_buffer, long {name}_offset",
    pointer_prologue="{type}* const {name} = {name}_buffer + {name}_offset;",
    read_only_load="*({})",
    global_offset="{}",
    join_halves=tuple(
        f"({low} | {high})" for high in ("{1} << 16", "({1} & 0xffff0000u)") for low in ("({0} & 0xffffu)", "{0} >> 16")
    ),
    group="((int)get_group_id(0))",
    thread="((int)get_local_id(0))",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    helpers=_HELPERS,
)


def opencl_dialect(target: GpuTarget) -> Dialect:
    return replace(_DIALECT, helpers={**_HELPERS, **integer_helpers("", "mul_hi", target.dot_products)})
