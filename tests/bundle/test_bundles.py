"""Bundles at work: from Python and C, with threads and forks, on other processors, and when they are damaged."""

import json
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import bundles
import numpy as np
import pytest
from processes import run_python

import depthwise as dw
from depthwise.bundle.export import export

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests use Linux's tools")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it exports for this machine, and emulates x86")


def _exported(net, folder, **options):
    path = net.save(folder)
    export(path, folder / "net", **options)
    model = dw.load(path, dtype=options.get("dtype"))
    calls = [bundles.inputs_for(model.inputs, seed) for seed in range(2)]
    return SimpleNamespace(path=path, folder=folder / "net", calls=calls, expected=[model(*each) for each in calls])


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return _exported(bundles.float_net(), tmp_path_factory.mktemp("with space é"))


@pytest.fixture
def copied(floats, tmp_path):
    """The bundle in another place, under another name."""
    return shutil.copytree(floats.folder, tmp_path / "moved")


def _assert_same(results, expected):
    assert [(each.shape, each.dtype) for each in results] == [(each.shape, each.dtype) for each in expected]
    assert bundles.joined([results]) == bundles.joined([expected])


@pytest.mark.parametrize("threads", [None, 1, 1000])
def test_a_bundle_gives_the_bits_of_load(floats, copied, threads):
    model = bundles.imported(copied).load(threads)
    results = [model(*inputs) for inputs in floats.calls]
    for found, expected in zip(results, floats.expected, strict=True):
        _assert_same(found, expected)
    dw.set_num_threads(threads)
    assert model.threads == dw.get_num_threads()
    assert (model.inputs, model.outputs) == (dw.load(floats.path).inputs, dw.load(floats.path).outputs)


@pytest.mark.parametrize(("net", "dtype"), [(bundles.quantized_net, None), (bundles.float_net, "float16")])
def test_smaller_types_give_the_bits_of_load(tmp_path, net, dtype):
    exported = _exported(net(), tmp_path, dtype=dtype)
    model = bundles.imported(exported.folder).load()
    _assert_same(model(*exported.calls[0]), exported.expected[0])
    assert model.inputs[0].quantization == (None if dtype else (np.float32(0.05), 3))


def test_inputs_may_be_named_strided_or_swapped(floats):
    (x, gain), model = floats.calls[0], bundles.imported(floats.folder).load()
    _assert_same(model(x1=gain.astype(">f4"), x0=np.asfortranarray(x)), floats.expected[0])
    _assert_same(model(x, x1=gain), floats.expected[0])


def test_wrong_inputs_are_named(floats):
    (x, gain), loader = floats.calls[0], bundles.imported(floats.folder)
    model = loader.load()
    with pytest.raises(TypeError, match="input 'x0' has type float64, and the model takes float32"):
        model(x.astype("f8"), gain)
    with pytest.raises(ValueError, match=r"'x0' has shape \(1, 48, 48, 8\), .* exported for \(1, 8, 48, 48\)"):
        model(x.transpose(0, 2, 3, 1), gain)
    for arguments, named in (([x], {}), ([x, gain, x], {}), ([x], {"x0": x}), ([x, gain], {"other": x})):
        with pytest.raises(TypeError, match=r"takes 2 inputs \('x0', 'x1'\)"):
            model(*arguments, **named)
    with pytest.raises(ValueError, match="threads is 0"):
        loader.load(0)


def test_threads_may_share_a_model(floats):
    model, turns = bundles.imported(floats.folder).load(), [0, 1] * 100
    with ThreadPoolExecutor(4) as pool:
        for turn, results in zip(turns, pool.map(lambda turn: model(*floats.calls[turn]), turns), strict=True):
            _assert_same(results, floats.expected[turn])


