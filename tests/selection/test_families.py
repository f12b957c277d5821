"""GPU families, and the tiles that Mali's table gives."""

from dataclasses import replace

import numpy as np
import pytest
from cases import Case
from simulator import HOPPER
from trials import layer_of

import depthwise as dw
from depthwise import families, reference
from depthwise.printers import print_kernel
from depthwise.selection import heuristics

MALIS = ("Mali-T860", "Mali-G71", "Mali-G52", "Mali-G77", "Mali-G715")
BOARD = replace(HOPPER, max_group=512, matrix_products=False, dot_products=False, largest_image=(4096, 4096))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((f"Mali-T{number} ARM", "midgard") for number in (628, 760, 880)),
        *((f"Mali-G{number} r1p0", "bifrost") for number in (31, 51, 52, 71, 72, 76)),
        *((f"Mali-G{number} MC4 r0p1", "valhall") for number in (57, 68, 77, 78, 310, 610, 710, 720)),
        ("Mali-G715-Immortalis MC11", "valhall"),
        ("Immortalis-G925", "valhall"),
        ("Mali-G1-Ultra", "valhall"),
        ("Mali-G52 (Panfrost)", "bifrost"),
        ("G76", "bifrost"),
        ("QUALCOMM Adreno(TM) 740", "adreno"),
        ("Adreno740", "adreno"),
        ("FD640", "adreno"),
        ("T760", "midgard"),
        ("T4", None),
        ("Intel(R) Iris(R) Xe Graphics", "intel"),
        ("gfx1100 Advanced Micro Devices, Inc.", "amd"),
        ("AMD Radeon RX 6800", "amd"),
        ("NVIDIA H100 80GB HBM3", "nvidia"),
        ("T600 Laptop GPU NVIDIA Corporation", "nvidia"),
        ("llvmpipe (LLVM 15.0.6, 256 bits)", None),
    ],
)
def test_names_give_families(name, family):
    assert families.identify(name) == family


@pytest.mark.parametrize(
    ("name", "changes", "lanes", "columns", "has_image", "span", "group"),
    [
        ("Mali-G78", {}, 4, 2, 1, 16, 256),
        ("Mali-G78", {"channels": 256}, 4, 2, 1, 8, 64),
        ("Mali-G71", {}, 4, 2, 0, 16, 256),
        ("Mali-T860", {"dtype": "float16"}, 8, 5, 0, 8, 128),
        ("Mali-G76", {"dtype": "float16", "size": (9, 12)}, 4, 4, 1, 16, 256),
        ("Mali-G77", {"dtype": "float16"}, 4, 2, 1, 16, 256),
        ("Mali-G78", {"stride": (1, 2)}, 4, 1, 1, 16, 256),
        ("Mali-G78", {"dilation": (1, 2)}, 4, 1, 1, 16, 256),
        ("Mali-G78", {"taps": (3, 9)}, 4, 1, 1, 16, 256),
        ("Mali-G78", {"taps": (1, 1)}, 4, 1, 0, 16, 256),
        ("Mali-G78", {"multiplier": 6}, 2, 2, 0, 8, 64),
        ("Mali-G78", {"multiplier": 8}, 4, 2, 1, 8, 64),
        ("Mali-G78", {"channels": 7}, 1, 2, 0, 7, 112),
    ],
)
def test_the_table(name, changes, lanes, columns, has_image, span, group):
    problem = replace(layer_of(replace(Case(channels=64), **changes)).problem, planned_as=name)
    chosen = heuristics.choose(problem, BOARD)
    found = (chosen.lanes, chosen.rows, chosen.columns, chosen.weight_image, chosen.span, chosen.group)
    assert found == (lanes, 1, columns, has_image, span, group)


@pytest.mark.parametrize("most", [1, 24, 64])
def test_the_table_is_made_legal(most):
    problem = replace(layer_of(Case(channels=124)).problem, planned_as="Mali-G78")
    chosen = heuristics.choose(problem, replace(BOARD, max_group=most, largest_image=(16, 16)))
    assert chosen.invalid_reason() is None and chosen.group <= most and not chosen.weight_image


@pytest.mark.parametrize("name", [*MALIS, "Adreno 740", "intel", "amd"])
@pytest.mark.parametrize(
    "case",
    [
        Case(channels=136, dtype="float16", activation="relu6"),
        pytest.param(Case(channels=5, multiplier=4, taps=(5, 5), stride=(2, 2)), marks=pytest.mark.full),
        pytest.param(Case(layout="NCHW", taps=(5, 5)), marks=pytest.mark.full),
        pytest.param(Case((1, 300), taps=(1, 101), layout="NLC"), marks=pytest.mark.full),
    ],
)
def test_any_gpu_runs_a_named_ones_kernels(device, name, case):
    if device == "cpu":
        with pytest.raises(dw.ArgumentError, match="runs no GPU kernels"):
            case.plan(*case.operands(), plan_as=name)
        return
    operands = case.operands()
    plan = case.plan(*operands, device=device, plan_as=name)
    case.check(plan(operands[0]), case.expected(*operands))
    assert f"planning as {name}" in plan.explain()


def test_8_bit_layers_follow_the_table(opencl):
    rng, quant = np.random.default_rng(0), dw.Quant((0.5, -3), (0.002, 0), (0.5, 4))
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in ((1, 7, 6, 8), (3, 3, 8)))
    plan = dw.plan(x, w, quant=quant, device=opencl, plan_as="Mali-G610")
    assert [plan.schedule[name] for name in ("lanes", "columns", "weight_image")] == [4, 2, 0]
    np.testing.assert_array_equal(plan(x), reference.quantized_conv2d(x, w, None, quant))


def test_midgard_multiplies_and_adds_apart(opencl):
    sources = [
        Case().plan(*Case().operands(), device=opencl, plan_as=name).source for name in ("Mali-T860", "Mali-G52")
    ]
    assert ["fma(" in source for source in sources] == [False, True]


@pytest.mark.parametrize(("name", "error"), [("Voodoo 2", dw.ArgumentError), (78, dw.ArgumentTypeError)])
def test_an_unknown_name_is_an_error(name, error):
    with pytest.raises(error, match="plan_as is"):
        Case().plan(*Case().operands(), plan_as=name)


@pytest.mark.parametrize("job", ["forward", "weight_gradient"])
@pytest.mark.parametrize(
    ("layout", "taps", "name"), [("NHWC", 7, "llvmpipe"), ("NCHW", 7, "Adreno 740"), ("NHWC", 21, "Mali-G78")]
)
def test_kernels_are_short_for_drivers_other_than_nvidias(job, layout, taps, name):
    problem = layer_of(Case((56, 56), 96, (taps, taps), layout=layout), job).problem
    target = families.adapted(replace(BOARD, quick_products=families.quick_products(name)), name)
    source = print_kernel(heuristics.choose(problem, target).build(), "opencl", target)
    # Beyond its tile, a gradient has one multiply-add for each of its sums.
    assert 0 < source.count("fma(") <= 800 + 49 * (job == "weight_gradient")
    assert families.quick_products("NVIDIA H100 80GB HBM3") is None


def test_planning_as_another_gpu_brings_no_fma_to_a_device_without_it():
    assert not families.adapted(replace(BOARD, fuses=False), "Mali-G78").fuses
