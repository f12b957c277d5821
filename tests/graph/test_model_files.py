"""Model files are untrusted: each bad one gets a `ModelError` that names it, and nothing else escapes."""

import os
import random
import warnings

import model_fuzzing
import numpy as np
import onnx
import onnx_cases
import onnx_models
import pytest
import tflite_cases
import tflite_models
from ai_edge_litert import schema_py_generated as schema
from processes import run_python

import depthwise as dw
from depthwise.errors import ModelError
from depthwise.graph import formats, limits
from depthwise.graph.passes import optimise

CASES = {".tflite": tflite_cases, ".onnx": onnx_cases}
both_formats = pytest.mark.parametrize("suffix", CASES)


def assert_refused(path, *messages):
    with pytest.raises(ModelError) as caught:
        formats.read(path)
    assert str(path) in str(caught.value)
    for message in messages:
        assert message in str(caught.value).replace(str(path), "")


def written(path, content):
    path.write_bytes(content)
    return path


def good(suffix):
    return CASES[suffix].build("classifier:float32")


@both_formats
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not a"),
    ],
)
def test_file_that_is_no_model(tmp_path, suffix, content, message):
    assert_refused(written(tmp_path / f"m{suffix}", content), message)


@both_formats
@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda path: None, "cannot be read"), (os.mkdir, "a folder"), (os.mkfifo, "not a regular file")],
    ids=["absent", "folder", "fifo"],
)
def test_path_that_is_no_file(tmp_path, suffix, make, message):
    make(tmp_path / f"m{suffix}")
    assert_refused(tmp_path / f"m{suffix}", message)


@pytest.mark.parametrize(("suffix", "name"), [(".tflite", "m.onnx"), (".onnx", "m.tflite"), (".onnx", "m.pt")])
def test_format_is_told_from_the_content(tmp_path, suffix, name):
    graph = formats.read(written(tmp_path / name, good(suffix).content()))
    assert graph.rounding == suffix[1:]


@both_formats
@pytest.mark.parametrize("kept", [0.01, 0.3, 0.7, 0.97])
def test_truncated_file(tmp_path, suffix, kept):
    content = good(suffix).content()
    assert_refused(written(tmp_path / f"m{suffix}", content[: int(kept * len(content))]), "truncated")


