"""OpenCL kernels that read the weights or the input through the texture path."""

from dataclasses import replace

import numpy as np
import pytest
from cases import Case

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.target import GpuTarget

USES = [{"weight_image": 1}, {"input_image": 1}, {"weight_image": 1, "input_image": 1}]
CASES = [
    Case(),
    Case(dtype="float16", channels=16, taps=(5, 3), stride=(2, 1), activation="relu"),
    Case(dtype="bfloat16", weight_dtype="float32", dilation=(2, 2), padding=((3, 0), (1, 4))),
    Case(channels=4, multiplier=2, taps=(9, 9), padding=((4, 4), (4, 4)), batch=3),
]


@pytest.fixture
def imaging(opencl):
    runtime = runtimes.get(opencl)
    if not runtime.target.largest_image:
        pytest.skip("this OpenCL device has no images")
    return runtime


def run(case, x, w, bias, **options):
    plan = case.plan(x, w, bias, device="opencl", schedule=dw.Schedule("registers", **options))
    assert all(plan.schedule[name] == value for name, value in options.items())
    assert "read_image" in plan.source
    return plan


@pytest.mark.parametrize(
    ("case", "use"), [(case, use) for case in CASES for use in USES if "input_image" not in use or case.multiplier == 1]
)
def test_images_give_the_references_results(imaging, case, use):
    x, w, bias = case.operands()
    plan = run(case, x, w, bias, **use)
    for values in (x, -x):  # the second call must not see the first one's image
        case.check(plan(dw.to_device(values, "opencl")), case.expected(values, w, bias))


def test_a_looped_filter_reads_images(imaging):
    case = Case((6, 80), taps=(3, 70), padding=((1, 1), (30, 2)))
    operands = case.operands()
    case.check(run(case, *operands, unroll=0, **USES[2])(operands[0]), case.expected(*operands))


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("uint8", 200)])
def test_8_bit_images_are_exact(imaging, dtype, zero):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, w = (rng.integers(limits.min, limits.max, shape, dtype) for shape in ((2, 7, 6, 8), (3, 3, 8)))
    quant = dw.Quant((0.5, 9), (0.002, zero), (0.5, 100))
    plan = dw.plan(x, w, padding=1, quant=quant, device="opencl", schedule=dw.Schedule("registers", **USES[2]))
    np.testing.assert_array_equal(plan(x), reference.quantized_conv2d(x, w, None, quant, padding=((1, 1), (1, 1))))


def test_images_of_a_batch_that_lies_apart(imaging):
    cl_array = pytest.importorskip("pyopencl.array")
    case = Case(batch=6)
    x, w, bias = case.operands()
    view = cl_array.to_device(imaging.default_stream, x)[1::2]
    case.check(run(case, x, w, bias, input_image=1)(view), case.expected(x[1::2], w, bias))


