"""The FFI handlers against jaxlib's header, and programs whose tables this process never made. This needs no GPU."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from jax_cases import NHWC, W, X, assert_same, jax, lax, layer, with_gradients
from processes import run_python
from simulator import SimulatedRuntime

import depthwise as dw
import depthwise.jax as dwj
from depthwise.jax import handler, primitive, translation
from depthwise.runtimes.base import NativeEntry, Runner

ADDRESSES, STREAM = [0x1000, 0x2000, 0x7F00_0000_3000, 0x4000], 0x7F12_3456_7890


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="module")
def built():
    return {}


@pytest.fixture
def xla(tool, tmp_path_factory, built):
    """A stand-in for XLA, compiled with the installed jaxlib's header."""
    if not built:
        source, library = (
            Path(__file__).parents[1] / "support" / "ffi_caller.c",
            tmp_path_factory.mktemp("ffi") / "xla.so",
        )
        subprocess.run(
            [tool("gcc"), "-shared", "-fPIC", "-I", jax.ffi.include_dir(), source, "-o", library], check=True
        )
        built["library"] = ctypes.CDLL(str(library))
    return built["library"]


def _execute(xla, function, key, ordinal=0, stream=STREAM):
    """The error's message, or None."""
    pointer = ctypes.c_void_p
    arguments = (ctypes.c_int64(key), b"{}", ordinal, pointer(stream), (pointer * 4)(*ADDRESSES))
    has_failed = xla.execute(pointer(handler.address(function)), *arguments)
    return (ctypes.c_char * 1024).in_dll(xla, "message").value.decode() if has_failed else None


def _insert(key, device, table, runs, status=0):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def run(table, stream, addresses):
        runs.append((table, stream, addresses[:4]))
        return status

    handler.insert(key, device, Runner(None, NativeEntry(ctypes.cast(run, ctypes.c_void_p).value, table, run)))


@pytest.mark.parametrize(("function", "can_be_captured"), [("on_cpu", 0), ("on_cuda", 1)])
def test_metadata(xla, function, can_be_captured):
    answers = (ctypes.c_int * 3)()
    assert xla.ask_metadata(ctypes.c_void_p(handler.address(function)), answers) == 0
    assert list(answers) == [1, 1, can_be_captured]


def test_each_device_gets_its_table_with_xlas_stream_and_buffers(xla):
    # All of these share a bucket.
    runs, entries = [], [("on_cpu", 7, -1), ("on_cuda", 7, 0), ("on_cuda", 7, 3), ("on_cuda", 7 + 2**40, 3)]
    for table, (_, key, device) in enumerate(entries, 1):
        _insert(key, device, table, runs)
    assert [_execute(xla, *entry) for entry in entries] == [None] * 4
    assert runs == [(1, None, ADDRESSES), *((table, STREAM, ADDRESSES) for table in (2, 3, 4))]
    assert "has no kernels" in _execute(xla, "on_cuda", 7, 1)
    assert _execute(xla, "on_cuda", 7, stream=None) == "no stream"
    assert len(runs) == 4


def test_a_failed_launch_is_an_error(xla):
    _insert(8, 0, 1, [], status=700)
    assert _execute(xla, "on_cuda", 8) == "depthwise could not launch a kernel: the CUDA driver's status is 700"


def test_an_unknown_version_of_the_ffi_is_an_error(tmp_path, monkeypatch):
    header = Path("xla", "ffi", "api", "c_api.h")
    (tmp_path / header).parent.mkdir(parents=True)
    text = (jax.ffi.include_dir() / header).read_text()
    (tmp_path / header).write_text(re.sub(r"API_MINOR \d+", "API_MINOR 77", text))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    with pytest.raises(dw.DeviceError, match=r"version 0\.77 of XLA's FFI.*pip install"):
        handler.register()


def _call_described_as(change, **attributes):
    """Runs a call with a changed description, whose key is new to this process."""
    program = jax.jit(layer(dwj.conv_general_dilated)).lower(X, W).as_text()
    text = json.dumps(json.loads(re.search(r'text = "(.*?)"', program)[1].replace("\\22", '"')) | change)
    results = (jax.ShapeDtypeStruct(X.shape, X.dtype), jax.ShapeDtypeStruct((1,), np.uint8))
    attributes = {"key": np.int64(handler.content_hash(text)), "text": text} | attributes
    return np.asarray(jax.ffi.ffi_call(handler.TARGET, results)(X, W, **attributes)[0])


