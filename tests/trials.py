"""Seeded random layers that a named schedule can run, each with one thing that makes them hard."""

import itertools
import math
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from cases import UNPADDED, Case
from simulator import HOPPER
from views import View

from depthwise import arguments, arrays, runtimes
from depthwise.arguments import Spec
from depthwise.execution import calls
from depthwise.kernels import recipes_for
from depthwise.target import CpuTarget
from depthwise.tuning import heuristics

CPU_SCHEDULES = [kind.name for kind in recipes_for(CpuTarget("x86_64", 32, 16, True, True, True))]
GPU_SCHEDULES = [kind.name for kind in recipes_for(HOPPER)]
TENSOR_CORE_SCHEDULES = ["banded", "interleaved"]
TWISTS = (
    "plain",
    "other_weight_order",
    "float32_weights",
    "channel_slice",
    "unaligned",
    "wide_image",
    "long_filter",
    "in_place",
    "not_finite",
    "64_bit_offsets",
)
_IMPOSSIBLE = set(itertools.product(TENSOR_CORE_SCHEDULES, ("float32_weights", "in_place")))
# Keeps the reference and the simulated GPU quick.
_MOST_PRODUCTS = 1_500_000


def pairs(device):
    """Every schedule of a kind of device, with every twist that it can meet."""
    names = CPU_SCHEDULES if device == "cpu" else GPU_SCHEDULES
    return [
        (name, twist)
        for name in names
        for twist in TWISTS
        if (name, twist) not in _IMPOSSIBLE
        and (device, twist) != ("cpu", "64_bit_offsets")
        and not (device == "opencl" and name in TENSOR_CORE_SCHEDULES)
    ]


