"""A layer that meets many image sizes, and the size-generic kernels that then serve it."""

import os
import random
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import trials
from cases import LAYOUTS, Case, same_padding
from sampling import on_devices

import depthwise as dw
from depthwise import dtypes, reference, runtimes
from depthwise.engine import compile, dispatch, runners, specialize
from depthwise.kernels import TunableRecipe
from depthwise.kernels.gpu.spans_division import reciprocal
from depthwise.selection import heuristics

SIZES = random.Random(0).sample([(h, w) for h in range(3, 40) for w in range(3, 40)], 200)
QUANT = dw.Quant((0.5, 3), (0.004, 0), (0.7, -5))


@pytest.fixture
def compiled(own_cache, monkeypatch):
    """The problem of each kernel that is made."""
    problems, write = [], compile.write

    def noting(recipe, *rest):
        problems.extend([recipe.problem] if isinstance(recipe, TunableRecipe) else [])
        return write(recipe, *rest)

    monkeypatch.setattr(compile, "write", noting)
    return problems


def _same(size, layout):
    padding = same_padding(size, (3, 3), (2, 2), (1, 1))
    return Case(size, 6, batch=1, stride=(2, 2), padding=padding, layout=layout)


@pytest.mark.parametrize(
    ("device", "layout", "count"),
    [("cpu", "NHWC", 200), ("simulated", "NCHW", 30), ("cuda", "NHWC", 200), ("cuda", "NCHW", 200)],
    indirect=["device"],
)
def test_many_sizes_take_few_kernels_in_each_pass(device, layout, count, compiled):
    for size in SIZES[:count]:
        case = _same(size, layout)
        x, w, bias = case.operands()
        y = case.convolve(x, w, bias, padding="same", device=device)
        case.check(y, case.expected(x, w, bias))
        grad_x = case.input_gradient(y, w, x.shape, padding="same", device=device)
        case.check_input_gradient(grad_x, case.expected_input_gradient(y, w))
        grads = case.weight_gradient(x, y, w.shape, bias=True, padding="same", device=device)
        case.check_weight_gradients(grads, case.expected_weight_gradients(x, y), y)
    passes = [(problem.is_flipped, problem.computes == "weight_gradient") for problem in compiled]
    assert len(set(passes)) == 3 and max(map(passes.count, passes)) <= 8


def _check_8_bits(case, device):
    rng, (low, high) = np.random.default_rng(0), dtypes.limits("int8")
    x = rng.integers(low, high + 1, case.shape).astype(np.int8)
    w = rng.integers(-127, 128, (*case.taps, case.channels * case.multiplier)).astype(np.int8)
    geometry = {name: case.options[name] for name in ("stride", "padding", "dilation", "layout")}
    y = dw.conv2d(x, w, quant=QUANT, weight_layout="HWC", device=device, **geometry)
    assert np.array_equal(y, reference.quantized_conv2d(x, w, None, QUANT, **geometry)), case


def test_many_sizes_take_few_8_bit_kernels(compiled):
    for size in SIZES[:40]:
        _check_8_bits(_same(size, "NHWC"), "cpu")
    assert len(compiled) <= 8


def test_many_sizes_take_few_kernels_in_pytorch(compiled):
    torch = pytest.importorskip("torch")
    import depthwise.torch as dwt

    layer = dwt.convert(torch.nn.Conv2d(4, 4, 3, padding=1, groups=4).double())
    for size in SIZES[:12]:
        x = torch.randn(2, 4, *size, dtype=torch.float64, requires_grad=True)
        ours, theirs = layer(x), torch.conv2d(x, layer.weight, layer.bias, padding=1, groups=4)
        got, expected = ((y, *torch.autograd.grad(y.square().sum(), (x, layer.weight))) for y in (ours, theirs))
        torch.testing.assert_close(got, expected)
    assert len(compiled) == 3 * 5


def test_plans_and_the_first_sizes_stay_specialised(compiled):
    for size in SIZES[:6]:
        Case(size).verify("cpu")
    assert [problem.rows.size for problem in compiled] == [*(size[0] for size in SIZES[:4]), None]
    case = Case(SIZES[7])
    assert "any size" not in case.plan(*case.operands()).explain()


def test_the_number_of_specialised_sizes_can_be_set(compiled, monkeypatch):
    monkeypatch.setenv(specialize.SIZES_VARIABLE, "0")
    Case().verify("cpu")
    assert compiled[0].rows.size is None
    monkeypatch.setenv(specialize.SIZES_VARIABLE, "few")
    with pytest.raises(dw.ArgumentError, match="whole number"):
        Case((5, 5)).verify("cpu")