def test_a_missing_table_is_built_from_its_description():
    assert_same(_call_described_as({"schedules": ["another"]}), layer(lax.conv_general_dilated)(X, W))


@pytest.mark.parametrize(
    ("change", "attributes", "message"),
    [
        ({"code": "older"}, {}, "another version of depthwise"),
        ({"workspace": -1}, {}, "more scratch memory"),
        ({}, {"key": np.int64(12345)}, "key does not match"),
        ({}, {"key": np.int32(1)}, "did not make this call"),
        ({}, {"text": np.int64(1)}, "did not make this call"),
        ({}, {"more": "attributes"}, "did not make this call"),
    ],
)
def test_a_table_that_cannot_be_built_is_an_error(change, attributes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        _call_described_as(change, **attributes)


@pytest.mark.full
def test_jaxs_persistent_cache(tmp_path):
    """The second process compiles nothing, and the third must not take the first one's programs for its own."""
    code = """
        import jax_cases as cases, depthwise.jax as dwj, jax, jax.monitoring
        convolutions = (dwj.conv_general_dilated, jax.lax.conv_general_dilated)
        events, auto = [], (jax.sharding.AxisType.Auto,)
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        mesh = jax.make_mesh((4,), ("a",), auto)
        for x in (cases.X, jax.device_put(cases.X, jax.NamedSharding(mesh, jax.P("a")))):
            ours, theirs = (cases.layer(each, 1, {}) for each in convolutions)
            cases.assert_same(jax.jit(ours)(x, cases.W), theirs(cases.X, cases.W))
        print(events.count("/jax/compilation_cache/cache_misses"))
    """
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    paddings = ([(1, 1), (1, 1)], [(1, 1), (1, 1)], [(2, 0), (1, 1)])
    misses = [int(run_python(code.format(padding), **variables)) for padding in paddings]
    assert misses[0] and not misses[1] and misses[2]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("numbers", [NHWC, ("NCHW", "OIHW", "NCHW")], ids=lambda numbers: numbers[0])
def test_a_gpus_kernels_take_the_buffers_in_the_handlers_order(numbers, dtype, monkeypatch):
    gpu, computed = SimulatedRuntime(), set()

    def on_the_gpu(call, *operands):
        runner, (shape, result_dtype) = handler._prepare(call, 0)[0], call.spec(call.roles[2])
        result = np.empty(shape, result_dtype)
        buffers = [gpu.upload(np.ascontiguousarray(each), None) for each in operands]
        buffers += [gpu.allocate(nbytes, None) for nbytes in (result.nbytes, runner.workspace_bytes) if nbytes]
        runner.run(None, *(each.address for each in buffers))
        gpu.download(buffers[2].address, result, None)
        computed.add(call.computes)
        return result

    def run(call, *operands):
        laid = (each.transpose(call.memory_axes(role)) for each, role in zip(operands, call.roles, strict=False))
        return jax.numpy.asarray(on_the_gpu(call, *laid).transpose(np.argsort(call.memory_axes(call.roles[2]))))

    def eagerly(lhs, rhs, **params):
        result = jax.eval_shape(lambda: lax.conv_general_dilated_p.bind(lhs, rhs, **params))
        return translation.convolve(run, jax.numpy.asarray(lhs), jax.numpy.asarray(rhs), result, params)

    def function(x, w):
        return lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=numbers, feature_group_count=4)

    monkeypatch.setattr(handler.runtimes, "get", lambda name: gpu)
    monkeypatch.setattr(primitive.depthwise_conv_p, "impl", eagerly)
    x, w = (X, W) if numbers == NHWC else (X.transpose(0, 3, 1, 2), W.transpose(3, 2, 0, 1))
    x, w = x.astype(dtype), w.astype(dtype)
    assert_same(dwj.convert(with_gradients(function))(x, w), with_gradients(function)(x, w))
    assert computed == {"output", "input_gradient", "weight_gradient"}
