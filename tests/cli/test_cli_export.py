"""`depthwise export`."""

import os
import shlex
import sys

import bundles
import numpy as np
import pytest
from test_cli import assert_refused, command  # noqa: F401

import depthwise as dw
from depthwise.bundle import zig

FILES = ["__init__.py", "bundle.json", "libnet.so", "net.h", "weights.bin"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the library's name is Linux's")


@pytest.fixture
def export(command, tmp_path, monkeypatch):  # noqa: F811
    """Runs the command in a folder that has net.onnx, whose image size is open, and net.tflite."""
    monkeypatch.chdir(tmp_path)
    bundles.float_net(("n", 8, "h", "w")).save(tmp_path)
    bundles.quantized_net().save(tmp_path)
    return lambda *arguments: command("export", *arguments)


def _contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_says_what_it_wrote_and_replaces_an_earlier_bundle(export, tmp_path):
    (tmp_path / "net").mkdir()
    for _ in range(2):
        status, out, err = export("net.tflite", "--output", "net")
        assert (status, err) == (0, "") and sorted(os.listdir("net")) == FILES
        (tmp_path / "net" / "__pycache__").mkdir()
    assert "input t0: int8 1×32×32×16" in out and "import net" in out
    assert sorted(os.listdir()) == ["net", "net.onnx", "net.tflite"]


@pytest.mark.parametrize("shape", ["2,8,5,7", "x0=2x8x5x7"])
def test_open_sizes_come_from_an_option(export, tmp_path, shape):
    assert export("net.onnx", "--output", "3-d net", "--shape", shape)[0] == 0
    model = bundles.imported(tmp_path / "3-d net").load()
    inputs = bundles.inputs_for(model.inputs)
    assert inputs[0].shape == (2, 8, 5, 7) and (tmp_path / "3-d net" / "net_3_d_net.h").exists()
    np.testing.assert_array_equal(model(*inputs)[0], dw.load("net.onnx")(*inputs)[0])


def test_handed_over_operators_are_refused_with_the_option_that_cuts_them_off(export, tmp_path):
    net = bundles.float_net()
    net.nodes[3].output[0] = "a, b"
    del net.nodes[4:]
    net.add("TopK", "a, b", [2], count=2)
    outcome = export(net.save(tmp_path), "--output", "net")
    assert_refused(outcome, "a bundle cannot: TopK; keep what lies before them with --outputs")
    assert not (tmp_path / "net").exists()
    assert export("net.onnx", "--output", "net", *shlex.split(outcome[2].rpartition(" with ")[2]))[0] == 0
    model = bundles.imported(tmp_path / "net").load()
    inputs = bundles.inputs_for(model.inputs)
    np.testing.assert_array_equal(model(*inputs), dw.load("net.onnx", outputs=["a, b"])(*inputs))


def test_names_from_the_file_are_only_data(export, tmp_path):
    net, name = bundles.quantized_net(), 'a"*/\n#error ??/ \\ é%s net_run'
    net.graph.tensors[0].name = name
    assert export(net.save(tmp_path), "--output", "net")[0] == 0
    assert bundles.imported(tmp_path / "net").load().inputs[0].name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["net.onnx"],
            "'x0' has shape ?,8,?,?, and a bundle's sizes are fixed; give them as in --shape x0=1,8,256,256",
        ),
        (["net.onnx", "--shape", "1,3,5,5"], "--shape is 1,3,5,5, and input 'x0' has shape ?,8,?,?"),
        (["net.onnx", "--shape", "1,8,0,5"], "give positive sizes"),
        (["net.onnx", "--shape", "y=1,8,5,5"], "one shape for each of the inputs, 'x0', 'x1'"),
        (["net.onnx", "--shape", "1,8,99999,99999"], "elements"),
        (["net.tflite", "--target", "riscv64-linux"], "give ARCHITECTURE-SYSTEM[:PROCESSOR]"),
        (["net.tflite", "--target", "aarch64-linux:haswell"], "'haswell', which is unknown on aarch64"),
        (["net.tflite", "--dtype", "int8"], "--dtype is 'int8'"),
        (["absent.tflite"], "absent.tflite cannot be read"),
        (["net.tflite", "--output", "absent/net"], "there is no folder"),
        (["net.tflite", "--output", "net.onnx"], "net.onnx is a file"),
        (["net.tflite", "--output", "."], "the current folder"),
        (["net.tflite", "--output", ".."], "neither empty nor a bundle"),
        (["net.tflite", "--output", "json"], "would hide Python's module json"),
    ],
)
def test_refusals_write_nothing(export, arguments, message):
    assert_refused(export("--output", "net", *arguments), message)
    assert sorted(os.listdir()) == ["net.onnx", "net.tflite"]


def test_a_missing_linker_is_named(export, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert_refused(export("net.tflite", "--output", "net"), "pip install ziglang")


def test_the_users_files_are_never_replaced(export, tmp_path):
    export("net.tflite", "--output", "net")
    (tmp_path / "net" / "main.c").write_text("mine")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "bundle.json").write_text('{"files": []}')
    before = _contents(tmp_path)
    assert_refused(export("net.tflite", "--output", "net"), "holds main.c beside its bundle")
    assert_refused(export("net.tflite", "--output", "other"), "neither empty nor a bundle")
    assert _contents(tmp_path) == before


@pytest.mark.parametrize("stage", ["linking", "writing", "moving"])
def test_a_failure_leaves_the_earlier_bundle(export, tmp_path, monkeypatch, stage):
    export("net.tflite", "--output", "net")
    before, cc, rename = _contents(tmp_path), zig.cc, type(tmp_path).rename

    def full(*arguments):
        raise OSError(28, "No space left on device")

    if stage == "linking":
        monkeypatch.setattr(zig, "cc", lambda *arguments, **options: cc("absent.o", *arguments, **options))
    elif stage == "writing":
        monkeypatch.setattr(os, "fsync", full)
    else:
        monkeypatch.setattr(
            type(tmp_path), "rename", lambda old, new: (full if old.name == "new" else rename)(old, new)
        )
    outcome = export("net.onnx", "--output", "net", "--shape", "2,8,5,7")
    assert_refused(outcome, "zig cc failed" if stage == "linking" else "No space left")
    assert _contents(tmp_path) == before and sorted(os.listdir()) == ["net", "net.onnx", "net.tflite"]
