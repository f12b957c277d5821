"""What is special to OpenGL ES: its contexts, its limits, and words that threads share."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from cases import LAYOUTS, UNPADDED, Case
from processes import run_python
from sampling import on_devices
from trials import TARGETS, schedules

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.runtimes.gles import api as gles_api
from depthwise.runtimes.gles.runtime import GlesRuntime

CRAMPED, BINDING_BYTES = "gles:999", 4096


@pytest.fixture
def cramped(gles, monkeypatch):
    """The device, but with tiny bindings and few groups to an axis. A launch beyond them fails the test."""
    real, gl = runtimes.get(gles), gles_api.library()
    alignment = max(256, real.facts.binding_alignment)
    facts = replace(real.facts, binding_bytes=BINDING_BYTES, binding_alignment=alignment, groups=(2, 2))
    monkeypatch.setitem(runtimes._by_name, CRAMPED, GlesRuntime(real.context, facts, 999))
    bind, dispatch = gl.glBindBufferRange, gl.glDispatchCompute

    def checked_bind(target, index, name, start, nbytes):
        assert index < 4 and start % alignment == 0 and nbytes <= BINDING_BYTES
        bind(target, index, name, start, nbytes)

    def checked_dispatch(*groups):
        assert max(groups) <= 2
        dispatch(*groups)

    monkeypatch.setattr(gl, "glBindBufferRange", checked_bind)
    monkeypatch.setattr(gl, "glDispatchCompute", checked_dispatch)
    return CRAMPED


TOO_LARGE = {
    "batch": Case((5, 7), 3, batch=41),
    "batch_of_odd_halves": Case((5, 7), 3, batch=41, layout="NCHW", dtype="float16"),
    "rows": Case((40, 5), 7, stride=(2, 1), dilation=(2, 1), multiplier=2),
    "rows_of_padding": Case((3, 8), 8, padding=((20, 35), (1, 1)), batch=1),
    "columns_of_a_line": Case((1, 700), 3, (1, 4), padding=((0, 0), (3, 0)), layout="NLC"),
    "channels": Case((7, 9), 11, multiplier=2, layout="NCHW"),
}


@pytest.mark.parametrize("case", TOO_LARGE.values(), ids=TOO_LARGE)
def test_call_beyond_a_binding_is_cut(cramped, case):
    operands = case.operands()
    assert max(operands[0].nbytes, case.expected(*operands).astype(operands[0].dtype).nbytes) > BINDING_BYTES
    case.verify(cramped, operands)


def test_groups_beyond_an_axis_take_a_second_one_and_more_dispatches(cramped):
    # Seven groups are a full grid, a full row and one more.
    case = Case((1, 7 * 128), 1, (1, 1), batch=1, padding=UNPADDED)
    x, w, bias = case.operands()
    schedule = dw.Schedule("registers", lanes=1, rows=1, columns=1, span=1, group=128, unroll=1)
    case.check(case.plan(x, w, bias, device=cramped, schedule=schedule)(x), case.expected(x, w, bias))


@pytest.mark.parametrize(
    "case",
    [
        Case((4, 5), 2, (2, 2), batch=60),
        Case((90, 6), 2, (3, 1), batch=1, stride=(2, 1), padding=((1, 1), (0, 0))),
        pytest.param(Case((3, 32), 2, padding=((20, 35), (1, 1)), batch=1), marks=pytest.mark.full),
    ],
    ids=["batch", "rows", "rows_of_padding"],
)
def test_gradients_beyond_a_binding_are_cut(cramped, case):
    x, w, _ = case.operands()
    grad = case.normal(case.expected(x, w).shape)
    case.check_input_gradient(
        case.input_gradient(grad, w, x.shape, device=cramped), case.expected_input_gradient(grad, w)
    )
    results = case.weight_gradient(x, grad, w.shape, bias=True, device=cramped)
    case.check_weight_gradients(results, case.expected_weight_gradients(x, grad), grad)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case((4, 200)), "one image takes 25600 bytes"),
        (Case((40, 40), 1, layout="NCHW"), "one image takes 6400 bytes"),
        (Case((1, 1), 200), "the filter takes 7200 bytes"),
    ],
)
def test_what_cannot_be_cut_is_refused(cramped, case, words):
    with pytest.raises(dw.Error, match=words):
        case.verify(cramped)


def test_a_very_long_loop_is_right_or_refused(gles):
    case = Case((70001, 1), 1, (70000, 1), batch=1, padding=UNPADDED)
    if runtimes.get(gles).target.loop_turns:
        with pytest.raises(dw.Error, match="each output sums 70000 taps"):
            case.convolve(*case.operands(), device=gles)
    else:
        case.verify(gles)


def test_float64_is_refused(gles):
    with pytest.raises(TypeError, match="float64, which gles:0 lacks"):
        Case(dtype="float64").verify(gles)


QUANTIZED = {
    f"{layout}-{dtype}-{rounding}-{channels}": (layout, dtype, rounding, channels)
    for layout in LAYOUTS
    for dtype in ("int8", "uint8")
    for rounding in ("tflite", "onnx")
    for channels in (3, 6, 8)
}


@on_devices("layer", QUANTIZED, gles=6)
def test_8_bits_are_exact_whoever_shares_a_word(device, layer):
    layout, dtype, rounding, channels = layer
    case, rng, limits = Case((7, 9), channels, batch=3, layout=layout), np.random.default_rng(0), np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max + 1, case.shape, dtype)
    w, bias = rng.integers(-127, 128, (3, 3, channels), np.int8), rng.integers(-9000, 9000, channels, np.int32)
    quant = dw.Quant((0.5, 7), (rng.uniform(0.001, 0.004, channels), 0), (0.5, 100), rounding)
    expected = reference.quantized_conv2d(x, w, bias, quant, padding=case.padding, layout=layout)
    np.testing.assert_array_equal(case.convolve(x, w, bias, quant=quant, device=device), expected)


def test_onnx_rounding_rounds_the_product_first(gles):
    """Many of these products are ties once they are rounded to float32, and would not be if the rounding were fused."""
    x = np.arange(-128, 128, dtype=np.int8).reshape(1, 16, 16, 1).repeat(4, axis=3)
    w, scales = np.ones((1, 1, 4), np.int8), np.float32([0.1, 0.3, 0.7, 1 / 6])
    expected = np.rint(x * scales)
    assert (expected != np.rint(x * scales.astype(np.float64))).any()
    quant = dw.Quant((1.0, 0), (scales, 0), (1.0, 0), "onnx")
    np.testing.assert_array_equal(dw.conv2d(x, w, quant=quant, device=gles), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_that_store_whole_words_are_preferred(gles, layout):
    case = Case((8, 8), 6, (7, 7), padding=((3, 3), (3, 3)), layout=layout, dtype="float16")
    source = case.plan(*case.operands(), device=gles).source
    assert "y_words[" in source and "atomic" not in source


def test_a_barrier_in_a_loop_is_refused():
    assert "shared" in schedules(TARGETS["opencl"], "weight_gradient")
    assert "shared" not in schedules(TARGETS["gles"], "weight_gradient")


def test_arrays_pass_between_threads(gles):
    case = Case()
    x, w, bias = case.operands()

    def elsewhere(function, *arguments, **options):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments, **options).result()

    plan = elsewhere(case.plan, x, w, bias, device=gles)
    once = elsewhere(plan, elsewhere(dw.to_device, x, gles))
    twice = elsewhere(plan, once)
    case.check(elsewhere(twice.numpy), case.expected(once.numpy(), w, bias))
    case.check(once, case.expected(x, w, bias))


def test_only_a_launch_that_depends_on_another_waits_for_it(gles, monkeypatch):
    case, gl, barriers = Case(), gles_api.library(), []
    x, w, bias = case.operands()
    plan, (a, b, c) = case.plan(x, w, bias, device=gles), (dw.to_device(x, gles) for _ in range(3))
    runtime, barrier = runtimes.get(gles), gl.glMemoryBarrier
    runtime.context.run(runtime._barrier)
    monkeypatch.setattr(gl, "glMemoryBarrier", lambda bits: (barriers.append(bits), barrier(bits)))
    # Two that share only their input; a read after a write; a write after a read; a write after a write.
    for source, out, count in ((a, b, 0), (a, c, 0), (b, c, 1), (a, b, 2), (a, b, 3)):
        plan(source, out=out)
        assert len(barriers) == count


def test_a_dropped_array_is_freed(gles):
    array, runtime = dw.to_device(np.zeros(4, np.float32), gles), runtimes.get(gles)
    name = array._tensor.address[0].name

    def exists():
        return runtime.context.run(lambda: gles_api.library().glIsBuffer(name) & 1)

    assert exists()
    del array
    gc.collect()
    assert not exists()


def test_the_users_context_and_api_are_left_as_found(gles):
    code = """
        import ctypes
        import depthwise as dw
        from cases import Case
        from depthwise.runtimes.gles import api as gles_api, egl

        OPENGL_API, SCISSOR_TEST, STORAGE_BINDING = 0x30A2, 0xC11, 0x90D3
        lib, gl = egl.library(), gles_api.library()
        lib.eglGetCurrentContext.restype = ctypes.c_void_p
        displays = (display for platform in egl.PLATFORMS for display in egl.displays(platform))
        display = next(each for each in displays if lib.eglInitialize(each, None, None))
        own = lib.eglCreateContext(display, None, None, (ctypes.c_int * 3)(0x3098, 3, egl.NONE))
        assert own and lib.eglMakeCurrent(display, None, None, own)
        gl.glEnable(SCISSOR_TEST)
        lib.eglBindAPI(OPENGL_API)  # a driver with no desktop OpenGL refuses this
        api = lib.eglQueryAPI()
        Case().verify("gles")
        assert lib.eglQueryAPI() == api
        lib.eglBindAPI(egl.OPENGL_ES_API)
        assert lib.eglGetCurrentContext() == own
        print(gl.glIsEnabled(SCISSOR_TEST) & 1, gles_api.integer(STORAGE_BINDING), gl.glGetError())
    """
    assert run_python(code) == "1 0 0"


def test_without_the_device_platform_the_next_is_tried(gles):
    code = """
        from cases import Case
        from depthwise.runtimes.gles import egl
        del egl.PLATFORMS["platform_device"]
        Case().verify("gles")
        print("verified")
    """
    if "Mesa" not in runtimes.get(gles).facts.version:
        pytest.skip("only Mesa is sure to have the surfaceless platform")
    assert run_python(code) == "verified"


_ASK_FOR_GLES = """
        import depthwise as dw
        assert "gles" not in [device.backend for device in dw.devices()]
        try:
            dw.conv1d([[1.0]], [[1.0]], device="gles")
        except dw.DeviceError as error:
            print(error)
"""


def test_a_missing_library_says_how_to_get_it():
    code = """
        import ctypes
        load = ctypes.CDLL.__init__
        ctypes.CDLL.__init__ = lambda self, name, *a, **k: load(self, name and name.replace("EGL", "Absent"), *a, **k)
    """
    reason = run_python(code + _ASK_FOR_GLES)
    assert "libEGL.so.1 could not be loaded" in reason and "apt-get install" in reason


def test_a_missing_driver_says_how_to_get_one(gles, tmp_path):
    reason = run_python(_ASK_FOR_GLES, __EGL_VENDOR_LIBRARY_FILENAMES=str(tmp_path / "absent.json"))
    assert "no OpenGL ES 3.1 driver was found" in reason and "apt-get install" in reason
