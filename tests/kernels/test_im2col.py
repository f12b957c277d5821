"""The im2col route, and the reshaped weights that it multiplies."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import Case, on_host
from simulator import HOPPER
from trials import layer_of

import depthwise as dw
from depthwise import reference
from depthwise.kernels.portable.im2col import SCRATCH_BYTES
from depthwise.selection import heuristics

# Several parts along both the channels and the positions, the last of each a short one.
IN_PARTS = dw.Schedule("im2col", filters=5, positions=37)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_parts_cover_the_layer(device, layout):
    case = Case(channels=6, multiplier=2, stride=(2, 1), layout=layout, activation="relu")
    operands = case.operands()
    case.check(case.plan(*operands, device=device, schedule=IN_PARTS)(operands[0]), case.expected(*operands))


def test_8_bit_data_is_exact(device):
    rng, quant = np.random.default_rng(0), dw.Quant((0.5, 130), (0.002, 99), (0.5, 100))
    x, w = (rng.integers(0, 256, shape, np.uint8) for shape in ((2, 7, 6, 7), (3, 3, 7)))
    bias = rng.integers(-5000, 5000, 7, np.int32)
    result = dw.plan(x, w, bias, padding=1, quant=quant, device=device, schedule=IN_PARTS)(x)
    np.testing.assert_array_equal(result, reference.quantized_conv2d(x, w, bias, quant, padding=((1, 1), (1, 1))))


def test_threads_share_a_plans_scratch_memory():
    case = Case()
    x, w, bias = case.operands()
    plan = case.plan(x, w, bias, schedule=IN_PARTS)
    with ThreadPoolExecutor(4) as pool:
        for scale, result in enumerate(pool.map(lambda scale: plan(x * scale), range(16))):
            case.check(result, case.expected(x * scale, w, bias))


@pytest.mark.parametrize("case", [Case((4000, 4000), 512), Case((300, 300), 1024, (255, 255))])
def test_scratch_memory_is_bounded(case):
    assert heuristics.choose(layer_of(case).problem, HOPPER, dw.Schedule("im2col")).scratch_bytes <= SCRATCH_BYTES


def test_too_much_scratch_memory_is_an_error():
    with pytest.raises(dw.ArgumentError, match="bytes of scratch memory"):
        Case().plan(*Case().operands(), schedule=dw.Schedule("im2col", positions=2**24))


ROWS = np.arange(36, dtype=np.float32).reshape(6, 6)
TAPS_FIRST = ROWS.T.reshape(2, 3, 6)


@pytest.mark.parametrize(
    ("w", "options"),
    [
        (TAPS_FIRST, {}),
        (TAPS_FIRST[None], {}),
        (TAPS_FIRST.reshape(2, 3, 3, 2), {}),
        (TAPS_FIRST, {"layout": "NCHW", "weight_layout": "HWC"}),
        (ROWS.reshape(6, 1, 2, 3), {"layout": "NCHW"}),
        (ROWS.reshape(6, 2, 3), {"layout": "NCHW"}),
        (ROWS.T, {"layout": "NLC"}),
        (ROWS[:, None], {"layout": "NCL"}),
    ],
)
def test_weights_become_one_row_a_channel(device, w, options):
    bias = -np.arange(6, dtype=np.float32)
    for placed in (w, dw.to_device(w, device)):
        rows = dw.reshape_weights(placed, bias, **options)
        assert type(rows) is type(placed)
        np.testing.assert_array_equal(on_host(rows), np.column_stack([ROWS, bias]))
        np.testing.assert_array_equal(on_host(dw.reshape_weights(placed, **options)), ROWS)


def test_8_bit_weights_are_reshaped_without_a_bias(device):
    w = TAPS_FIRST.astype(np.int8)
    np.testing.assert_array_equal(on_host(dw.reshape_weights(dw.to_device(w, device))), ROWS.astype(np.int8))
    with pytest.raises(dw.ArgumentTypeError, match="omit bias"):
        dw.reshape_weights(w, np.zeros(6, np.int32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ROWS,), "with the axes"),
        ((TAPS_FIRST, ROWS[0, :5]), r"must be \(6,\)"),
        ((TAPS_FIRST, np.zeros(6)), "type float64"),
    ],
)
def test_misfits_are_errors(arguments, message):
    with pytest.raises(dw.Error, match=message):
        dw.reshape_weights(*arguments)
