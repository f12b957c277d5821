"""CUDA C++ for NVRTC. It includes no header, so no toolkit is needed; the rest is inline PTX."""

from depthwise.ir import Kernel, ceil_div
from depthwise.printers.clike import Dialect
from depthwise.printers.clike_integers import integer_helpers
from depthwise.target import GpuTarget

_INLINE = "__device__ __forceinline__"
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_SHARED_ADDRESS = '"r"((unsigned)__cvta_generic_to_shared(shared))'
# A read-only load may be moved above the wait itself, but not above a loop. No launch has a second axis to repeat it.
_WAIT_FOR_EARLIER = f"""{_INLINE} void wait_for_earlier_kernels() {{
  asm volatile("{{ .reg .pred repeats; again: griddepcontrol.wait; setp.gt.u32 repeats, %0, 1; @repeats bra again; }}"
      :: "r"(gridDim.y) : "memory");
}}"""


def _extremes(has_nan_forms: bool) -> dict[str, str]:
    helpers = {}
    for name, order in (("min", "<"), ("max", ">")):
        portable = f"return b {order} a ? b : a;"
        native = f'asm("{name}.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a;'
        for scalar, kind, body in (
            ("float32", "float", native if has_nan_forms else portable),
            ("float64", "double", portable),
        ):
            helpers[f"{name}_{scalar}"] = f"{_INLINE} {kind} {name}_{scalar}({kind} a, {kind} b) {{ {body} }}"
    return helpers


def _conversions(has_pair_forms: bool) -> dict[str, str]:
    def to_word(ptx: str) -> str:
        return f'unsigned word; asm("{ptx}" : "=r"(word) : "f"(low), "f"(high)); return word;'

    def from_half(side: str) -> str:
        ptx = f"{{ .reg .f16 low, high; mov.b32 {{low, high}}, %1; cvt.f32.f16 %0, {side}; }}"
        return f'float value; asm("{ptx}" : "=f"(value) : "r"(word)); return value;'

    widen = {
        "low_float16": from_half("low"),
        "high_float16": from_half("high"),
        "low_bfloat16": "return __uint_as_float(word << 16);",
        "high_bfloat16": "return __uint_as_float(word & 0xffff0000u);",
    }
    narrow = {scalar: to_word(f"cvt.rn.{ptx}x2.f32 %0, %2, %1;") for scalar, ptx in _PTX_TYPES.items()}
    if not has_pair_forms:
        narrow = {
            "float16": to_word("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"),
            "bfloat16": "return round_bfloat16(low) >> 16 | (round_bfloat16(high) & 0xffff0000u);",
        }
    return {
        "round_bfloat16": f"""{_INLINE} unsigned round_bfloat16(float value) {{
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1u);
}}""",
        **{
            f"widen_{key}": f"{_INLINE} float widen_{key}(unsigned word) {{\n  {body}\n}}"
            for key, body in widen.items()
        },
        **{
            f"narrow_{key}": f"{_INLINE} unsigned narrow_{key}(float low, float high) {{\n  {body}\n}}"
            for key, body in narrow.items()
        },
    }


def _rough(name: str, instruction: str) -> str:
    body = f'asm("{instruction}.approx.ftz.f32 %0, %0;" : "+f"(value)); return value;'
    return f"{_INLINE} float {name}(float value) {{ {body} }}"


def _async_copy(size: int) -> str:
    # Only the widest form may bypass the L1 cache.
    ptx = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [%0], [%1], {size}, %2;"
    return f"""{_INLINE} void copy_async_{size}(void* shared, const void* source, bool is_real) {{
  asm volatile("{ptx}" :: {_SHARED_ADDRESS}, "l"(source), "r"(is_real ? {size} : 0) : "memory");
}}"""


def _load_matrices(count: int, name: str) -> str:
    kind, parts = ("int", ["words"]) if count == 1 else (f"int{count}", [f"words.{part}" for part in "xyzw"[:count]])
    form = f"x{count}{'.trans' * (name == 'transposed')}"
    ptx = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {{{', '.join(f'%{i}' for i in range(count))}}}, [%{count}];"
    outputs = ", ".join(f'"=r"({part})' for part in parts)
    return f"""{_INLINE} {kind} load_{name}_{count}(const void* shared) {{
  {kind} words;
  asm volatile("{ptx}" : {outputs} : {_SHARED_ADDRESS} : "memory");
  return words;
}}"""