def test_with_no_specialised_sizes_one_kernel_serves_all(compiled, monkeypatch):
    monkeypatch.setenv(specialize.SIZES_VARIABLE, "0")
    for size in ((4, 4), (90, 5), (5, 200), (40, 40)):
        Case(size).verify("cpu")
    assert len(compiled) == 1


def test_a_size_that_gets_its_own_kernel_leaves_the_generic_one_as_it_is(compiled, monkeypatch):
    monkeypatch.setenv(specialize.SIZES_VARIABLE, "1")
    monkeypatch.setattr(runners, "HOT_CALLS", 2)
    for size in ((4, 4), (90, 90), (90, 90), (90, 90), (7, 7)):
        case = Case(size, batch=1)
        case.convolve(*case.operands())
    assert [problem.cols.size for problem in compiled] == [4, None, 90]


def _always_generic(rng, sizes=(10, 20, 80)):
    """With tiles chosen for any size at all, not the one that they meet."""
    typical = rng.choice(sizes), rng.choice(sizes)
    return mock.patch.object(
        specialize,
        "meet",
        lambda problem, runtime: specialize.generic(problem, runtime, *typical) if problem.cols.size else problem,
    )


def _pick_any(rng):
    """Calls get a random one of all the candidates of a random schedule."""

    def pick(problem, target):
        recipes = heuristics.candidates(problem, target)
        name = rng.choice(sorted({recipe.name for recipe in recipes}))
        return rng.choice([recipe for recipe in recipes if recipe.name == name])

    return trials.choosing(pick)


@on_devices("seed", {seed: seed for seed in range(400)}, cpu=20, opencl=2, cuda=40, simulated=10)
def test_any_schedule_with_run_time_sizes(device, seed, own_cache):
    rng = random.Random(seed)
    job, twist = (
        (*trials.JOBS, "8_bits")[seed % 5],
        rng.choice(["plain", "plain", "wide_image", "long_filter", "channel_slice"]),
    )
    case = trials.random_case(rng, twist)
    while case.rank == 1 or case.dtype not in runtimes.get(device).device.dtypes:
        case = trials.random_case(rng, twist)
    if rng.random() < 0.4:  # as tall as it was wide
        case = replace(
            case, **{name: getattr(case, name)[::-1] for name in ("size", "taps", "stride", "dilation", "padding")}
        )
    with _always_generic(rng), _pick_any(rng) as taken:
        if job == "8_bits":
            _check_8_bits(case, device)
        else:
            trial = trials._Trial(device, case, job, twist, rng)
            (trial.correlate if job == "weight_gradient" else trial.convolve)(seed, taken)


EDGE_SIZES = [(1, 1), (1, 3), (2, 2), (5, 4), (9, 16), (11, 17), (40, 3), (3, 61), (37, 50)]


@on_devices("seed", {seed: seed for seed in range(60)}, cpu=4)
def test_one_planes_kernel_serves_images_below_and_beyond_its_window(device, seed, own_cache):
    rng = random.Random(seed)
    taps, stride, dilation = ((rng.choice(each), rng.choice(each)) for each in ([2, 3, 7], [1, 1, 2, 3], [1, 1, 2]))
    padding = tuple(
        (n * apart // 2 + rng.randrange(3), n * apart // 2) for n, apart in zip(taps, dilation, strict=True)
    )
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "multiplier": rng.choice([1, 2])}
    dtype = rng.choice(["float32", "bfloat16", "float64"])
    with (
        _always_generic(rng, (10, 20) if taps[0] * taps[1] > 9 else (10,)),
        trials.forced("planes", lambda each: random.Random(seed).choice(each)),
    ):
        for size in EDGE_SIZES:
            Case(size, 37, taps, layout="NCHW", dtype=dtype, **geometry).verify(device)


