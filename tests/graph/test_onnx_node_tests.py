"""The onnx package's own tests of single nodes. Each gives the right result or a `ModelError`."""

import importlib
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import depthwise as dw

_INPUT_TYPES = ("float32", "float16", "int8", "uint8")
# Making every case takes seconds, so the default sample is drawn from these modules.
_SAMPLED_MODULES = ("argmax", "castlike", "clip", "gemm", "pad", "quantizelinear", "reducemax", "resize", "slice")
# How many of a case's inputs are given at the call. The others become constants, so with none the node is folded.
_GIVEN = {"all": None, "first": 1, "none": 0}


def _cases(modules=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        package = importlib.import_module("onnx.backend.test.case.node")
        if modules is None:
            return package.collect_testcases()
        for name in modules:
            importlib.import_module(f"{package.__name__}.{name}")
    return [case for case in package._NodeTestCases if case.model.graph.node[-1].op_type.lower() in modules]


def _array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _prepared(case, given):
    """The model and its call's arguments."""
    model, arguments = onnx.ModelProto.FromString(case.model.SerializeToString()), []
    for place, (port, data) in enumerate(zip(model.graph.input, map(_array, case.data_sets[0][0]), strict=True)):
        if not isinstance(data, np.ndarray | np.generic):
            continue
        if data.dtype.name in _INPUT_TYPES and data.size and (given is None or place < given):
            arguments.append(np.asarray(data))
        else:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), port.name))
    if not arguments:  # a model must have an input
        model.graph.input.append(helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1]))
        arguments.append(np.zeros(1, np.float32))
    return model, arguments


def _assert_right(case, results):
    for result, expected in zip(results, map(_array, case.data_sets[0][1]), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            # Sums that cancel are as accurate as the largest value allows.
            largest = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
            # Each value of a Fourier transform is such a sum, over the whole input.
            rounding = (8 if "dft" in case.name else 2) * np.finfo(expected.dtype).eps * largest
            np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=case.atol + rounding)
        else:
            np.testing.assert_array_equal(result, expected)


def _count_right(cases, given, path, hand_over=False):
    right, wrong = 0, {}
    for case in cases:
        model, arguments = _prepared(case, given)
        path.write_bytes(model.SerializeToString())
        try:
            _assert_right(case, dw.load(path, hand_over=hand_over)(*arguments))
            right += 1
        except dw.ModelError:
            pass
        except Exception as error:
            wrong[case.name] = repr(error)[:400]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    return right


@pytest.mark.parametrize(("given", "fewest"), [("first", 25), ("none", 25)])
def test_sample_of_node_tests(tmp_path, given, fewest):
    cases = random.Random(given).sample(sorted(_cases(_SAMPLED_MODULES), key=lambda case: case.name), 80)
    assert _count_right(cases, _GIVEN[given], tmp_path / "m.onnx") >= fewest


@pytest.mark.full
@pytest.mark.parametrize(("given", "fewest"), [("all", 500), ("first", 570), ("none", 665)])
def test_every_node_test(tmp_path, given, fewest):
    assert _count_right(_cases(), _GIVEN[given], tmp_path / "m.onnx") >= fewest


@pytest.mark.full
def test_every_node_test_with_parts_handed_over(tmp_path):
    assert _count_right(_cases(), _GIVEN["first"], tmp_path / "m.onnx", hand_over=True) >= 1000