def _matrix_product(depth: int, scalar: str) -> str:
    words = [f"a{i}" for i in range(depth // 4)] + [f"b{i}" for i in range(depth // 8)]
    operands = "{%4, %5, %6, %7}, {%8, %9}" if depth == 16 else "{%4, %5}, {%6}"
    kind, sums = _PTX_TYPES[scalar], "{%0, %1, %2, %3}"
    parameters = ", ".join([f"float& c{i}" for i in range(4)] + [f"int {word}" for word in words])
    inputs = ", ".join(f'"r"({word})' for word in words)
    return f"""{_INLINE} void matrix_product_{depth}_{scalar}({parameters}) {{
  asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 {sums}, {operands}, {sums};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : {inputs});
}}"""


def _vector(part: str, count: int) -> str:
    return {"unsigned": "uint", "long long": "longlong"}.get(part, part) + str(count)


def cuda_dialect(target: GpuTarget) -> Dialect:
    # Asynchronous copies came with compute capability 8.0, as did the other newer instructions.
    is_recent = target.async_copy

    def bounds(kernel: Kernel) -> str:
        if kernel.register_budget is None:
            return f"__launch_bounds__({kernel.group_size})"
        threads = ceil_div(kernel.group_size, target.warp) * target.warp
        by_registers = target.registers_per_unit // (kernel.register_budget * threads)
        resident = max(1, min(by_registers, target.threads_per_unit // threads, target.groups_per_unit))
        return f"__launch_bounds__({kernel.group_size}, {resident})"

    return Dialect(
        scalars={
            "bool": "bool",
            "int8": "signed char",
            "uint8": "unsigned char",
            "int16": "unsigned short",
            "int32": "int",
            "int64": "long long",
            "uint32": "unsigned",
            "uint64": "unsigned long long",
            "float16": "unsigned short",
            "bfloat16": "unsigned short",
            "float32": "float",
            "float64": "double",
        },
        vector=_vector,
        make_vector="make_{type}({parts})",
        bitcasts={
            "int32": "__float_as_int",
            "int64": "__double_as_longlong",
            "float32": "__int_as_float",
            "float64": "__longlong_as_double",
        },
        spaces={"global": "", "shared": ""},
        shared_array="{type}* const {name} = ({type}*)(group_memory + {offset});",
        signature='extern "C" __global__ void {bounds}\n{name}({parameters})',
        bounds=bounds,
        pointer_parameter="{type}* __restrict__ {name}",
        pointer_prologue="",
        read_only_load="__ldg({})",
        global_offset="settled({})",
        join_halves=tuple(f"__byte_perm({{0}}, {{1}}, 0x{high}{low})" for high in (54, 76) for low in (10, 32)),
        group="((int)blockIdx.x)",
        thread="((int)threadIdx.x)",
        barrier="wait_for_group();" if is_recent else "__syncthreads();",
        entry="wait_for_earlier_kernels();" * target.early_starts,
        helpers={
            "wait_for_earlier_kernels": _WAIT_FOR_EARLIER,
            "group_memory": "extern __shared__ __align__(128) unsigned char group_memory[];",
            "settled": f"""// Keeps the compiler from working an address out again beside each guarded access.
template <class T> {_INLINE} T* settled(T* pointer) {{
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}}""",
            "wait_for_group": f"""{_INLINE} void wait_for_group() {{
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}}""",
            "rough_exp2": _rough("rough_exp2", "ex2"),
            "rough_reciprocal": _rough("rough_reciprocal", "rcp"),
            **integer_helpers(_INLINE, "__mulhi", target.dot_products),
            "multiply_add_halves": f"""{_INLINE} unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) {{
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}}""",
            **_extremes(is_recent),
            **_conversions(is_recent),
            **{f"copy_async_{size}": _async_copy(size) for size in (4, 8, 16)},
            **{
                f"load_{name}_{count}": _load_matrices(count, name)
                for count in (1, 2, 4)
                for name in ("matrices", "transposed")
            },
            **{
                f"matrix_product_{depth}_{scalar}": _matrix_product(depth, scalar)
                for depth in (8, 16)
                for scalar in _PTX_TYPES
            },
        },
    )
