"""What `depthwise run` makes of a model's metadata, boxes and masks, and of a folder of images."""

import json
import os

import numpy as np
import onnx_models
import pytest
import tflite_metadata_writer as metadata
import tflite_models
from flatbuffers import flexbuffers
from PIL import Image
from test_cli import assert_refused, command  # noqa: F401
from test_cli_run import PIXELS, echo, given, run, words  # noqa: F401

import depthwise as dw
from depthwise.cli import label_files, labels

# ruff: noqa: F811

ANIMALS = "ant\nbee\ncat\n"


@pytest.fixture
def reported(run):
    """The JSON of a run on one image."""

    def result(*arguments):
        status, out, err = run(*arguments, "--json")
        assert status == 0 and "note:" not in err, err
        return json.loads(out, parse_constant=pytest.fail)["results"][0]

    return result


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (200, 100), "grey").save(tmp_path / "photo.png")
    return "photo.png"


def _echo(dtype="float32", stored_as=None):
    net = tflite_models.Net()
    x = net.input((1, 2, 3, 3), dtype, stored_as)
    net.add("TRANSPOSE", [x, net.constant([0, 1, 2, 3])], dtype=dtype, stored_as=stored_as)
    return net


def _classifier():
    net = tflite_models.Net()
    net.add("MEAN", [net.input((1, 2, 3, 3)), net.constant([1, 2])], "Reducer")
    return net


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("float32", [], (PIXELS - [1.0, 2.0, 3.0]) / 4),
        ("int8", [], (PIXELS - [1.0, 2.0, 3.0] - 100).clip(-128, 127)),
        ("float32", ["--raw"], PIXELS),
        ("float32", ["--std", "2"], PIXELS / 2),
        ("float32", ["--bgr", "--mean", "1,2,3"], PIXELS[..., ::-1] - [1.0, 2.0, 3.0]),
    ],
)
def test_the_metadata_normalises_unless_an_option_does(given, tmp_path, dtype, options, expected):
    net = _echo(dtype, (0.25, -100) if dtype == "int8" else None)
    path = metadata.save(net, tmp_path, [metadata.tensor(mean=[1, 2, 3], std=[4])], [metadata.tensor()])
    np.testing.assert_array_equal(given(path, "image.png", *options)[0], expected)


def test_pixels_are_not_rounded_by_a_normalisation_that_the_scale_undoes(given, tmp_path):
    described = [metadata.tensor(mean=[127.5], std=[127.5])], [metadata.tensor()]
    path = metadata.save(_echo("uint8", (1 / 128, 128)), tmp_path, *described)
    np.testing.assert_array_equal(given(path, "image.png")[0], PIXELS)


def test_the_metadata_names_classes_unless_an_option_does(run, tmp_path):
    described = [metadata.tensor()], [metadata.tensor(labels=metadata.AXIS_LABELS)]
    path = metadata.save(_classifier(), tmp_path, *described, ANIMALS)
    assert words(run(path, "image.png", "--top", "1")[1])[1] == "0 0.4255 ant"
    (tmp_path / "own.txt").write_text("red\ngreen\nblue\n")
    assert words(run(path, "image.png", "--labels", "own.txt")[1])[1] == "0 0.4255 red"
    for text, note in (("ant\nbee\n", "there are 2 labels for 3 classes\n"), (None, "")):
        status, out, err = run(metadata.save(_classifier(), tmp_path, *described, text), "image.png")
        assert (status, words(out)[1]) == (0, "0 0.4255") and err.endswith(note)


@pytest.mark.parametrize(
    ("std", "damage"), [([0], bytes), ([1, 2], bytes), ([1], lambda data: data[:30]), ([1], lambda data: data[::-1])]
)
def test_damaged_metadata_is_not_guessed_at(run, tmp_path, std, damage):
    path = metadata.save(_echo(), tmp_path, [metadata.tensor(mean=[1], std=std)], [metadata.tensor()], None, damage)
    assert_refused(run(path, "image.png"), "give --mean and --std")
    assert run(path, "image.png", "--std", "2")[0] == 0


def test_size_and_threads(given, echo, monkeypatch):
    counts, load = [], dw.load
    monkeypatch.setattr(dw, "load", lambda *path, **more: counts.append(dw.get_num_threads()) or load(*path, **more))
    model = echo((1, None, None, 3))
    assert given(model, "image.png", "--size", "5x4", "--threads", "1").shape == (1, 4, 5, 3)
    assert given(model, "image.png", "--size", "6").shape == (1, 6, 6, 3)
    assert counts == [1, dw.get_num_threads()]


def _plus_nothing(net, zero, values):
    """An output that is computed, and has these values."""
    return net.add("ADD", [zero, net.constant(np.float32(values))], "Add")


