"""Quick checks of what OpenCL drivers most often get wrong. Each feature is used only once it has passed."""

from typing import Any

import numpy as np
import pyopencl as cl

from depthwise.errors import DeviceError

# How a PoCL device's version ends when the driver is older than the CPU.
_UNKNOWN_CPU = "-generic"
_ZEROS = "__kernel void check(__global int* values) { values[get_global_id(0)] = 0; }"
_HALVES = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
__kernel void check(__global half* values) {
  size_t i = get_global_id(0);
  vstore2(vload2(i, values) * vload2(i + 4, values) + vload2(i + 8, values), i, values);
}"""
_TEXELS = """__kernel void check(__global float4* values, __read_only image2d_t source) {
  const sampler_t sampler = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
  int i = get_global_id(0);
  values[i] = read_imagef(source, sampler, (int2)(i % 2, i / 2));
}"""


def build_quietly(context: Any, devices: list[Any], code: str | bytes, options: list[str]) -> Any:
    """Build from source or a binary. `Program.build` gives warnings that no filter can hide from just one thread."""
    raw: Any = cl._cl._Program
    program = raw(context, code) if isinstance(code, str) else raw(context, devices, [code])
    try:
        program._build(" ".join(options).encode(), devices)
    except cl.Error as error:
        log = program.get_build_info(devices[0], cl.program_build_info.LOG)
        raise DeviceError(f"OpenCL could not compile a kernel ({error}):\n{log[:2000]}") from error
    return cl.Program(program)


def _run(context: Any, handle: Any, source: str, values: Any, threads: int, *arguments: Any) -> Any:
    queue, result = cl.CommandQueue(context, handle), np.empty_like(values)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    program = build_quietly(context, [handle], source, ["-w"])
    cl.Kernel(program, "check")(queue, (threads,), None, buffer, *arguments)
    cl.enqueue_copy(queue, result, buffer)
    return result


def compiles(handle: Any) -> bool:
    """Say whether a device can compile. Only PoCL is tried, since it lists CPUs that it does not know."""
    if not handle.version.strip().endswith(_UNKNOWN_CPU):
        return True
    try:
        build_quietly(cl.Context([handle]), [handle], _ZEROS, ["-w"])
    except (cl.Error, DeviceError):
        return False
    return True


def half_arithmetic_fault(context: Any, handle: Any) -> str | None:
    values = (np.arange(24, dtype=np.float16) - 9) / 4
    try:
        result = _run(context, handle, _HALVES, values, 4)[:8]
    except (cl.Error, DeviceError) as error:
        return f"its driver fails on a small kernel of half arithmetic ({str(error).splitlines()[0]})"
    is_right = np.array_equal(result, values[:8] * values[8:16] + values[16:])
    return None if is_right else "its driver's half arithmetic gives wrong results"


def aliases_buffers(context: Any, handle: Any) -> bool:
    """Say whether an image can be made of a buffer's own memory, and then shows what is later written to the buffer."""
    if "cl_khr_image2d_from_buffer" not in handle.extensions.split():
        return False
    try:
        texels = np.arange(2 * max(2, pitch_alignment(handle)) * 4, dtype=np.float32).reshape(2, -1, 4)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, texels.nbytes)
        layout = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
        image = cl.create_image(
            context, cl.mem_flags.READ_ONLY, layout, (texels.shape[1], 2), texels.strides[:1], buffer=buffer
        )
        cl.enqueue_copy(cl.CommandQueue(context, handle), buffer, texels)
        return np.array_equal(_run(context, handle, _TEXELS, np.zeros((2, 2, 4), np.float32), 4, image), texels[:, :2])
    except (cl.Error, DeviceError):
        return False


def pitch_alignment(handle: Any) -> int:
    """Return the texels that must divide the rows of an image that is made of a buffer."""
    return max(1, int(handle.get_info(cl.device_info.IMAGE_PITCH_ALIGNMENT)))