def test_a_batch_taller_than_the_largest_image_is_split(imaging):
    case = Case((64, 2), 4, batch=imaging.target.largest_image[1] // 64 + 3)
    operands = case.operands()
    case.check(run(case, *operands, input_image=1)(operands[0]), case.expected(*operands))


def test_aligned_rows_are_not_copied_where_the_driver_can_share_them(imaging, monkeypatch):
    if not imaging.images.can_alias:
        pytest.skip("this driver lacks cl_khr_image2d_from_buffer")
    from depthwise.runtimes.opencl.checks import pitch_alignment

    copies = []
    monkeypatch.setattr(imaging.images, "record", copies.append)
    for width, expected in ((2 * pitch_alignment(imaging.handle), 0), (2 * pitch_alignment(imaging.handle) + 1, 1)):
        case = Case((5, width), 4)
        operands = case.operands()
        case.check(run(case, *operands, input_image=1)(operands[0]), case.expected(*operands))
        assert len(copies) == (expected if pitch_alignment(imaging.handle) > 1 else 0)


@pytest.mark.parametrize(
    ("case", "option", "reason"),
    [
        (Case(channels=6), "weight_image", "a texel holds 4 channels, and there are 6"),
        (Case(channels=2, multiplier=2), "input_image", "there are 2"),
        (Case(dtype="float64"), "weight_image", "float64"),
        (Case(layout="NLC"), "input_image", "only known when it is called"),
        (Case((1, 2**17), 4, batch=1), "input_image", "the device allows"),
    ],
)
def test_an_impossible_image_is_an_error(imaging, case, option, reason):
    with pytest.raises(dw.ArgumentError, match=f"cannot be an image: .*{reason}"):
        run(case, *case.operands(), **{option: 1})


def test_a_device_without_images_says_so(simulated):
    with pytest.raises(dw.ArgumentError, match="has no images"):
        Case().plan(*Case().operands(), device=simulated, schedule=dw.Schedule("registers", weight_image=1))


def test_options_from_before_images_still_fix_a_schedule(opencl):
    options = {"lanes": 2, "rows": 3, "columns": 5, "span": 2, "group": 24, "unroll": 1}
    case = replace(Case(), batch=1)
    plan = case.plan(*case.operands(), device=opencl, schedule=dw.Schedule("registers", **options))
    assert plan.schedule == dw.Schedule("registers", **options, weight_image=0, input_image=0)


def test_mapped_memory_is_the_arrays_own(opencl):
    x, w = np.zeros((1, 4, 4, 2), np.float32), np.full((1, 1, 2), 2, np.float32)
    for device in (opencl, "cpu"):
        array = dw.to_device(x, device)
        with array.mapped() as view:
            view[...] = 3
        with dw.conv2d(array, w).mapped() as view:
            np.testing.assert_array_equal(view, np.full(x.shape, 6, np.float32))


def test_a_mapped_view_cannot_be_written_after_its_block(opencl):
    for device in (opencl, "cpu"):
        array = dw.to_device(np.zeros(4, np.float32), device)
        for value in (1, 2):
            with array.mapped() as view:
                view[...] = value
            with pytest.raises(ValueError, match="read-only"):
                view[...] = 3
            np.testing.assert_array_equal(array.numpy(), np.full(4, value))


def test_the_reason_for_no_input_image_is_given_when_both_images_are_asked_for(opencl):
    x, w = np.zeros((1, 6, 8), np.float32), np.zeros((3, 8), np.float32)
    with pytest.raises(dw.ArgumentError, match="the input cannot be an image"):
        dw.plan(x, w, layout="NLC", device=opencl, schedule=dw.Schedule("registers", weight_image=1, input_image=1))


@pytest.mark.parametrize(
    ("use", "multiplier", "lanes"), [("input_image", 2, 8), ("input_image", 4, 16), ("weight_image", 3, 12)]
)
def test_the_lanes_that_an_image_needs_are_named_and_work(opencl, use, multiplier, lanes):
    case = Case(channels=8, multiplier=multiplier)
    operands = case.operands()
    with pytest.raises(dw.ArgumentError, match=f"lanes={lanes}, span=1$"):
        case.plan(*operands, device=opencl, schedule=dw.Schedule("registers", **{use: 1}))
    plan = case.plan(*operands, device=opencl, schedule=dw.Schedule("registers", lanes=lanes, span=1, **{use: 1}))
    case.check(plan(operands[0]), case.expected(*operands))


def test_a_cpu_is_of_no_gpu_family(opencl):
    runtime = runtimes.get(opencl)
    if runtime.device.is_gpu:
        pytest.skip("the OpenCL device is a GPU")
    assert runtime.target.warp == GpuTarget.warp


def test_memory_that_is_shared_with_the_host_is_allocated_for_mapping(opencl):
    cl, runtime = pytest.importorskip("pyopencl"), runtimes.get(opencl)
    for memory in (runtime.allocate(64, None), runtime.upload(np.ones(4), None)):
        assert bool(memory.address[0].flags & cl.mem_flags.ALLOC_HOST_PTR) == bool(runtime.handle.host_unified_memory)
