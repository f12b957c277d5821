"""Headless OpenGL ES contexts, through EGL. Each lives on a thread of its own, so no caller's GL state is touched."""

import atexit
import ctypes
import functools
import glob
import os
import queue
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any, TypeVar

from depthwise.errors import DeviceError
from depthwise.runtimes import exits

T = TypeVar("T")

HOW_TO_GET_ONE = (
    "install your GPU's EGL and OpenGL ES driver, or on Debian one for the CPU with: "
    "apt-get install libegl1 libgles2 libegl-mesa0 libgl1-mesa-dri"
)
NONE, EXTENSIONS, OPENGL_ES_API = 0x3038, 0x3055, 0x30A0
_SURFACE_TYPE, _RENDERABLE_TYPE, _OPENGL_ES3_BIT = 0x3033, 0x3040, 0x40
_MAJOR_VERSION, _MINOR_VERSION = 0x3098, 0x30FB
_PLATFORM_DEVICE, _PLATFORM_SURFACELESS, _PLATFORM_GBM = 0x313F, 0x31DD, 0x31D7
_MOST_DEVICES = 64
# The result's type, and then the parameters'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "eglGetError": (c_int,),
    "eglGetProcAddress": (c_void_p, c_char_p),
    "eglQueryString": (c_char_p, c_void_p, c_int),
    "eglInitialize": (c_uint, c_void_p, c_void_p, c_void_p),
    "eglBindAPI": (c_uint, c_uint),
    "eglChooseConfig": (c_uint, c_void_p, c_void_p, c_void_p, c_int, c_void_p),
    "eglCreateContext": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "eglDestroyContext": (c_uint, c_void_p, c_void_p),
    "eglMakeCurrent": (c_uint, c_void_p, c_void_p, c_void_p, c_void_p),
}
# Neither a driver's threads nor a context's own survive a fork, so waiting for them in the child would hang.
_PROCESS = os.getpid()


def load(name: str, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(name)
        for function, (result, *parameters) in signatures.items():
            getattr(loaded, function).restype, getattr(loaded, function).argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise DeviceError(f"{name} could not be loaded ({error}); {HOW_TO_GET_ONE}") from error
    return loaded


@functools.cache
def library() -> ctypes.CDLL:
    return load("libEGL.so.1", _SIGNATURES)


def extension_function(name: str, result: Any, *parameters: Any) -> Any:
    address = library().eglGetProcAddress(name.encode())
    if not address:
        raise DeviceError(f"the EGL driver has no {name}")
    return ctypes.CFUNCTYPE(result, *parameters)(address)


def _checked(result: T, action: str) -> T:
    if not result:
        raise DeviceError(f"EGL could not {action} (error {library().eglGetError():#x})")
    return result


def _attributes(*values: int) -> Any:
    return (c_int * (len(values) + 1))(*values, NONE)


def _devices() -> Iterator[int | None]:
    handles, count = (c_void_p * _MOST_DEVICES)(), c_int()
    query = extension_function("eglQueryDevicesEXT", c_uint, c_int, c_void_p, c_void_p)
    _checked(query(_MOST_DEVICES, handles, byref(count)), "list its devices")
    yield from handles[: count.value]


def _render_nodes() -> Iterator[int | None]:
    for path in sorted(glob.glob("/dev/dri/renderD*")):
        gbm = load("libgbm.so.1", {"gbm_create_device": (c_void_p, c_int)})
        try:
            descriptor = os.open(path, os.O_RDWR)
        except OSError:
            continue
        if device := gbm.gbm_create_device(descriptor):
            yield device
        else:
            os.close(descriptor)


# In order of preference: how each platform's extension's name ends, its number, and its native displays.
PLATFORMS: dict[str, tuple[int, Callable[[], Iterator[int | None]]]] = {
    "platform_device": (_PLATFORM_DEVICE, _devices),
    "platform_surfaceless": (_PLATFORM_SURFACELESS, lambda: iter([None])),
    "platform_gbm": (_PLATFORM_GBM, _render_nodes),
}


def displays(platform: str) -> list[int]:
    """Return one platform's displays. They are never terminated, since the user's own contexts may share them."""
    if platform.encode() not in (library().eglQueryString(None, EXTENSIONS) or b""):
        return []
    number, natives = PLATFORMS[platform]
    get = extension_function("eglGetPlatformDisplayEXT", c_void_p, c_uint, c_void_p, c_void_p)
    return [display for native in natives() if (display := get(number, native, None))]


class Context:
    """An OpenGL ES 3.1 context, and the thread that runs all its commands in the order in which they come."""

    def __init__(self, display: int) -> None:
        self._display, self._handle = display, None
        self._is_current = self._is_exiting = False
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="depthwise-gles", daemon=True).start()
        try:
            self._wait_for(self._create)
        except DeviceError:
            self._jobs.put(None)
            raise
        atexit.register(self._before_exit)

    def run(self, job: Callable[[], T]) -> T:
        """Call a function with the context current. This waits for the driver, and not for the device."""

        def with_context() -> T:
            self._make_current(True)
            return job()

        with exits.gate:
            return self._wait_for(with_context)

    def post(self, job: Callable[[], object]) -> None:
        """Queue a finalizer's cleaning up, without waiting for it. It is skipped once the process is ending."""
        if not self._is_exiting:
            self._jobs.put(job)

    def close(self) -> None:
        atexit.unregister(self._before_exit)
        self._before_exit()
        self._wait_for(lambda: library().eglDestroyContext(self._display, self._handle))
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it may be all that keeps a buffer alive

    def _wait_for(self, job: Callable[[], T]) -> T:
        if os.getpid() != _PROCESS:
            raise DeviceError("OpenGL ES cannot be used after a fork; start the process with the 'spawn' method")
        # Ctrl-C can leave a Future's lock held, which would stop the context's thread for good.
        answers: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

        def answer() -> None:
            try:
                answers.put(job())
            except Exception as error:
                answers.put(error)

        self._jobs.put(answer)
        if isinstance(outcome := answers.get(), Exception):
            raise outcome
        return outcome

    def _create(self) -> None:
        egl, config, count = library(), c_void_p(), c_int()
        _checked(egl.eglInitialize(self._display, None, None), "initialise a display")
        _checked(egl.eglBindAPI(OPENGL_ES_API), "select OpenGL ES")
        wanted = _attributes(_SURFACE_TYPE, 0, _RENDERABLE_TYPE, _OPENGL_ES3_BIT)
        egl.eglChooseConfig(self._display, wanted, byref(config), 1, byref(count))
        # Where nothing matches, `config` stays null, which most drivers take for a context that draws nothing.
        handle = egl.eglCreateContext(self._display, config, None, _attributes(_MAJOR_VERSION, 3, _MINOR_VERSION, 1))
        self._handle = _checked(handle, "create an OpenGL ES 3.1 context")

    def _make_current(self, is_wanted: bool) -> None:
        if is_wanted != self._is_current:
            handle = self._handle if is_wanted else None
            _checked(library().eglMakeCurrent(self._display, None, None, handle), "use a context with no surface")
            self._is_current = is_wanted

    def _before_exit(self) -> None:
        """Drivers take themselves apart at exit, which they must not do under a thread that is using them."""
        self._is_exiting = True
        if os.getpid() == _PROCESS:
            self._wait_for(lambda: self._make_current(False))
