"""The oracle and its tolerance, against work done elsewhere."""

import random
from dataclasses import replace

import numpy as np
import public_data
import pytest
import trials

from depthwise import reference

VECTORS = public_data.float_vectors()


@public_data.needed
@pytest.mark.parametrize("row", VECTORS.values(), ids=VECTORS)
def test_reference_gives_the_published_answer(row):
    case, arrays, w = public_data.vector_case(row)
    error = np.abs(case.expected(arrays["input"], w, arrays.get("bias")) - arrays["expected"]).max()
    # The answers were rounded by their authors, and the data records by how much.
    assert error <= row["numpy_f64_max_abs_err"] + 1e-12


def test_reference_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    functions, rng = torch.nn.functional, random.Random(0)
    for _ in range(60):
        case = replace(trials.random_case(rng), layout="NCHW", dtype="float64", has_bias=True, ceil_mode=False)
        x, w, bias = case.operands()
        padded = functions.pad(torch.tensor(x), (*case.padding[1], *case.padding[0]))
        filters = torch.tensor(w).permute(2, 0, 1)[:, None]
        y = functions.conv2d(padded, filters, torch.tensor(bias), case.stride, 0, case.dilation, case.channels)
        y = getattr(functions, case.activation)(y) if case.activation else y
        np.testing.assert_allclose(case.expected(x, w, bias), y, rtol=0, atol=1e-13, err_msg=str(case))


def test_ceil_mode_adds_a_window_at_the_far_edge():
    x, w = np.arange(1.0, 6).reshape(1, 1, 5, 1), np.ones((1, 2, 1))
    assert reference.conv2d(x, w, stride=(1, 2)).ravel().tolist() == [3, 7]
    assert reference.conv2d(x, w, stride=(1, 2), ceil_mode=True).ravel().tolist() == [3, 7, 5]


@pytest.mark.parametrize(
    ("result", "expected", "dtype"),
    [
        ([1.00001], [1.0], "float32"),
        ([1 + 2.0**-10], [1.0], "float16"),
        ([1 + 2.0**-7], [1.0], "bfloat16"),
        ([1 + 1e-14], [1.0], "float64"),
        ([np.nan], [1.0], "float32"),
        ([1.0], [np.nan], "float32"),
        ([np.inf], [-np.inf], "float32"),
        ([1.0, 1.0], [1.0], "float32"),
    ],
)
def test_tolerance_rejects_a_wrong_result(result, expected, dtype):
    assert reference.error_ratio(np.array(result), np.array(expected), dtype, 9) > 1
