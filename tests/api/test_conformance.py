"""Each device against the geometries and answers of other projects' test suites."""

import numpy as np
import public_data
import pytest
from cases import LAYOUTS
from sampling import on_devices

import depthwise as dw

pytestmark = public_data.needed
ACL = {
    f"{index}-{layout}": (row, layout) for index, row in public_data.rows("acl_shapes").items() for layout in LAYOUTS
}


@on_devices("entry", ACL, cpu=60, opencl=15, gles=8, cuda=30)
def test_arm_compute_library_shape(device, entry):
    row, layout = entry
    case = public_data.acl_case(row, layout)
    x, w, bias = case.operands()
    expected = case.expected(x, w, bias)
    assert list(expected.shape[1:3] if layout == "NHWC" else expected.shape[2:]) == row["out_hw"]
    out = dw.to_device(case.blank(expected.shape), device)
    case.check(case.convolve(dw.to_device(x, device), w, bias, out=out), expected)


@on_devices("row", public_data.rows("awkward"), cpu=16, opencl=6, gles=4, cuda=16)
def test_awkward_shape(device, row):
    public_data.awkward_case(row).verify(device, padding=row["padding"])


@on_devices("row", public_data.float_vectors(), cpu=44, opencl=8, gles=6, cuda=12)
def test_vector(device, row):
    case, arrays, w = public_data.vector_case(row)
    x, bias = arrays["input"], arrays.get("bias")
    out = dw.to_device(case.blank(arrays["expected"].shape), device)
    case.convolve(dw.to_device(x, device), arrays["weights"], bias, weight_layout=row["weight_layout"], out=out)
    case.check(out, case.expected(x, w, bias))


@on_devices("row", public_data.quantized_vectors(), cpu=11, opencl=2, gles=2, cuda=11, simulated=3)
def test_int8_vector(device, row):
    case, arrays, w = public_data.vector_case(row)
    fixed_point = {"multipliers": arrays["multiplier"], "shifts": arrays["shift"], "bounds": row["clamp"]}
    quant = dw.Quant(row["input_zero_point"], 0, row["output_zero_point"], **fixed_point)
    y = case.convolve(arrays["input"], w, arrays.get("bias"), activation=None, quant=quant, device=device)
    np.testing.assert_array_equal(y, arrays["expected"], strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_that_arm_compute_library_refuses_is_refused_unwritten(device, layout):
    def arranged(n, h, w, c):
        return (n, h, w, c) if layout == "NHWC" else (n, c, h, w)

    rows = public_data.rows("acl_invalid")
    assert rows
    for row in rows.values():
        case, outputs = public_data.acl_case(row, layout), row["c"] * row["depth_multiplier"]
        x = np.ones(case.shape, row.get("dtype", "float32"))
        w = np.ones((*case.taps, row.get("weights_channels", outputs)), row.get("weights_dtype", "float32"))
        bias = np.ones(row.get("bias_shape", outputs), row.get("bias_dtype", "float32"))
        out = np.full(arranged(*row.get("out_nhwc", (row["n"], 1, 1, outputs))), 77, row.get("out_dtype", "float32"))
        with pytest.raises(dw.Error):
            case.convolve(x, w, bias, device=device, out=out)
        assert (out == 77).all(), row["reason"]
        if "out_nhwc" not in row:  # the guessed output's shape must not be what was refused
            with pytest.raises(dw.ArgumentError, match="span"):
                case.convolve(x, w, bias, device=device)