def test_a_streaming_model_keeps_its_own_state_until_it_is_reset(tmp_path):
    export(bundles.streaming_net().save(tmp_path), tmp_path / "net")
    loader, ones = bundles.imported(tmp_path / "net"), np.ones((1, 4), np.float32)
    first, second = loader.load(), loader.load()
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: first(ones)[0][0, 3], range(200))) == list(range(6, 206))
    assert second(ones)[0].tolist() == [[6] * 4]
    first.reset()
    assert [first(ones)[0][0, 0], second(ones)[0][0, 0]] == [6, 7]


def test_it_needs_numpy_alone_and_has_threads_after_a_fork(floats):
    code = f"""
        import os, pickle, sys
        sys.modules.update(dict.fromkeys(["depthwise", "llvmlite", "ml_dtypes", "onnx", "ziglang"]))
        sys.path.insert(0, {str(floats.folder.parent)!r})
        import net, numpy as np
        model = pickle.loads(pickle.dumps(net.load()))
        inputs = [np.ones(each.shape, each.dtype) for each in model.inputs]
        def run():
            before = len(os.listdir("/proc/self/task"))
            return model(*inputs)[0].tobytes(), len(os.listdir("/proc/self/task")) > before
        first = run()
        if not os.fork():
            os._exit(run() != first)
        print(os.wait()[1], first[1] == (model.threads > 1), run()[0] == first[0])
    """
    assert run_python(code, PYTHONDONTWRITEBYTECODE="1") == "0 True True"


def test_the_variable_sets_the_threads(floats, monkeypatch):
    loader = bundles.imported(floats.folder)
    monkeypatch.setenv("DEPTHWISE_NUM_THREADS", "1")
    assert loader.load().threads == 1
    monkeypatch.setenv("DEPTHWISE_NUM_THREADS", "two")
    with pytest.raises(loader.Error, match="DEPTHWISE_NUM_THREADS is 'two'"):
        loader.load()


def _changed(**fields):
    return lambda content: json.dumps(json.loads(content) | fields).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.bin", lambda content: content[:-1], "weights.bin is damaged"),
        ("weights.bin", lambda content: content + b"\0", "weights.bin is damaged"),
        ("weights.bin", lambda content: content[8:] + content[:8], "weights.bin is damaged"),
        ("weights.bin", None, "weights.bin cannot be read: No such file"),
        ("libnet.so", lambda content: content[:5000], "libnet.so is damaged"),
        ("libnet.so", None, "libnet.so cannot be read"),
        ("bundle.json", lambda content: content[:50], "bundle.json is damaged"),
        ("bundle.json", _changed(format=2), "format version 2, and its loader 1"),
        (
            "bundle.json",
            _changed(target="aarch64-macos:apple-m1"),
            r"for aarch64-macos:apple-m1, .* --target \w+-linux",
        ),
    ],
)
def test_damage_is_an_error(copied, name, damage, message):
    path, loader = copied / name, bundles.imported(copied)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(loader.Error, match=message):
        loader.load()


def test_a_process_does_not_mix_two_exports_to_one_folder(tmp_path):
    exported = _exported(bundles.float_net(), tmp_path)
    loader = bundles.imported(exported.folder)
    model = loader.load()
    export(bundles.quantized_net().save(tmp_path), exported.folder)
    with pytest.raises(loader.Error, match="exported again after this process loaded its library"):
        loader.load()
    _assert_same(model(*exported.calls[0]), exported.expected[0])


@pytest.mark.parametrize(("compiler", "flags"), [("gcc", ["-std=c99"]), ("g++", ["-xc++"])])
def test_a_c_program(floats, tool, compiler, flags):
    program = bundles.build_program(tool(compiler), floats.folder, *flags)
    done, results = bundles.run_program([program], floats.folder, floats.calls)
    assert done.returncode == 0 and results == bundles.joined(floats.expected)
    assert done.stdout.splitlines() == [
        "the model is NULL; open it first",
        "output_count is 0, and the model has 3",
        "input 'x0' has 73727 bytes, and needs 73728, for float32 of shape (1, 8, 48, 48)",
        str(dw.get_num_threads()),
    ]


