"""The few functions and constants of OpenGL ES 3.1 that computing needs. All want a current context."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_int64, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

from depthwise.errors import DeviceError, OutOfMemoryError
from depthwise.runtimes.gles import egl

RENDERER, VERSION, EXTENSIONS = 0x1F01, 0x1F02, 0x1F03
STORAGE_BUFFER, COPY_READ_BUFFER, COPY_WRITE_BUFFER = 0x90D2, 0x8F36, 0x8F37
STATIC_DRAW, STREAM_READ, MAP_READ_BIT = 0x88E4, 0x88E1, 0x1
STORAGE_BARRIER_BIT, BUFFER_UPDATE_BARRIER_BIT = 0x2000, 0x200
MAX_STORAGE_BLOCK_SIZE, STORAGE_OFFSET_ALIGNMENT, MAX_WORK_GROUP_COUNT = 0x90DE, 0x90DF, 0x91BE
MAX_SHARED_MEMORY_SIZE = 0x8262
_COMPUTE_SHADER, _COMPILE_STATUS, _LINK_STATUS, _OUT_OF_MEMORY = 0x91B9, 0x8B81, 0x8B82, 0x505
_TIME_ELAPSED, _QUERY_RESULT, _GPU_DISJOINT = 0x88BF, 0x8866, 0x8FBB
_LOG_BYTES = 4096

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "glGetError": (c_uint,),
    "glGetString": (c_char_p, c_uint),
    "glGetInteger64v": (None, c_uint, c_void_p),
    "glGetIntegerv": (None, c_uint, c_void_p),
    "glGetIntegeri_v": (None, c_uint, c_uint, c_void_p),
    "glFlush": (None,),
    "glFinish": (None,),
    "glGenBuffers": (None, c_int, c_void_p),
    "glDeleteBuffers": (None, c_int, c_void_p),
    "glBindBuffer": (None, c_uint, c_uint),
    "glBindBufferRange": (None, c_uint, c_uint, c_uint, c_ssize_t, c_ssize_t),
    "glBufferData": (None, c_uint, c_ssize_t, c_void_p, c_uint),
    "glBufferSubData": (None, c_uint, c_ssize_t, c_ssize_t, c_void_p),
    "glCopyBufferSubData": (None, c_uint, c_uint, c_ssize_t, c_ssize_t, c_ssize_t),
    "glMapBufferRange": (c_void_p, c_uint, c_ssize_t, c_ssize_t, c_uint),
    "glUnmapBuffer": (ctypes.c_ubyte, c_uint),
    "glCreateShader": (c_uint, c_uint),
    "glShaderSource": (None, c_uint, c_int, c_void_p, c_void_p),
    "glCompileShader": (None, c_uint),
    "glGetShaderiv": (None, c_uint, c_uint, c_void_p),
    "glGetShaderInfoLog": (None, c_uint, c_int, c_void_p, c_void_p),
    "glDeleteShader": (None, c_uint),
    "glCreateProgram": (c_uint,),
    "glAttachShader": (None, c_uint, c_uint),
    "glLinkProgram": (None, c_uint),
    "glGetProgramiv": (None, c_uint, c_uint, c_void_p),
    "glGetProgramInfoLog": (None, c_uint, c_int, c_void_p, c_void_p),
    "glDeleteProgram": (None, c_uint),
    "glUseProgram": (None, c_uint),
    "glGetUniformLocation": (c_int, c_uint, c_char_p),
    "glUniform1iv": (None, c_int, c_int, c_void_p),
    "glDispatchCompute": (None, c_uint, c_uint, c_uint),
    "glMemoryBarrier": (None, c_uint),
}


@functools.cache
def library() -> ctypes.CDLL:
    return egl.load("libGLESv2.so.2", _SIGNATURES)


def check(action: str) -> None:
    code = library().glGetError()
    if code == _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"OpenGL ES could not {action}: there is not enough memory")
    if code:
        raise DeviceError(f"OpenGL ES could not {action} (error {code:#x})")


def text(name: int) -> str:
    return bytes(library().glGetString(name) or b"").decode(errors="replace")


def integer(name: int, index: int | None = None) -> int:
    wide, narrow = c_int64(), c_int()
    if index is None:
        library().glGetInteger64v(name, byref(wide))
    else:
        library().glGetIntegeri_v(name, index, byref(narrow))
    # Some drivers report 2^31 or more as a negative 32-bit number.
    value = wide.value or narrow.value
    return value % 2**32 if value < 0 else value


def _require(name: int, status: int, get: Any, get_log: Any) -> None:
    is_good, log = c_int(), ctypes.create_string_buffer(_LOG_BYTES)
    get(name, status, byref(is_good))
    if not is_good.value:
        get_log(name, _LOG_BYTES, None, log)
        raise DeviceError(f"OpenGL ES could not compile a kernel: {log.value.decode(errors='replace')}")


def build_program(source: str) -> int:
    gl = library()
    shader, program = gl.glCreateShader(_COMPUTE_SHADER), gl.glCreateProgram()
    try:
        gl.glShaderSource(shader, 1, byref(c_char_p(source.encode())), None)
        gl.glCompileShader(shader)
        _require(shader, _COMPILE_STATUS, gl.glGetShaderiv, gl.glGetShaderInfoLog)
        gl.glAttachShader(program, shader)
        gl.glLinkProgram(program)
        _require(program, _LINK_STATUS, gl.glGetProgramiv, gl.glGetProgramInfoLog)
    except DeviceError:
        gl.glDeleteProgram(program)
        raise
    finally:
        gl.glDeleteShader(shader)
    return int(program)


def device_seconds(commands: Callable[[], object]) -> float | None:
    """Time with GL_EXT_disjoint_timer_query. Return None if something, such as a change of clock, spoiled it."""

    def function(name: str, *parameters: Any) -> Any:
        return egl.extension_function(f"gl{name}EXT", None, *parameters)

    query, nanoseconds, is_disjoint = c_uint(), c_uint64(), c_int()
    end = function("EndQuery", c_uint)
    function("GenQueries", c_int, c_void_p)(1, byref(query))
    library().glGetIntegerv(_GPU_DISJOINT, byref(is_disjoint))  # reading it clears it
    function("BeginQuery", c_uint, c_uint)(_TIME_ELAPSED, query)
    commands()
    end(_TIME_ELAPSED)
    library().glFinish()
    function("GetQueryObjectui64v", c_uint, c_uint, c_void_p)(query, _QUERY_RESULT, byref(nanoseconds))
    function("DeleteQueries", c_int, c_void_p)(1, byref(query))
    library().glGetIntegerv(_GPU_DISJOINT, byref(is_disjoint))
    return None if is_disjoint.value or not nanoseconds.value else nanoseconds.value * 1e-9