def _image_and_zero(net):
    mean = net.add("MEAN", [net.input((1, 4, 8, 3)), net.constant([0, 1, 2, 3])], "Reducer")
    return net.add("MUL", [mean, net.constant(np.float32(0))], "Mul")


@pytest.mark.parametrize(
    ("box", "row"),
    [
        (([1, 0, 3, 2], 1, 0), [0.25, 0.125, 0.75, 0.5]),
        (([], 2, 1), [1, 1, 3, 2]),
        (([], 3, 0), [0.3125, 0.5, 0.375, 0.5]),
    ],
)
def test_boxes_that_the_metadata_describes(reported, photo, tmp_path, box, row):
    net = tflite_models.Net()
    zero, values = _image_and_zero(net), ([[0.125, 0.25, 0.75]], [[row] * 3], [2], [[0, 2, 1]])
    net.graph.outputs = [_plus_nothing(net, zero, each) for each in values]
    outputs = [
        metadata.tensor("score", threshold=0.2),
        metadata.tensor("location", box=box),
        metadata.tensor("number of detections"),
        metadata.tensor("category", labels=metadata.VALUE_LABELS),
    ]
    found = reported(metadata.save(net, tmp_path, [metadata.tensor()], outputs, ANIMALS), photo)
    assert found["detections"] == [{"class": 2, "label": "cat", "score": 0.25, "box": [25, 25, 100, 75]}]
    assert found["outputs"] == []


def _ssd(folder):
    """It finds class 1 in the top right quarter, and less surely class 0 in the bottom left one."""
    net = tflite_models.Net()
    zero = _image_and_zero(net)
    inputs = [_plus_nothing(net, zero, each) for each in (np.zeros((1, 2, 4)), [[[0, 0, 0.75, 0], [0, 0.25, 0, 0]]])]
    anchors = net.constant(np.float32([[0.25, 0.75, 0.5, 0.5], [0.75, 0.25, 0.5, 0.5]]))
    net.operator("TFLite_Detection_PostProcess", [*inputs, anchors], [net.tensor((), "float32") for _ in range(4)])
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.125}
    options |= {"nms_iou_threshold": 0.5} | {f"{axis}_scale": 1.0 for axis in "xywh"}
    net.graph.operators[-1].customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    net.graph.outputs.reverse()
    return net.save(folder)


def test_an_ssd_prints_and_draws_its_boxes(run, photo, tmp_path):
    (tmp_path / "labels.txt").write_text("???\n" + ANIMALS)
    status, out, _ = run(_ssd(tmp_path), photo, "--labels", "labels.txt", "--picture", "drawn.png")
    assert status == 0
    assert words(out)[1:] == ["class score left top right bottom", "1 0.7500 100.0 0.0 200.0 50.0 bee"]
    is_drawn = (np.asarray(Image.open("drawn.png")) != 128).any(axis=2)
    assert is_drawn[50, 100:].all() and not (is_drawn[51:].any() or is_drawn[:, :100].any() or is_drawn[30, 150])
    assert words(run("net.tflite", photo, "--threshold", "0.2")[1])[3] == "0 0.2500 0.0 50.0 100.0 100.0"
    (tmp_path / "labels.txt").write_text("ant\nbee\n")
    assert_refused(run("net.tflite", photo, "--labels", "labels.txt"), "2 labels for 3 classes")


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        (ANIMALS, True),
        ("background\n" + ANIMALS, True),
        ("0 ant\n1 bee\n2 cat", True),
        ("1 ant\n2 bee\n3 cat", True),
        ("1 ant\n2 bee", False),
        (ANIMALS + "dog", False),
    ],
)
def test_a_detectors_labels_may_count_the_background(tmp_path, text, fits):
    (tmp_path / "labels.txt").write_text(text)
    read = label_files.read(tmp_path / "labels.txt")
    if fits:
        assert labels.for_detector(read, 3) == {0: "ant", 1: "bee", 2: "cat"}
    else:
        with pytest.raises(dw.ArgumentError):
            labels.for_detector(read, 3)


def test_a_detr_is_given_its_images_size(reported, photo, tmp_path):
    net = onnx_models.Net()
    image, sizes = net.input((1, 3, 4, 4)), net.input((1, 2), "int64")
    zero = net.add("Mul", net.add("ReduceMean", image, keepdims=0), 0.0)
    scale = net.add("Cast", net.add("Concat", sizes, sizes, axis=1), to=1)
    net.add("Mod", net.add("Cast", net.add("Add", zero, [[5.0]]), to=7), 3)
    net.add("Mul", scale, [[[0.125, 0.25, 0.5, 0.75]]])
    net.add("Add", zero, [[0.75]])
    net.outputs, net.inputs[1].name = ["labels", "boxes", "scores"], "orig_target_sizes"
    net.nodes[2].input[:] = ["orig_target_sizes"] * 2
    for node, name in zip(net.nodes[-3:], net.outputs, strict=True):
        node.output[0] = name
    (tmp_path / "labels.txt").write_text(ANIMALS)
    found = reported(net.save(tmp_path), photo, "--labels", "labels.txt")
    assert found["detections"] == [{"class": 2, "label": "cat", "score": 0.75, "box": [25, 25, 100, 75]}]


