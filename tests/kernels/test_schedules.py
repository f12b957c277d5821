"""Seeded property tests: every schedule, and the default choice, against the reference."""

import random
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import LAYOUTS, Case
from quantized_cases import QuantizedCase
from sampling import on_devices
from simulator import HOPPER, SimulatedProgram

import depthwise as dw
from depthwise import runtimes
from depthwise.engine import dispatch, split
from depthwise.kernels import recipes_for
from depthwise.kernels.cpu import tiles
from depthwise.kernels.gpu import stacked
from depthwise.selection import heuristics

SEEDS = 6


def _trials(device, seeds, job="forward", one_in=1):
    """Each schedule meets each twist: by default with `seeds` seeds, which rotate, and under --full with all.

    With `one_in`, only that share of the pairs runs by default.
    """
    for turn, (name, twist) in enumerate(trials.pairs(device, job)):
        for seed in range(SEEDS):
            is_sampled = turn % one_in == 0 and (seed + turn) % SEEDS < seeds
            yield pytest.param(device, name, twist, seed, marks=() if is_sampled else pytest.mark.full)


@pytest.mark.parametrize(
    ("device", "name", "twist", "seed"),
    [*_trials("cpu", 4), *_trials("opencl", 1), *_trials("gles", 0), *_trials("cuda", 2), *_trials("simulated", 2)],
    indirect=["device"],
)
def test_schedule(device, name, twist, seed):
    trials.run(device, name, twist, seed)


@pytest.mark.parametrize(
    ("device", "name", "twist", "seed"),
    [
        *_trials("cpu", 2, "quantized"),
        *_trials("opencl", 1, "quantized", one_in=5),
        *_trials("gles", 0, "quantized"),
        *_trials("cuda", 2, "quantized"),
        *_trials("simulated", 1, "quantized"),
    ],
    indirect=["device"],
)
def test_schedule_in_8_bits(device, name, twist, seed):
    trials.run(device, name, twist, seed, "quantized")


def _gradient_trials(device, one_in):
    """As `_trials`. By default a schedule meets one in `one_in` of its twists, with one seed."""
    triples = [(job, *pair) for job in trials.JOBS[1:] for pair in trials.pairs(device, job)]
    for turn, (job, name, twist) in enumerate(triples):
        for seed in range(SEEDS):
            is_sampled = turn % one_in == 0 and seed == turn // one_in % SEEDS
            yield pytest.param(device, job, name, twist, seed, marks=() if is_sampled else pytest.mark.full)


@pytest.mark.parametrize(
    ("device", "job", "name", "twist", "seed"),
    [
        *_gradient_trials("cpu", 4),
        *_gradient_trials("opencl", 47),
        *_gradient_trials("gles", 23),
        *_gradient_trials("cuda", 1),
        *_gradient_trials("simulated", 7),
    ],
    indirect=["device"],
)
def test_schedule_for_gradients(device, job, name, twist, seed):
    trials.run(device, name, twist, seed, job)


@pytest.mark.parametrize("device", ["cpu", "simulated"])
@pytest.mark.parametrize("computes", ["output", "weight_gradient"])
def test_no_schedule_or_twist_is_left_out(device, computes):
    jobs = [job for job in trials.JOBS if (job == "weight_gradient") == (computes == "weight_gradient")]
    tried = {pair for job in jobs for pair in trials.pairs(device, job)}
    quantized = set(trials.pairs(device, "quantized"))
    for kind in recipes_for(trials.TARGETS[device], computes):
        usual = {(kind.name, twist) for twist in ("plain", "channel_slice", "unaligned")}
        assert usual <= quantized if kind.name == "dots" else {*usual, (kind.name, "not_finite")} <= tried
    for job in (*jobs, "quantized"):
        twists = set(trials.TWISTS[job]) - ({"64_bit_offsets"} if device == "cpu" else set())
        assert {twist for _, twist in trials.pairs(device, job)} == twists


def test_a_layer_that_may_run_in_place_gets_no_loads_that_overlap_other_threads_stores():
    assert {"lines", "spans"} <= set(trials.schedules(trials.HOPPER))
    assert not {"lines", "spans"} & set(trials.schedules(trials.HOPPER, twist="in_place"))


@pytest.mark.parametrize("job", trials.JOBS[:3])
def test_tensor_cores_take_float32_weights_only_if_they_may_be_rounded(job):
    names = {name for name in trials.schedules(HOPPER, job) if trials.needs_tensor_cores(name, job)}
    assert names and names <= set(trials.schedules(HOPPER, job, "rounded_weights"))
    assert not names & set(trials.schedules(HOPPER, job, "float32_weights"))


@on_devices("seed", {seed: seed for seed in range(150)}, cpu=40, opencl=10, gles=6, cuda=30, simulated=8)
def test_default_choice(device, seed):
    rng = random.Random(seed)
    case = trials.random_case(rng, rng.choice(["plain", "plain", "plain", "wide_image", "long_filter"]))
    if case.dtype not in runtimes.get(device).device.dtypes:
        case = replace(case, dtype="float32")
    case.verify(device)


@on_devices("seed", {seed: seed for seed in range(150)}, cpu=20, opencl=3, gles=1, cuda=20, simulated=3)
def test_default_choice_in_8_bits(device, seed):
    rng = random.Random(seed)
    trials.random_case(rng, rng.choice(["plain", "plain", "wide_image", "long_filter"]), "quantized").verify(device)


