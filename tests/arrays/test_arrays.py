"""Host arrays as people have them give the same result as clean ones."""

import copy
import gc
import pickle

import numpy as np
import pytest
from cases import DTYPES, LAYOUTS, Case, as_torch
from views import View

import depthwise as dw


def _unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    moved[...] = array
    return moved


def _read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def _field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


class Subclass(np.ndarray):
    pass


class Foreign:
    """An array of some other library, which speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Convertible:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


WRITABLE = {
    "every_other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "cropped": lambda array: np.pad(array, 1, constant_values=np.nan)[(slice(1, -1),) * array.ndim],
    "transposed": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "reversed_first_axis": lambda array: array[::-1].copy()[::-1],
    "every_other_first_axis": lambda array: np.repeat(array, 2, axis=0)[::2],
    "unaligned": _unaligned,
    "big_endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "field_of_records": _field,
    "subclass": lambda array: array.copy().view(Subclass),
}
READABLE = {
    **WRITABLE,
    "read_only": _read_only,
    "memoryview": memoryview,
    "convertible": Convertible,
    "dlpack": Foreign,
    "old_dlpack": OldForeign,
    "strided_dlpack": lambda array: Foreign(np.asfortranarray(array)),
    "device_array": lambda array: dw.to_device(array, "cpu"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", READABLE)
def test_input_in_any_form(device, form, layout):
    case = Case(layout=layout)
    operands = case.operands()
    expected = case.expected(*operands)
    x, w, bias = (READABLE[form](operand) for operand in operands)
    # The second call may take the short path.
    for _ in range(2):
        case.check(case.convolve(x, w, bias, device=device, out=case.blank(expected.shape)), expected)
    case.check(case.plan(x, w, bias, device=device)(x), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", WRITABLE)
def test_out_in_any_form(device, form, layout):
    case = Case(layout=layout)
    operands = case.operands()
    expected = case.expected(*operands)
    for _ in range(2):
        out = WRITABLE[form](case.blank(expected.shape))
        assert case.convolve(*operands, device=device, out=out) is out
        case.check(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcast_operands(device, layout):
    case = Case(layout=layout)
    x, w, bias = case.operands()
    operands = [np.broadcast_to(part, whole.shape) for part, whole in ((x[:1], x), (w[..., :1], w), (bias[0], bias))]
    case.check(case.convolve(*operands, device=device), case.expected(*operands))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NLC", "NCL"])
def test_no_batch_axis_and_an_empty_batch(device, layout):
    case = Case(layout=layout)
    x, w, bias = case.operands()
    expected = case.expected(x, w, bias)
    for place in (np.asarray, lambda array: dw.to_device(array, device)):
        case.check(case.convolve(place(x[0]), w, bias, device=device), expected[0])
        case.check(case.convolve(place(x[:0]), w, bias, device=device), expected[:0])


def test_lists_take_their_type_from_the_arrays():
    y = dw.conv1d([[1], [2], [3]], [[1], [10]], [100])
    assert (y.dtype, y.tolist()) == (np.float64, [[121], [132]])
    assert dw.conv1d(np.ones((3, 1), np.float32), [[1], [10]], [0.5]).dtype == np.float32
    assert dw.conv1d([[1], [2], [3]], np.ones((2, 1), np.float32)).dtype == np.float32


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_is_the_kind_of_x(dtype):
    torch = pytest.importorskip("torch")
    case = Case(dtype=dtype)
    x, w, bias = case.operands()
    for given, kind in ((x, np.ndarray), (as_torch(x), torch.Tensor), (dw.to_device(x, "cpu"), dw.DeviceArray)):
        for weights in (w, w, as_torch(w), Foreign(as_torch(w))):
            y = case.convolve(given, weights, bias)
            assert (type(y), y.dtype) == (kind, given.dtype)
            case.check(y, case.expected(x, w, bias))


@pytest.mark.parametrize("dtype", DTYPES)
def test_device_array_is_shared_through_dlpack(dtype):
    torch = pytest.importorskip("torch")
    x = Case(dtype=dtype).operands()[0]
    shared = torch.from_dlpack(dw.to_device(x, "cpu"))
    gc.collect()
    assert torch.equal(shared, as_torch(x))


def test_data_stays_on_the_device_between_calls(device):
    case = Case()
    x, w, bias = case.operands()
    first = case.convolve(dw.to_device(x, device), w, bias)
    second = case.convolve(first, dw.to_device(w, device), dw.to_device(bias, device))
    assert isinstance(second, dw.DeviceArray)
    assert (second.device.backend, second.shape, second.dtype) == (device, x.shape, x.dtype)
    case.check(second.numpy(), case.expected(first.numpy(), w, bias))


def test_to_device_copies(device):
    x = Case().operands()[0]
    source = np.asfortranarray(x)
    moved = dw.to_device(source, device)
    source[...] = 0
    for destination in (device, "cpu"):
        np.testing.assert_array_equal(dw.to_device(moved, destination).numpy(), x)


@pytest.mark.parametrize("device", ["opencl", "cuda", "gles", "simulated"], indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_views_that_no_kernel_can_walk_are_copied_on_the_device(device, layout):
    case = Case(layout=layout)
    x, w, bias = case.operands()
    expected = case.expected(x, w, bias)
    source, out = View(x, device, np.nan, axis=2, spare=3), View(case.blank(expected.shape), device, 77, 0, 2, 3)
    case.convolve(source.array, View(w, device, np.nan, axis=1, spare=2).array, bias, out=out.array)
    case.check(out.read(), expected)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_duplicate_of_a_device_array_has_its_own_memory(device, duplicate, dtype):
    case = Case(taps=(1, 1), padding=((0, 0), (0, 0)), dtype=dtype)
    x, w, bias = case.operands()
    original = dw.to_device(x, device)
    twin = duplicate(original)
    assert twin.device == original.device
    case.convolve(twin, w, bias, out=twin)
    case.check(twin, case.expected(x, w, bias))
    assert original.numpy().tobytes() == x.tobytes()


def test_weights_are_read_afresh_at_each_call(device):
    case = Case()
    x, w, bias = case.operands()
    for seed in range(3):
        x[...], w[...], bias[...] = case.operands(seed)
        case.check(case.convolve(x, w, bias, device=device), case.expected(x, w, bias))


def test_results_of_repeated_calls_are_separate_arrays():
    case = Case()
    operands = case.operands()
    second, third = [case.convolve(*operands) for _ in range(3)][1:]
    assert not np.shares_memory(second, third)
    assert third.flags.c_contiguous and third.flags.writeable


def test_writing_a_tensor_is_seen_by_autograd():
    torch = pytest.importorskip("torch")
    case = Case()
    x, w, bias = map(as_torch, case.operands())
    for _ in range(2):
        out = torch.zeros_like(x)
        loss = (torch.ones_like(x, requires_grad=True) * out).sum()
        case.convolve(x, w, bias, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("side", [3, 64])
def test_results_start_on_a_cache_line_and_large_ones_just_before_a_page(side):
    y = dw.conv2d(np.ones((1, side, side, 16), np.float32), np.ones((3, 3, 16), np.float32), padding=1)
    assert y.ctypes.data % 64 == 0 and y[0, 1, 1, -1] == 9 and y[0, -1, -1, -1] == 4
    assert side == 3 or -y.ctypes.data % 4096 == 128