def _segmenter(folder, ending):
    """A pixel's class is its brightest channel."""
    net = onnx_models.Net()
    x = net.input((1, 3, 2, 4))
    if ending == "Sigmoid":
        net.add("Sigmoid", net.add("Conv", x, np.reshape([-1.0, 1.0, 0.0], (1, 3, 1, 1))))
    else:
        net.add(ending, x, **({} if ending == "Relu" else {"axis": 1}))
    halves = np.zeros((100, 200, 3), np.uint8)
    halves[:, :100, 0] = halves[:, 100:, 1] = 100
    Image.fromarray(halves).save(folder / "halves.png")
    return net.save(folder), halves


@pytest.mark.parametrize("ending", ["ArgMax", "Softmax", "Sigmoid"])
def test_a_mask_tints_all_but_the_background(run, tmp_path, ending):
    model, halves = _segmenter(tmp_path, ending)
    assert run(model, "halves.png", "--picture", "drawn.png")[0] == 0
    is_tinted = (np.asarray(Image.open("drawn.png")) != halves).any(axis=2)
    assert is_tinted[:, 100:].all() and not is_tinted[:, :100].any()


def test_scores_for_each_pixel_are_classes_only_with_labels(run, reported, tmp_path):
    model, _ = _segmenter(tmp_path, "Relu")
    assert_refused(run(model, "halves.png", "--picture", "drawn.png"), "name those classes with --labels")
    (tmp_path / "labels.txt").write_text(ANIMALS)
    [output] = reported(model, "halves.png", "--labels", "labels.txt", "--picture", "drawn.jpg")["outputs"]
    assert output["classes"] == [{"class": 0, "label": "ant", "share": 0.5}, {"class": 1, "label": "bee", "share": 0.5}]
    assert Image.open("drawn.jpg").size == (200, 100)


def test_json_has_scores_and_no_nan(reported, echo):
    np.save("x.npy", [[1, np.inf, 3]])
    [output] = reported(echo((1, 3)), "x.npy", "--top", "2")["outputs"]
    best = [{"class": 1, "label": None, "score": None}, {"class": 2, "label": None, "score": 3}]
    assert output == {"name": "t2", "dtype": "float32", "shape": [1, 3], "top": [best]}
    np.save("x.npy", [[1, np.nan, 3]])
    assert reported(echo((1, 3)), "x.npy")["outputs"][0]["nans"] == 1


def test_a_folder_goes_on_past_a_damaged_image(run, tmp_path, monkeypatch):
    model, halves = _segmenter(tmp_path, "ArgMax")
    (folder := tmp_path / "photos").mkdir()
    for name, pixels in (("c.PNG", halves[:, 100:]), ("a.bmp", halves[:, :100]), (".hidden.png", halves)):
        Image.fromarray(pixels).save(folder / name)
    for name in ("b.jpg", "notes.txt"):
        (folder / name).write_text("no image")
    status, out, err = run(model, "photos", "--picture", "drawn", "--output", "arrays")
    assert (status, words(out)[::3], words(out)[2::3]) == (2, ["a.bmp:", "c.PNG:"], ["0 100.0%", "1 100.0%"])
    assert "b.jpg is neither an image" in err and err.endswith("error: 1 of the 3 images could not be read\n")
    assert sorted(os.listdir("drawn") + os.listdir("arrays")) == ["a.npz", "a.png", "c.npz", "c.png"]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, err = run(model, "photos", "--json")
    assert ["error" in each for each in json.loads(out)["results"]] == [False, True, False]
    assert "2/3" in err


def test_a_trained_classifier_names_its_classes(run, data):
    _, out, _ = run(data / "models" / "mobilenet_v1_0.25_128_quant.tflite", data / "samples" / "cat.bmp")
    assert out.splitlines()[1].endswith("Egyptian cat")


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "cat"), [("ssd_mobilenet_v1_coco_quant.tflite", 16), ("deimv2_hgnetv2_atto_coco.onnx", 15)]
)
def test_trained_detectors_find_the_cat(reported, data, model, cat):
    best = reported(data / "more_models" / model, data / "samples" / "cat.bmp")["detections"][0]
    assert best["class"] == cat and best["box"][2] - best["box"][0] > 200