def _axis(rng, sizes=(1, 4, 7, 8, 14, 16, 24, 33), filters=(1, 2, 3, 3, 3, 4, 5, 7, 9)):
    taps, stride, dilation = rng.choice(filters), rng.choice([1, 1, 1, 2, 2, 3, 5]), rng.choice([1, 1, 1, 2, 3])
    pads = tuple(rng.choice([0, taps // 2 * dilation, rng.randint(0, 12)]) for _ in range(2))
    return max(rng.choice(sizes), (taps - 1) * dilation + 1 - sum(pads)), taps, stride, dilation, pads


def random_case(rng, twist="plain"):
    layout = rng.choice(["NHWC", "NHWC", "NCHW", "NCHW", "NLC", "NCL"])
    axes = [_axis(rng), _axis(rng)]
    if twist == "wide_image":
        axes = [_axis(rng, sizes=(2, 5, 9)), _axis(rng, sizes=(257, 600, 1031, 2500))]
    if twist == "long_filter":
        axes[1 if len(layout) == 3 else rng.randrange(2)] = _axis(rng, (14, 40, 100), (13, 31, 51, 70))
    if len(layout) == 3:
        axes[0] = (1, 1, 1, 1, (0, 0))
    size, taps, stride, dilation, padding = zip(*axes, strict=True)
    case = Case(
        size,
        rng.choice([1, 2, 3, 4, 8, 12, 17, 32]),
        taps,
        batch=rng.choice([1, 2, 5]),
        multiplier=rng.choice([1, 1, 1, 1, 2, 3, 4, 9]),
        stride=stride,
        dilation=dilation,
        padding=padding,
        ceil_mode=rng.random() < 0.3,
        layout=layout,
        dtype=rng.choice(["float32", "float32", "float16", "bfloat16", "float64"]),
        has_bias=rng.random() < 0.5,
        activation=rng.choice([None, None, None, None, "relu", "relu6", "silu", "gelu"]),
    )
    if twist == "float32_weights":
        case = replace(case, dtype=rng.choice(["float16", "bfloat16"]), weight_dtype="float32")
    if twist == "in_place":
        case = replace(case, taps=(1, 1), multiplier=1, stride=(1, 1), padding=UNPADDED)
    if twist == "not_finite":
        case = replace(case, batch=2, size=tuple(max(n, 12) if n > 1 else n for n in size))
    products = math.prod((*case.shape, *case.taps, case.multiplier))
    return case if products <= _MOST_PRODUCTS else random_case(rng, twist)


def layer_of(case):
    options = case.options
    order = ("stride", "padding", "dilation", "ceil_mode", "layout", "weight_layout", "activation")
    settings = arguments.parse_settings(case.rank, *(options[name] for name in order), None)
    outputs, weight_type = case.channels * case.multiplier, case.weight_dtype or case.dtype
    w, bias = Spec((*case.taps[-case.rank :], outputs), weight_type), Spec((outputs,), weight_type)
    return arguments.describe(settings, Spec(case.shape, case.dtype), w, bias if case.has_bias else None)


def offered(problem, target, name):
    kind = next(kind for kind in recipes_for(target) if kind.name == name)
    if kind.refusal(problem, target):
        return []
    return [recipe for recipe in heuristics.candidates(problem, target) if recipe.name == name]


def cases_for(name, twist, target, rng):
    """Random cases for which the schedule has a candidate."""
    for _ in range(5000):
        case = random_case(rng, twist)
        if (case.dtype != "float64" or target.has_float64) and offered(layer_of(case).problem, target, name):
            yield case
    pytest.fail(f"schedule {name!r} took no layer with the twist {twist!r}")


def _views(case, twist, device, rng, x, w, bias):
    """The operands and the output, each among values that would show if they were read or overwritten."""

    def place(values, filler, is_image=False):
        shift = rng.choice([1, 2, 3, 4, 4]) if twist == "unaligned" else 0
        spare = rng.choice([1, 3, 8, 16]) if twist == "channel_slice" and is_image else 0
        return View(values, device, filler, shift, 1 if is_image and not case.is_channels_last else -1, spare)

    channels_first = case.is_channels_last == (twist == "other_weight_order")
    weights = arrays.inspect(place(np.moveaxis(w, -1, 0) if channels_first else w, np.nan).array, "w")
    if channels_first:
        weights = weights.with_axes([*range(1, w.ndim), 0])
    biases = None if bias is None else arrays.inspect(place(bias, np.nan).array, "bias")
    source = place(x, 77 if twist == "in_place" else np.nan, is_image=True)
    result = source if twist == "in_place" else place(case.blank(layer_of(case).out_shape), 77, is_image=True)
    return source, weights, biases, result


def run(device, name, twist, seed):
    """Check one candidate, reading every array where it lies: the cheapest for odd seeds, else any."""
    runtime, rng = runtimes.get(device), random.Random(f"{name} {twist} {seed}")
    if name in TENSOR_CORE_SCHEDULES and not runtime.target.matrix_products:
        pytest.skip(f"{device} has no tensor cores that the schedule can use")
    narrow = 0 if twist == "64_bit_offsets" else calls._NARROW_OFFSETS
    for case in cases_for(name, twist, runtime.target, rng):
        x, w, bias = case.operands(seed)
        if twist == "not_finite":
            for value in (np.nan, np.inf, -np.inf) * 2:
                x.flat[rng.randrange(x.size)] = value
        layer = layer_of(case)
        source, weights, biases, result = _views(case, twist, device, rng, x, w, bias)
        images = [arrays.inspect(view.array, "x") for view in (source, result)]
        with mock.patch.object(calls, "_NARROW_OFFSETS", narrow):
            # Only `dw.plan` takes a schedule, and it would rearrange the weights.
            call = calls.Call(layer, runtime, images[0])
            four_axes = [image.with_axes(layer.axes) for image in images]
            problem = calls.specialise(layer, runtime, *four_axes, call.readable_weights(weights, biases))[0]
            recipes = offered(problem, runtime.target, name)
            if not recipes:
                continue
            chosen = min(recipes, key=lambda recipe: recipe.cost()) if seed % 2 else rng.choice(recipes)
            call.schedule = chosen.schedule
            call.run(result.array, (weights, biases))
        assert not call.has_copied
        case.check(result.read(), case.expected(x, w, bias), chosen.schedule)
        return
