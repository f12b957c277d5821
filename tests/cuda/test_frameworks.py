"""PyTorch's, CuPy's and JAX's arrays on a GPU: used where they lie, and returned in kind."""

import gc

import numpy as np
import pytest
from cases import DTYPES, LAYOUTS, UNPADDED, Case, as_torch

import depthwise as dw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("cuda")


def _mover(library):
    if library == "torch":
        return lambda array: as_torch(array, "cuda")
    module = pytest.importorskip(library)
    if library == "cupy":
        return module.asarray
    if module.default_backend() != "gpu":
        pytest.skip("this JAX was installed without CUDA")
    return module.numpy.asarray


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("library", "dtype"),
    [
        *(("torch", dtype) for dtype in DTYPES),
        ("cupy", "float32"),
        ("cupy", "float16"),
        ("jax", "float32"),
        ("jax", "bfloat16"),
    ],
)
def test_no_copy_and_the_callers_kind_back(library, dtype, layout, no_copies):
    case, move = Case(layout=layout, dtype=dtype), _mover(library)
    # Later calls may take the short path.
    for seed in range(3):
        operands = case.operands(seed)
        x, w, bias = map(move, operands)
        y = case.convolve(x, w, bias)
        assert (type(y), y.dtype, y.device) == (type(x), x.dtype, x.device)
        case.check(y, case.expected(*operands))


@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_host_weights_and_plans(library):
    case, move = Case(), _mover(library)
    x, w, bias = case.operands()
    given, plan = move(x), case.plan(move(x), move(w), bias)
    assert plan.device.backend == "cuda"
    results = [case.convolve(given, w, bias), plan(given), plan(given)]
    del plan
    gc.collect()
    for y in results:
        assert type(y) is type(given)
        case.check(y, case.expected(x, w, bias))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_out_and_in_place(library, no_copies):
    case, move = Case(taps=(1, 1), padding=UNPADDED), _mover(library)
    for seed in range(2):
        operands = case.operands(seed)
        x, w, bias = map(move, operands)
        for out in (move(case.blank(case.shape)), x):
            assert case.convolve(x, w, bias, out=out) is out
            case.check(out, case.expected(*operands))


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_overlap_is_refused_on_a_repeated_call(library):
    case, move = Case(), _mover(library)
    operands = case.operands()
    x, w, bias = map(move, operands)
    case.convolve(x, w, bias, out=move(case.blank(case.shape)))
    with pytest.raises(dw.ArgumentError, match="out overlaps x"):
        case.convolve(x, w, bias, out=x)
    case.check(x, operands[0].astype(np.float64))


def test_jax_array_is_no_out():
    case, move = Case(), _mover("jax")
    with pytest.raises(dw.ArgumentError, match="immutable"):
        case.convolve(*map(move, case.operands()), out=move(case.blank(case.shape)))


def test_operands_from_different_libraries(cuda):
    case = Case()
    x, w, bias = case.operands()
    y = case.convolve(as_torch(x, "cuda"), _mover("cupy")(w), dw.to_device(bias, cuda))
    case.check(y, case.expected(x, w, bias))


def test_device_array_to_pytorch_and_back(cuda):
    x = Case(dtype="bfloat16").operands()[0]
    shared = torch.from_dlpack(dw.to_device(x, cuda))
    gc.collect()
    assert torch.equal(shared, as_torch(x, "cuda"))
    np.testing.assert_array_equal(dw.to_device(shared.transpose(1, 2), cuda).numpy(), x.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("layout", "axis"), [("NHWC", 3), ("NCHW", 1)])
@pytest.mark.parametrize(("channels", "start", "total"), [(16, 8, 32), (13, 3, 19)])
def test_channel_slice_is_not_copied(layout, axis, dtype, channels, start, total, no_copies):
    case = Case((15, 17), channels, (7, 7), padding=((3, 3), (3, 3)), layout=layout, dtype=dtype)
    operands = case.operands()
    x, w, bias = (as_torch(array, "cuda") for array in operands)
    wider = (*x.shape[:axis], total, *x.shape[axis + 1 :])
    source, result = x.new_full(wider, torch.nan), x.new_full(wider, 77)
    out = result.narrow(axis, start, channels).fill_(torch.nan)
    case.convolve(source.narrow(axis, start, channels).copy_(x), w, bias, out=out)
    case.check(out, case.expected(*operands))
    out.fill_(77)
    assert (result == 77).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_unaligned_views_after_aligned_ones(layout, dtype, no_copies):
    def shifted(array, shift):
        tensor = as_torch(array, "cuda")
        return (
            tensor.new_full((array.size + 16,), torch.nan)[shift : shift + array.size].view(array.shape).copy_(tensor)
        )

    case = Case((16, 16), channels=16, layout=layout, dtype=dtype)
    operands = case.operands()
    for shifts in [(0, 0, 0, 0), (1, 0, 0, 0), (0, 0, 0, 2), (0, 1, 0, 0), (0, 0, 1, 0)]:
        x, w, bias, out = map(shifted, (*operands, case.blank(case.shape)), shifts)
        case.check(case.convolve(x, w, bias, out=out), case.expected(*operands), shifts)


def test_transposed_and_broadcast_tensors():
    case = Case((9, 9))
    x, w, bias = case.operands()
    out = as_torch(case.blank(x.shape), "cuda").transpose(1, 2)
    case.convolve(as_torch(x, "cuda").transpose(1, 2), as_torch(w[..., :1], "cuda").expand(w.shape), bias, out=out)
    case.check(out, case.expected(x.swapaxes(1, 2), np.broadcast_to(w[..., :1], w.shape), bias))


@pytest.mark.parametrize("library", ["depthwise", "torch", "cupy"])
def test_out_of_memory_leaves_the_device_working(cuda, library):
    case, move = Case(), (lambda array: dw.to_device(array, cuda)) if library == "depthwise" else _mover(library)
    operands = case.operands()
    x, w, bias = map(move, operands)
    with pytest.raises(dw.OutOfMemoryError, match="memory"):
        case.convolve(x, w, bias, padding=2**17)  # 4 TiB
    case.check(case.convolve(x, w, bias), case.expected(*operands))


def test_tensors_on_another_gpu_leave_the_current_one_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    case = Case()
    operands = case.operands()
    y = case.convolve(*(as_torch(array, "cuda:1") for array in operands))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    case.check(y, case.expected(*operands))
