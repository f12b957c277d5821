"""`depthwise run`."""

import sys
import zipfile

import numpy as np
import onnx_models
import pytest
import tflite_models
from PIL import Image
from test_cli import assert_refused, command  # noqa: F401

# Two rows of three pixels.
PIXELS = np.array([[[0, 10, 20], [127, 128, 129], [255, 254, 1]], [[9, 8, 7], [60, 70, 80], [200, 100, 0]]], np.uint8)


@pytest.fixture
def run(command, tmp_path, monkeypatch):  # noqa: F811
    """Runs the command in a folder that has image.png."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("image.png")
    return lambda *arguments: command("run", *arguments)


@pytest.fixture
def echo(tmp_path):
    """Writes a model that returns its input."""

    def write(shape, dtype="float32", stored_as=None):
        net = tflite_models.Net()
        x = net.input(shape, dtype, stored_as)
        net.add("TRANSPOSE", [x, net.constant(list(range(len(shape))))], dtype=dtype, stored_as=stored_as)
        return net.save(tmp_path)

    return write


@pytest.fixture
def given(run):
    """The one output that a run saves."""

    def saved(*arguments):
        status, _, err = run(*arguments, "--output", "out.npz")
        assert (status, err) == (0, "")
        with np.load("out.npz") as archive:
            (result,) = archive.values()
        return result

    return saved


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("float32", [], PIXELS / 255),
        ("float32", ["--raw"], PIXELS),
        ("float32", ["--mean", "127.5", "--std", "127.5"], PIXELS / 127.5 - 1),
        ("float32", ["--mean", "1,2,3"], PIXELS - np.array([1, 2, 3])),
        ("float32", ["--std", "1,2,4"], PIXELS / np.array([1, 2, 4])),
        ("float32", ["--mean", "0", "--std", "1"], PIXELS),
        ("uint8", [], PIXELS),
        ("int8", [], PIXELS - 128.0),
        ("int8", ["--raw"], PIXELS.view(np.int8)),
        ("int8", ["--mean", "100", "--std", "2"], (2.0 * PIXELS - 200 + 3).clip(-128, 127)),
    ],
)
def test_pixels_are_scaled(given, echo, dtype, options, expected):
    result = given(echo((1, 2, 3, 3), dtype, None if dtype == "float32" else (0.25, 3)), "image.png", *options)
    assert result.dtype == dtype
    np.testing.assert_allclose(result[0], expected, atol=1e-6)


def test_image_is_made_to_fit(given, echo):
    image = Image.fromarray(PIXELS)
    colour, grey = (np.asarray(each.resize((7, 4), Image.Resampling.BILINEAR)) for each in (image, image.convert("L")))
    for shape, expected in {
        (1, 4, 7, 3): colour[None],
        (None, 3, 4, 7): colour.transpose(2, 0, 1)[None],
        (4, 7, 1): grey[..., None],
        (1, 1, 4, 7): grey[None, None],
        (None, 3, None, None): PIXELS.transpose(2, 0, 1)[None],
    }.items():
        np.testing.assert_array_equal(given(echo(shape), "image.png", "--raw"), expected.astype("f4"), strict=True)


def test_image_is_turned_upright_and_brought_to_8_bits(given, echo):
    tags = Image.Exif()
    tags[0x0112] = 3  # upside down
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png", exif=tags)
    np.testing.assert_array_equal(given(echo((2, 3, 1)), "deep.png", "--raw"), PIXELS[::-1, ::-1, :1])


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [("float32", [[1, 2]], [1, 2]), ("int8", [1, -2], [1, -2]), ("int8", [[1.0, -2.0]], [7, -5])],
)
def test_array_is_converted(given, echo, dtype, values, expected):
    np.save("x.npy", values)
    assert given(echo((1, 2), dtype, (0.25, 3)), "x.npy").tolist() == [expected]


@pytest.mark.parametrize("text", ["cat\ndog\nsea lion\n", "2 sea lion\r\n0: cat\r\n1  dog"])
def test_top_classes_have_labels_and_real_scores(run, echo, tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    np.save("x.npy", np.int8([[5, 3, 7]]))
    status, out, err = run(echo((1, 3), "int8", (0.25, 3)), "x.npy", "--labels", "labels.txt", "--top", "2")
    assert (status, err) == (0, "")
    assert words(out) == ["t2: int8 1×3", "2 1.0000 sea lion", "0 0.5000 cat"]


def words(out):
    return [" ".join(line.split()) for line in out.splitlines()]


@pytest.mark.parametrize("has_arg_max", [False, True])
def test_labels_must_be_as_many_as_the_classes(run, tmp_path, has_arg_max):
    net = onnx_models.Net()
    scores = net.add("Neg", net.input((1, 3)))
    if has_arg_max:
        net.add("Cast", net.add("ArgMax", scores, axis=-1), to=6)
    np.save("x.npy", [[1, 0, 1]])
    arguments = net.save(tmp_path), "x.npy", "--labels", "labels.txt"
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    assert_refused(run(*arguments), "labels.txt: there are 2 labels for 3 classes")
    (tmp_path / "labels.txt").write_text("background\ncat\ndog\n")
    assert words(run(*arguments)[1])[1] == ("1 100.0% cat" if has_arg_max else "1 0.0000 cat")


def test_labels_name_only_the_output_that_they_fit(run, tmp_path):
    net = onnx_models.Net()
    x = net.input((1, 2))
    net.outputs = [net.add("Concat", x, x, axis=1), net.add("Neg", x)]
    np.save("x.npy", [[1, 2]])
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    _, out, _ = run(net.save(tmp_path), "x.npy", "--labels", "labels.txt", "--top", "1")
    assert words(out)[1::2] == ["1 2.0000", "0 -1.0000 cat"]


def test_anchors_are_not_taken_for_a_batch(run, tmp_path):
    net = onnx_models.Net()
    net.add("Reshape", net.input((1, 2, 3, 3)), [9, 2])
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    status, out, err = run(net.save(tmp_path), "image.png", "--labels", "labels.txt")
    assert (status, out) == (0, "y0_0: float32 9×2, from 0 to 1\n")
    assert "labels.txt was not used" in err


def test_a_batch_prints_its_first_rows(run, echo):
    np.save("x.npy", np.eye(500, 2))
    lines = words(run(echo((500, 2)), "x.npy")[1])
    assert lines[4:6] == ["row 1", "1 1.0000"]
    assert lines[121:] == ["and 460 more rows, which --output saves"]


def test_scores_with_a_nan_have_no_best_class(run, echo):
    np.save("x.npy", [[np.nan, 1]])
    assert run(echo((1, 2)), "x.npy")[1] == "t2: float32 1×2, of which 1 are NaN\n"


def two_outputs(folder, names):
    net = onnx_models.Net()
    x, bias = net.input((1, 2, 3, 3)), net.input((3,))
    net.add("ArgMax", net.add("Add", x, bias), axis=3)
    net.add("Neg", x)
    net.nodes[1].output[0], net.nodes[2].output[0] = net.outputs = names
    np.save(folder / "bias.npy", np.zeros(3))
    return net.save(folder), "image.png", "bias.npy"


def test_maps_of_classes_and_other_tensors_are_described(run, tmp_path):
    _, out, _ = run(*two_outputs(tmp_path, ["classes", "negated"]), "--raw")
    assert words(out) == ["classes: int64 1×2×3×1", "0 50.0%", "2 50.0%", "negated: float32 1×2×3×3, from -255 to 0"]


@pytest.mark.parametrize(
    ("names", "keys"), [(["file", "a/b:0"], ["file", "a/b:0"]), (["a", "../b"], ["output0", "output1"])]
)
def test_outputs_are_saved_by_safe_names(run, tmp_path, names, keys):
    assert run(*two_outputs(tmp_path, names), "--output", "out.npz")[0] == 0
    with np.load("out.npz") as archive:
        assert list(archive) == keys
        np.testing.assert_allclose(archive[keys[1]][0], PIXELS / -255)


def test_failed_save_leaves_the_old_file_and_no_other(run, echo, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(28, "No space left on device")

    model = echo((1, 2, 3, 3))
    (tmp_path / "out.npz").write_text("old")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(zipfile.ZipFile, "open", fail)
    assert_refused(run(model, "image.png", "--output", "out.npz"), "No space left")
    assert (set(tmp_path.iterdir()), (tmp_path / "out.npz").read_text()) == (before, "old")


def test_float16_on_each_device(given, device, tmp_path):
    net = onnx_models.Net()
    net.add("Mul", net.input((1, 2, 3, 3)), 3.0)
    result = given(net.save(tmp_path), "image.png", "--device", device, "--dtype", "float16")
    np.testing.assert_allclose(result[0], PIXELS / 85, rtol=2**-9)
    assert np.array_equal(result, result.astype(np.float16))


def test_summary_of_a_model_with_open_sizes_asks_for_an_input(run, echo):
    assert_refused(run(echo((1, None, None, 3)), "--summary"), "give a file for each")


def test_summary_needs_no_input_and_times_add_to_it(run, tmp_path):
    model, *inputs = two_outputs(tmp_path, ["classes", "negated"])
    (status, plain, _), (_, timed, _) = run(model, "--summary"), run(model, *inputs, "--times")
    assert status == 0 and "arg_max" in plain and "arg_max" in timed
    assert "µs" in timed and "µs" not in plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a file for each of the model's: 't0' (int8, 1×2×3×3)"),
        (["image.png", "image.png"], "2 inputs were given"),
        (["absent.png"], "cannot be read"),
        (["empty"], "a folder with no images"),
        ([".", "."], "2 inputs are folders"),
        ([".", "--picture", "."], "which is an input"),
        ([".", "--picture", "drawn.png"], "give the name of a folder"),
        (["image.png", "--picture", "image.png"], "which is an input"),
        (["image.png", "--picture", "drawn.svg"], "ends in one of .png"),
        (["image.png", "--picture", "drawn.png"], "no output of this model is known to be either"),
        (["image.png", "--size", "2x3"], "takes 3x2"),
        (["image.png", "--size", "0"], "--size is '0'"),
        (["image.png", "--threads", "0"], "--threads is 0"),
        (["image.png", "--threshold", "nan"], "--threshold is nan"),
        (["large.npy", "--bgr"], "are for images"),
        (["net.tflite"], "neither an image nor"),
        (["cut.png"], "cannot be decoded"),
        (["cut.npy"], "truncated"),
        (["damaged.npy"], "not a .npy file"),
        (["objects.npy"], "not a .npy file of numbers"),
        (["words.npy"], "give real numbers"),
        (["flat.npy"], "has shape (18,)"),
        (["large.npy"], "holds integers"),
        (["large.npy", "--std", "2"], "are for images"),
        (["image.png", "--std", "2"], "has no scale"),
        (["image.png", "--mean", "1,2"], "2 values"),
        (["image.png", "--mean", "grey"], "--mean is 'grey'"),
        (["image.png", "--std", "nan"], "--std is 'nan'"),
        (["image.png", "--std", "1,0,1"], "divided by 0"),
        (["image.png", "--mean", "0.4,0.5,0.6", "--std", "0.2"], "give --mean 102,127.5,153 --std 51\n"),
        (["image.png", "--mean", "0.5"], "give --mean 127.5 --std 255\n"),
        (["image.png", "--mean", "128", "--std", "0.5"], "give --std 127.5\n"),
        (["image.png", "--raw", "--mean", "1"], "does not go with"),
        (["image.png", "--top", "0"], "--top is 0"),
        (["image.png", "--labels", "absent.txt"], "cannot be read"),
        (["image.png", "--output", "image.png"], "ends in .npz"),
        (["image.png", "--output", "absent/out.npz"], "no folder"),
        (["image.png", "--device", "abacus"], "abacus"),
        (["image.png", "--dtype", "int4"], "int4"),
    ],
)
def test_bad_argument_gets_one_line(run, echo, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    arrays = {"objects": [None], "words": ["a"], "flat": PIXELS.ravel(), "large": PIXELS}
    for name, values in arrays.items():
        np.save(f"{name}.npy", values)
    (tmp_path / "damaged.npy").write_bytes((tmp_path / "large.npy").read_bytes().replace(b"}", b"("))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "large.npy").read_bytes()[:-1])
    (tmp_path / "cut.png").write_bytes((tmp_path / "image.png").read_bytes()[:50])
    assert_refused(run(echo((1, 2, 3, 3), "int8"), *arguments), message)


def test_image_for_an_input_that_is_none_gets_one_line(run, echo):
    assert_refused(run(echo((1, 18)), "image.png"), "give a .npy file")


def test_missing_pillow_says_how_to_install_it(run, echo, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    monkeypatch.delitem(sys.modules, "depthwise.cli.images", raising=False)
    monkeypatch.delattr("depthwise.cli.images", raising=False)
    assert_refused(run(echo((1, 2, 3, 3)), "image.png"), "pip install pillow")


@pytest.mark.parametrize(
    ("model", "sample", "options", "winner"),
    [
        ("micro_speech_quantized.tflite", "micro_speech_yes_features.npy", [], 2),
        ("person_detect.tflite", "person.bmp", ["--raw"], 1),
        *(
            pytest.param(*row, marks=pytest.mark.full)
            for row in [
                ("person_detect.tflite", "no_person.bmp", ["--raw"], 0),
                ("vww_96_int8.tflite", "cat.bmp", [], 0),
                ("vww_96_float.tflite", "cat.bmp", [], 0),
                ("mobilenet_v1_0.25_128_quant.tflite", "cat.bmp", [], 286),
                ("tf2_mobilenet_v2_1.0_224_ptq.tflite", "cat.bmp", ["--mean", "127.5", "--std", "127.5"], 286),
                ("deeplabv3_mnv2_dm05_pascal_quant.tflite", "bird_segmentation.bmp", [], 0),
            ]
        ),
    ],
)
def test_known_answer(run, data, model, sample, options, winner):
    status, out, _ = run(data / "models" / model, data / "samples" / sample, *options)
    assert (status, int(out.splitlines()[1].split()[0])) == (0, winner)