def test_file_that_is_too_large_is_not_read(tmp_path):
    with open(tmp_path / "m.onnx", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert_refused(tmp_path / "m.onnx", f"may have {limits.FILE_BYTES}")


@both_formats
def test_missing_package_says_how_to_install_it(tmp_path, suffix):
    code = f"""
        import pathlib, sys
        sys.modules[{suffix[1:]!r}] = None
        import depthwise as dw
        from depthwise.graph import formats
        try:
            formats.read(pathlib.Path({str(good(suffix).save(tmp_path))!r}))
        except dw.Error as error:
            print(error)
    """
    assert f"pip install {suffix[1:]} " in run_python(code)


def _set(find, **fields):
    def change(net):
        for field, value in fields.items():
            setattr(find(net), field, value)

    return change


def _weights(net):
    return net.graph.tensors[1]


def _first(net):
    return net.graph.operators[0]


_BAD_TFLITE = {
    "more-than-its-data": (_set(_weights, shape=[8, 3, 3, 4]), "its data has 864"),
    "less-than-its-data": (_set(_weights, shape=[8, 3, 3, 2]), "its data has 864"),
    "negative-size": (_set(_weights, shape=[-8, -3, 3, 3]), "must not be negative"),
    "absurd-size": (_set(_weights, shape=[2**31 - 1] * 4), "may have"),
    "absurd-rank": (_set(_weights, shape=[1] * 1000), "1000 axes"),
    "absurd-input": (_set(lambda net: net.graph.tensors[0], shape=[1, 2**20, 2**20, 3]), "may have"),
    "no-such-buffer": (_set(_weights, buffer=99), "buffer 99"),
    "no-such-tensor": (_set(_first, inputs=[0, 99, 2]), "tensor 99"),
    "negative-tensor": (_set(_first, outputs=[-2]), "tensor -2"),
    "no-such-operator": (_set(_first, opcodeIndex=99), "operator code 99"),
    "data-past-the-end": (_set(lambda net: net.model.buffers[1], data=None, offset=2**40, size=864), "truncated"),
    "no-weights": (_set(_first, inputs=[0]), "lacks input 1"),
    "no-options": (_set(_first, builtinOptions=None), "stride"),
    "no-subgraph": (_set(lambda net: net.model, subgraphs=[]), "subgraph 0"),
    "no-outputs": (_set(lambda net: net.graph, outputs=[]), "no outputs"),
    "cycle": (_set(_first, inputs=[4, 1, 2]), "read before it is written"),
    "written-twice": (lambda net: net.graph.operators.append(_first(net)), "written twice"),
    "constant-written": (_set(_first, outputs=[2]), "written twice"),
    "input-written": (_set(_first, outputs=[0]), "written twice"),
    "sparse": (_set(_weights, sparsity=schema.SparsityParametersT()), "describe each of its axes"),
    "strings": (_set(_weights, type=schema.TensorType.STRING), "CONV_2D on string"),
}


@pytest.mark.parametrize(("change", "message"), _BAD_TFLITE.values(), ids=_BAD_TFLITE)
def test_inconsistent_tflite_file(tmp_path, change, message):
    net = good(".tflite")
    change(net)
    assert_refused(net.save(tmp_path), message)


@pytest.mark.parametrize(
    ("tensor", "fields", "message"),
    [
        (0, {"scale": [float("nan")]}, "positive and finite"),
        (3, {"zeroPoint": [200]}, "int8 cannot hold"),
        (1, {"quantizedDimension": 3}, "6 scales along axis 3"),
        (3, {"scale": [0.1, 0.2]}, "only constants may"),
    ],
)
def test_impossible_tflite_quantization(tmp_path, tensor, fields, message):
    net = tflite_cases.build("conv:int8")
    vars(net.graph.tensors[tensor].quantization).update(fields)
    assert_refused(net.save(tmp_path), message)


def test_tflite_data_may_follow_the_flatbuffer(tmp_path):
    net = tflite_models.Net()
    net.add("ADD", [net.input((3,)), net.constant(np.zeros(3, np.float32))], "Add")
    vars(net.model.buffers[1]).update(data=None, offset=4096, size=12)
    path = written(tmp_path / "m.tflite", net.content().ljust(4096, b"\0") + np.float32([1, 2, 3]).tobytes())
    assert formats.read(path).nodes[0].inputs[1].array.tolist() == [1, 2, 3]


def test_many_tflite_tensors_cannot_each_copy_one_buffer(tmp_path):
    net = tflite_models.Net()
    x, first = net.input((2**18,)), net.constant(np.zeros(2**18, np.float32))
    for _ in range(200):
        x = net.add("ADD", [x, twin := net.tensor((2**18,), "float32")], "Add")
        net.graph.tensors[twin].buffer = net.graph.tensors[first].buffer
    assert_refused(net.save(tmp_path), "unpack to more than")


def _replace(find, items):
    def change(net):
        find(net)[:] = items

    return change


def _dims(net):
    return net.initializers[0].dims


_BAD_ONNX = {
    "more-than-its-data": (_replace(_dims, [8, 4, 3, 3]), "its data has 864"),
    "less-than-its-data": (_replace(_dims, [8, 2, 3, 3]), "its data has 864"),
    "no-data": (lambda net: net.initializers[0].ClearField("raw_data"), "its data has 0"),
    "negative-size": (_replace(_dims, [-8, -3, 3, 3]), "must not be negative"),
    "absurd-size": (_replace(_dims, [2**62] * 4), "may have"),
    "absurd-rank": (_replace(_dims, [1] * 1000), "1000 axes"),
    "absurd-input": (lambda net: net.input((2**20, 2**20)), "may have"),
    "absurd-count": (lambda net: net.nodes.extend([net.nodes[0]] * limits.NODES), "nodes; there may be"),
    "no-input-shape": (lambda net: net.input(None), "has no shape"),
    "complex-input": (lambda net: net.input((1,), "complex64"), "complex64 input 'x1'"),
    "never-written": (_replace(lambda net: net.nodes[0].input, ["ghost", "c0"]), "'ghost' is read"),
    "output-never-written": (lambda net: net.outputs.append("ghost"), "output 'ghost'"),
    "no-weights": (_replace(lambda net: net.nodes[0].input, ["x0"]), "lacks input 1"),
    "cycle": (_replace(lambda net: net.nodes[0].input, ["y2_0", "c0"]), "cycle"),
    "written-twice": (lambda net: net.nodes.append(net.nodes[0]), "written twice"),
    "initializer-twice": (lambda net: net.initializers.append(net.initializers[0]), "written twice"),
    "input-written": (_replace(lambda net: net.nodes[0].output, ["x0"]), "written twice"),
    "attribute-type": (lambda net: net.add("Flatten", "x0", axis="one"), "axis must have the type INT"),
    "attribute-length": (lambda net: net.add("Conv", "x0", "c0", pads=[1]), "takes 4 values"),
    "kernel-shape": (lambda net: net.add("Conv", "x0", "c0", kernel_shape=[5, 5]), "shape (8, 3, 3, 3)"),
    "stride-of-zero": (lambda net: net.add("Conv", "x0", "c0", strides=[0, 1]), "stride"),
    "negative-scale": (lambda net: net.add("QuantizeLinear", "x0", -1.0), "positive and finite"),
}


@pytest.mark.parametrize(("change", "message"), _BAD_ONNX.values(), ids=_BAD_ONNX)
def test_inconsistent_onnx_file(tmp_path, change, message):
    net = good(".onnx")
    change(net)
    assert_refused(net.save(tmp_path), message)


def test_sparse_onnx_tensor_cannot_claim_any_size(tmp_path):
    model = good(".onnx").model()
    sparse = model.graph.sparse_initializer.add(dims=[2**29])
    sparse.values.CopyFrom(model.graph.initializer.pop(0))
    sparse.indices.CopyFrom(onnx.numpy_helper.from_array(np.arange(216)))
    assert_refused(written(tmp_path / "m.onnx", model.SerializeToString()), "unpack to more than")


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint8", "int32", "int64", "bool"])
def test_onnx_data_may_be_listed_rather_than_raw(tmp_path, dtype):
    net, values = onnx_models.Net(), np.array([-3, 0, 100]).astype(dtype)
    net.add("Add", net.input((3,)), "listed")
    code = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    net.initializers.append(onnx.helper.make_tensor("listed", code, [3], values))
    np.testing.assert_array_equal(formats.read(net.save(tmp_path)).nodes[0].inputs[1].array, values, strict=True)


def with_external_data(folder, count=1, size=3, **entries):
    net = onnx_models.Net()
    x = net.input((size,))
    for place in range(count):
        tensor = onnx.TensorProto(name=f"w{place}", dims=[size], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        net.initializers.append(tensor)
        x = net.add("Add", x, tensor.name)
    return net.save(folder)


@pytest.fixture
def folder(tmp_path):
    """A model's folder, with data inside it and beside it."""
    inside = tmp_path / "model"
    (inside / "data").mkdir(parents=True)
    for path in (inside / "data" / "w.bin", tmp_path / "outside.bin"):
        path.write_bytes(np.arange(5, dtype="<f4").tobytes())
    (inside / "link-in").symlink_to("data/w.bin")
    (inside / "link-out").symlink_to("../outside.bin")
    (inside / "up").symlink_to("..")
    (inside / "loop").symlink_to("loop")
    os.mkfifo(inside / "fifo")
    return inside


@pytest.mark.parametrize("location", ["data/w.bin", "./data/../data/w.bin", "link-in"])
def test_external_data_inside_the_folder_is_read(folder, location):
    graph = formats.read(with_external_data(folder, location=location, offset=4, length=12))
    assert graph.nodes[0].inputs[1].array.tolist() == [1, 2, 3]


@pytest.mark.parametrize("location", ["../outside.bin", "link-out", "up/outside.bin", "{folder}/../outside.bin"])
def test_external_data_outside_the_folder(folder, location):
    assert_refused(with_external_data(folder, location=location.format(folder=folder)), "inside the model's folder")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent"}, "cannot be read"),
        ({"location": "loop"}, "cannot be read"),
        ({"location": "fifo"}, "not a regular file"),
        ({"location": ""}, "a folder"),
        ({"location": "a\0b"}, "the data of tensor 'w0'"),
        ({"offset": "four"}, "makes no sense"),
        ({"offset": 12}, "truncated"),
        ({"offset": -4}, "truncated"),
        ({"length": 2**40}, "shape takes 12"),
    ],
)
def test_external_data_that_cannot_be_read(folder, entries, message):
    assert_refused(with_external_data(folder, **{"location": "data/w.bin", **entries}), message)