EDGES = {
    "filter_as_large_as_the_image": Case((14, 14), taps=(14, 14), padding=((0, 0), (0, 0))),
    "51x5": Case((20, 12), taps=(51, 5), padding=((25, 25), (2, 2))),
    "pads_beyond_the_filter": Case((4, 5), padding=((7, 0), (2, 9))),
    "stride_beyond_the_image": Case((4, 5), stride=(9, 40), ceil_mode=True),
    "windows_that_miss_the_image": Case((2, 2), taps=(2, 2), dilation=(7, 7), padding=((4, 4), (4, 4))),
    "one_pixel": Case((1, 1), channels=1, batch=1),
    "multiplier_64": Case(channels=1, multiplier=64, stride=(2, 2)),
}
EDGE_CASES = {f"{name}-{layout}": replace(case, layout=layout) for name, case in EDGES.items() for layout in LAYOUTS}


@on_devices("case", EDGE_CASES, cpu=14, opencl=6, gles=4, cuda=14, simulated=6)
def test_edge_of_the_geometry(device, case):
    case.verify(device)


@on_devices("case", EDGE_CASES, cpu=6, opencl=1, gles=1, cuda=14, simulated=2)
def test_edge_of_the_geometry_in_8_bits(device, case):
    QuantizedCase.like(case, random.Random(repr(case))).verify(device)


@pytest.mark.parametrize("device", ["simulated", "cuda"], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (kind.name, layout)
        for kind in recipes_for(HOPPER)
        if trials.needs_tensor_cores(kind.name)
        for layout in kind.layouts
    ],
)
def test_tensor_cores_keep_nan_and_infinity_to_their_windows(device, name, layout, dtype):
    if not runtimes.get(device).target.matrix_products:
        pytest.skip("this GPU has no tensor cores that the schedule can use")
    case = Case((20, 20), taps=(5, 5), padding=((2, 2), (2, 2)), layout=layout, dtype=dtype, activation="relu")
    x, w, bias = case.operands()
    pixels = x if case.is_channels_last else np.moveaxis(x, 1, -1)
    pixels[0, 0, 0, 0], pixels[0, 9, 15, 3], pixels[1, 19, 19, 7] = np.nan, np.inf, np.nan
    expected = case.expected(x, w, bias)
    assert np.isnan(expected).sum() == 18
    out = dw.to_device(case.blank(expected.shape), device)
    case.plan(x, w, bias, device=device, schedule=name)(dw.to_device(x, device), out=out)
    case.check(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batch_too_large_for_one_launch_is_split(simulated, monkeypatch, layout):
    launches, launch = [], SimulatedProgram.launch
    monkeypatch.setattr(SimulatedProgram, "launch", lambda *given: launches.append(given) or launch(*given))
    monkeypatch.setattr(split, "_MOST_THREADS", 1)
    dispatch.forget()
    case = Case(batch=5, layout=layout)
    case.check(case.convolve(*case.operands(), device=simulated), case.expected(*case.operands()))
    dispatch.forget()
    assert len(launches) == 5


@pytest.mark.parametrize(("dtype", "small"), [("float16", 2.0**-11), ("bfloat16", 2.0**-8)])
@pytest.mark.parametrize("device", ["cpu", "cuda", "simulated"], indirect=True)
def test_16_bit_sums_are_kept_in_float32(device, dtype, small):
    case = Case((5, 5), taps=(5, 5), padding=((0, 0), (0, 0)), dtype=dtype)
    x, w, _ = case.operands()
    # Added to 1 in 16 bits, each of the small terms would be rounded away.
    x[...], w[...] = small, 1
    x[:, 0, 0] = 1
    assert (case.convolve(x, w, device=device).astype(np.float64) == 1 + 24 * small).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [(1, 1), (2, 2)])
def test_a_batch_too_large_for_the_caches(layout, stride):
    """CPU kernels then prefetch, also past the tensors' ends."""
    case = Case((57, 57), 72, batch=16, stride=stride, layout=layout)
    x, w, bias = case.operands()
    expected = case.expected(x, w, bias)
    assert (x.size + expected.size) * x.itemsize > tiles._LAST_CACHE_BYTES
    case.check(case.convolve(x, w, bias, out=case.blank(expected.shape)), expected)


def test_planning_lists_no_band_that_is_far_too_large(monkeypatch):
    monkeypatch.setattr(stacked, "_band", lambda *axes: pytest.fail("a million terms would be listed"))
    case = Case((1200, 1), taps=(1199, 1), padding=((599, 599), (0, 0)), layout="NCHW", dtype="float16")
    assert "too many products" in stacked.GpuStacked.unsupported_reason(trials.layer_of(case).problem, HOPPER)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("taps", [27, 31, 51])
def test_a_cpu_sums_a_large_filters_gradient_in_vectors(layout, taps):
    case = Case((20, 20), 32, (taps, taps), batch=1, padding=((taps // 2,) * 2,) * 2, layout=layout)
    widest = replace(trials.TARGETS["cpu"], vector_bytes=64, registers=32)
    assert heuristics.choose(trials.layer_of(case, "weight_gradient").problem, widest).name == "packed"
    (x, w, _), grad = case.operands(), case.normal(trials.layer_of(case).out_shape)
    gradients = case.weight_gradient(x, grad, w.shape, bias=True)
    case.check_weight_gradients(gradients, case.expected_weight_gradients(x, grad), grad)