@pytest.mark.parametrize("taps", [1, 3, 5, 7])
def test_one_kernel_of_paired_outputs_serves_odd_and_even_widths(taps, own_cache):
    rng = random.Random(taps)
    is_paired = trials.forced("dots", lambda each: random.Random(taps).choice(each), lambda each: each.paired)
    with _always_generic(rng), is_paired:
        for size in EDGE_SIZES:
            _check_8_bits(Case(size, 70, (3, taps), padding=((1, 1), (taps // 2, taps // 2))), "cpu")


@on_devices("seed", {seed: seed for seed in range(120)}, cuda=24, simulated=12)
def test_tensor_cores_with_run_time_sizes(device, seed, own_cache):
    rng, target = random.Random(seed), runtimes.get(device).target
    name, job = ("banded", "banded", "interleaved")[seed % 3], rng.choice(["forward", "forward", "input_gradient"])
    twist = rng.choice(["plain", "wide_image", "long_filter", "channel_slice", "not_finite", "rounded_weights"])
    trials.skip_without_tensor_cores(target, name)
    with _always_generic(rng), trials.forced(name, rng.choice) as taken:
        for case in trials.cases_for(name, twist, target, rng, job):
            with suppress(trials.NoCandidateError):
                return trials._Trial(device, case, job, twist, rng).convolve(seed, taken)


@on_devices("seed", {seed: seed for seed in range(90)}, cuda=30, simulated=6)
def test_one_staging_kernel_serves_every_width(device, seed, own_cache):
    """Planes are staged whole, in strips and in parts of rows, with copies of each width."""
    rng, name = random.Random(seed), ("spans", "spans", "banded")[seed % 3]
    trials.skip_without_tensor_cores(runtimes.get(device).target, name)
    taps, stride, dilation = ((rng.choice(each), rng.choice(each)) for each in ([2, 3, 7], [1, 1, 2], [1, 1, 1, 2]))
    padding = tuple(
        (n * apart // 2 + rng.choice([0, 0, 9]), n * apart // 2) for n, apart in zip(taps, dilation, strict=True)
    )
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "multiplier": rng.choice([1, 1, 3])}
    dtype = rng.choice(["bfloat16", "float16"] + ["float32", "float64"] * (name == "spans"))
    channels = rng.choice([8, 8, 6, 5])
    with _always_generic(rng, (5, 10, 20)), trials.forced(name, lambda each: random.Random(seed).choice(each)):
        for size in [*EDGE_SIZES, (4, 8), (6, 12), (90, 24), (11, 333)]:
            Case(size, channels, taps, batch=2, layout="NCHW", dtype=dtype, **geometry).verify(device)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 255, 256, 257, 65537, 2**30 + 1, 2**31 - 1])
def test_reciprocals_divide_exactly(divisor):
    shift, multiplier = divmod(reciprocal(divisor), 2**32)
    last = (2**31 - 1) // divisor * divisor
    for number in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
        assert number * multiplier >> shift == number // divisor


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place_with_run_time_sizes(layout, own_cache):
    case = Case(taps=(1, 1), padding=((0, 0), (0, 0)), layout=layout)
    x, w, bias = case.operands()
    expected = case.expected(x, w, bias)
    with _always_generic(random.Random(0)):
        case.check(case.convolve(x, w, bias, out=x), expected)


def test_a_size_that_keeps_coming_gets_its_own_kernel(compiled):
    for size in SIZES[:5]:
        case = Case(size, 6, batch=1)
        x, w, bias = case.operands()
        case.convolve(x, w, bias)
    assert compiled[-1].cols.size is None
    results = [case.convolve(x, w, bias) for _ in range(runners.HOT_CALLS + 1)]
    assert [problem.cols.size for problem in compiled[-2:]] == [None, size[1]]
    case.check(results[-1], case.expected(x, w, bias))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", "cuda", pytest.param("opencl", marks=pytest.mark.full)], indirect=True)
def test_a_sizes_bits_never_change(device, dtype, layout, own_cache, monkeypatch):
    monkeypatch.setenv(specialize.SIZES_VARIABLE, "1")
    monkeypatch.setattr(runners, "HOT_CALLS", 2)
    case = Case((7, 7), 16, (7, 7), padding=((3, 3), (3, 3)), layout=layout, dtype=dtype)
    (x, w, bias), other = case.operands(), replace(case, size=(20, 20))

    def passes(case, x):
        y = case.convolve(x, w, bias, device=device)
        return [y.tobytes(), case.weight_gradient(x, y, w.shape, device=device).tobytes()]

    passes(other, other.operands()[0])
    first = passes(case, x)
    monkeypatch.setattr(specialize, "_REMEMBERED_LAYERS", 1)
    Case((3, 4)).verify(device)
    assert all(passes(case, x) == first for _ in range(3))


def test_under_deterministic_algorithms_earlier_sizes_change_no_bit(own_cache):
    torch = pytest.importorskip("torch")
    import depthwise.torch as dwt

    layer = dwt.convert(torch.nn.Conv2d(16, 16, 7, padding=3, groups=16))
    x = torch.randn(2, 16, 7, 7, requires_grad=True)

    def passes():
        y = layer(x)
        return y, *torch.autograd.grad(y, (x, layer.weight), y)

    first = passes()
    with mock.patch.dict(os.environ, {specialize.SIZES_VARIABLE: "0"}):
        specialize.forget_sizes()
        dispatch.forget()
        passes()
        torch.use_deterministic_algorithms(True)
        try:
            assert all(map(torch.equal, passes(), first))
        finally:
            torch.use_deterministic_algorithms(False)