def test_many_onnx_tensors_cannot_each_copy_one_file(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(2**20))
    assert_refused(with_external_data(tmp_path, 200, 2**18, location="w.bin"), "unpack to more than")


def test_every_tflite_operator_outside_the_scope_is_named(tmp_path):
    net = tflite_models.Net()
    x = net.input((1, 4, 4, 2))
    net.add("COS", [x])
    y = net.add("SIN", [net.add("RELU", [net.add("SIN", [x])])])
    # Its state is a tensor that nothing writes.
    y = net.add("SVDF", [y, net.tensor((4,), "float32")])
    y = net.add("FLOOR", [net.add("TANH", [y], dtype="int16")])
    net.operator("Detect\x1b[2J", [y], [net.tensor((), "float32") for _ in range(2)])
    with pytest.raises(
        ModelError, match=r"cannot run: Detect\?\[2J, FLOOR on int16, SIN \(×2\), SVDF, TANH on int16; "
    ):
        formats.read(net.save(tmp_path))


def test_every_onnx_operator_outside_the_scope_is_named(tmp_path):
    net = onnx_models.Net(19)
    x = net.input((1, 2, 4, 4))
    y = net.add("Resize", net.add("Sinh", x), None, [1.0, 1.0, 2.0, 2.0], mode="cubic")
    y = net.add("Conv", net.add("Relu", y, novelty=1), np.ones((2, 2, 1, 1, 1, 1), np.float32))
    _, indices = net.add("MaxPool", net.add("org.example.Relu", y), kernel_shape=[2, 2], count=2)
    y = net.add("Reshape", net.add("QuantizeLinear", x, 1.0, np.int16(0)), indices)
    net.add("Add", net.add("QuantizeLinear", y, 1.0), np.uint8(1))
    assert_refused(
        net.save(tmp_path),
        *("Sinh", "Resize with mode cubic", "Relu with the attribute novelty", "Conv in 4 dimensions"),
        *("org.example.Relu", "MaxPool with several outputs", "QuantizeLinear on int16", "Add on uint8"),
    )


@both_formats
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 30))])
def test_fuzzed_files_raise_only_the_librarys_errors(tmp_path, suffix, seed):
    path, outcomes = tmp_path / f"m{suffix}", set()
    for turn in range(1000):
        path.write_bytes(model_fuzzing.damaged_model(random.Random(f"{seed} {turn}"), suffix))
        stage = "reading"
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                graph, stage = formats.read(path), "passes"
                shapes = [tuple(size if isinstance(size, int) else 9 for size in each) for each in graph.input_shapes]
                optimise(graph, shapes)
                stage = "none"
            except dw.Error:
                pass
        outcomes.add(stage)
    # The damage must be mild enough to reach every stage.
    assert outcomes == {"reading", "passes", "none"}