@on_x86
def test_an_older_x86_is_told_what_it_lacks_and_runs_the_plainest_target(tmp_path, tool):
    emulated, outcomes = [tool("qemu-x86_64"), "-cpu", "Nehalem", tmp_path / "program"], []
    for target in ("x86_64-linux:x86-64-v3", "x86_64-linux"):
        exported = _exported(bundles.quantized_net(), tmp_path, target=target)
        bundles.build_program(tool("gcc"), exported.folder)
        outcomes.append(bundles.run_program(emulated, exported.folder, exported.calls))
    (refused, _), (done, results) = outcomes
    assert refused.returncode == 3 and "lacks avx, f16c, fma, avx2, bmi2;" in refused.stderr
    assert done.returncode == 0 and results == bundles.joined(exported.expected)


def _on_arm(exported, cpu, tool):
    program = bundles.build_program(tool("aarch64-linux-gnu-gcc"), exported.folder)
    command = [tool("qemu-aarch64"), "-L", bundles.ARM_ROOT, "-cpu", cpu, program]
    return bundles.run_program(command, exported.folder, exported.calls)


def _has_dot_products(bundle):
    instructions = np.frombuffer((content := (bundle / "libnet.so").read_bytes()), "<u4", len(content) // 4)
    return np.count_nonzero(instructions & 0xFFE0FC00 == 0x4E809400) > 3  # SDOT Vd.4S, Vn.16B, Vm.16B


def test_an_arm_bundle_uses_dot_products_and_says_where_they_are_missing(tmp_path, tool):
    exported = _exported(bundles.quantized_net(), tmp_path, target="aarch64-linux:cortex-a76")
    done, results = _on_arm(exported, "cortex-a76", tool)
    assert done.returncode == 0 and results == bundles.joined(exported.expected)
    assert _has_dot_products(exported.folder)
    refused, _ = _on_arm(exported, "cortex-a53", tool)
    assert refused.returncode == 3
    assert "lacks dotprod; export it again on this machine, or with --target aarch64-linux" in refused.stderr


def test_a_float_bundle_on_the_plainest_arm(tmp_path, tool):
    exported = _exported(bundles.float_net(), tmp_path, target="aarch64-linux")
    done, results = _on_arm(exported, "cortex-a53", tool)
    expected = exported.expected[0][0].ravel()
    assert done.returncode == 0
    np.testing.assert_allclose(np.frombuffer(results, "f4", expected.size), expected, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "files"),
    [
        ("aarch64-macos:apple-m1", {"libnet.dylib": b"\xcf\xfa\xed\xfe"}),
        ("x86_64-windows:x86-64-v4", {"net.dll": b"MZ", "net.lib": b"!<arch>"}),
    ],
)
def test_other_systems_link(tmp_path, target, files):
    export(bundles.quantized_net().save(tmp_path), tmp_path / "net", target)
    for name, start in files.items():
        content = (tmp_path / "net" / name).read_bytes()
        assert content.startswith(start) and b"run" in content


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "models/tf2_mobilenet_v2_1.0_224_ptq.tflite",
        "models/version-RFB-320.onnx",
        "more_models/selfie_segmentation_landscape.tflite",
        "more_models/microwakeword_v2_okay_nabu.tflite",
        "more_models/lyragan.tflite",
    ],
)
def test_trained_models_give_the_bits_of_load(data, tmp_path, name):
    export(data / name, tmp_path / "net")
    model, loaded = bundles.imported(tmp_path / "net").load(), dw.load(data / name)
    for seed in range(4):
        inputs = bundles.inputs_for(model.inputs, seed)
        _assert_same(model(*inputs), loaded(*inputs))


@pytest.mark.full
def test_mobilenet_on_an_emulated_board(data, tmp_path, tool):
    trained = SimpleNamespace(save=lambda folder: data / "models" / "tf2_mobilenet_v2_1.0_224_ptq.tflite")
    exported = _exported(trained, tmp_path, target="aarch64-linux:cortex-a76")
    done, results = _on_arm(exported, "cortex-a76", tool)
    assert done.returncode == 0 and results == bundles.joined(exported.expected)
