"""Seeded random layers that a named schedule can run, each with one thing that makes them hard."""

import functools
import math
import random
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from cases import Case
from quantized_cases import QuantizedCase
from simulator import HOPPER
from views import View

from depthwise import arrays, dtypes, reference, runtimes
from depthwise.engine import compile, placement, specialize
from depthwise.engine.constants import Weights
from depthwise.engine.placement import Placement
from depthwise.engine.runners import Runners
from depthwise.kernels import TunableRecipe, recipes_for
from depthwise.problem import arguments, gradient_arguments
from depthwise.problem.arguments import Spec
from depthwise.selection import heuristics, results
from depthwise.target import CpuTarget, GpuTarget

# What a schedule may be asked for. A "transposed" layer may have a multiplier, a bias and an activation; an
# "input_gradient" sums the forward call's multiplier away.
JOBS = ("forward", "input_gradient", "transposed", "weight_gradient")
_SHARED_TWISTS = (
    "plain",
    "other_weight_order",
    "float32_weights",
    "channel_slice",
    "unaligned",
    "wide_image",
    "long_filter",
    "not_finite",
    "64_bit_offsets",
)
TWISTS = dict.fromkeys(JOBS, (*_SHARED_TWISTS, "in_place", "rounded_weights")) | {
    "weight_gradient": (*_SHARED_TWISTS, "large_batch"),
    # The forward call in 8 bits.
    "quantized": ("plain", "channel_slice", "unaligned", "wide_image", "long_filter", "64_bit_offsets", "in_place"),
}
TARGETS = {
    "cpu": CpuTarget("x86_64", 32, 16, True, True, True),
    "gles": GpuTarget(16, 128, 16384, 196608, arrays=4, narrow_stores=False, nested_barriers=False),
    "opencl": replace(HOPPER, matrix_products=False, async_copy=False, dot_products=False),
    "cuda": HOPPER,
    "simulated": HOPPER,
}
# Keeps the reference and the simulated GPU quick.
_MOST_PRODUCTS = 1_500_000


def _axis(rng, sizes=(1, 4, 7, 8, 14, 16, 24, 33), filters=(1, 2, 3, 3, 3, 4, 5, 7, 9)):
    taps, stride, dilation = rng.choice(filters), rng.choice([1, 1, 1, 2, 2, 3, 5]), rng.choice([1, 1, 1, 2, 3])
    pads = tuple(rng.choice([0, taps // 2 * dilation, rng.randint(0, 12)]) for _ in range(2))
    return max(rng.choice(sizes), (taps - 1) * dilation + 1 - sum(pads)), taps, stride, dilation, pads


def random_case(rng, twist="plain", job="forward", is_volume=False):
    if job == "quantized":
        return QuantizedCase.like(random_case(rng, twist, is_volume=is_volume), rng)
    layout = rng.choice(["NHWC", "NHWC", "NCHW", "NCHW", "NLC", "NCL"])
    axes = [_axis(rng), _axis(rng)]
    if twist == "wide_image":
        axes = [_axis(rng, sizes=(2, 5, 9)), _axis(rng, sizes=(257, 600, 1031, 2500))]
    if twist == "long_filter":
        axes[1 if len(layout) == 3 else rng.randrange(2)] = _axis(rng, (14, 40, 100), (13, 31, 51, 70))
    if is_volume:
        layout = rng.choice(["NDHWC", "NCDHW"])
        axes = [_axis(rng, (1, 2, 3, 5, 8, 9), (1, 2, 3, 3, 3, 4, 5)), *axes]
        if twist == "long_filter":
            rng.shuffle(axes)
        axes[0] = (2, *axes[0][1:]) if axes[0][:2] == (1, 1) else axes[0]  # or it might be a 2-D layer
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
    if twist in ("float32_weights", "rounded_weights"):
        case = replace(case, dtype=rng.choice(["float16", "bfloat16"]), weight_dtype="float32")
    if twist == "in_place":
        case = replace(
            case, taps=(1,) * len(axes), multiplier=1, stride=(1,) * len(axes), padding=((0, 0),) * len(axes)
        )
    if twist == "not_finite":
        case = replace(case, batch=2, size=tuple(max(n, 12) if n > 1 else n for n in size))
    if twist == "large_batch":
        case = replace(case, batch=rng.choice([19, 64, 150]))
    products = math.prod((*case.shape, *case.taps, case.multiplier))
    return case if products <= _MOST_PRODUCTS else random_case(rng, twist, is_volume=is_volume)


def layer_of(case, job="forward", twist="plain"):
    if job == "quantized":
        layer = layer_of(case)
        return replace(layer, problem=case.folded(layer.problem).problem)
    options = case.options | ({} if job in ("forward", "transposed") else {"activation": None})
    options["ceil_mode"] &= job != "transposed"
    order = ("stride", "padding", "dilation", "ceil_mode", "layout", "weight_layout", "activation")
    settings = arguments.parse_settings(case.rank, *(options[name] for name in order), options.get("quant"))
    outputs, weight_type = case.channels * case.multiplier, case.weight_dtype or case.dtype
    x, w = Spec(case.shape, case.dtype), Spec((*case.taps[-case.rank :], outputs), weight_type)
    bias = Spec((outputs,), "int32" if settings.quant else weight_type) if case.has_bias else None
    layer = arguments.describe(settings, x, w, bias)
    grad = Spec(layer.out_shape, case.dtype)
    if job == "input_gradient":
        layer = gradient_arguments.input_gradient(settings, grad, w, case.shape)
    elif job == "transposed":
        source = Spec(source_shape(case, job), case.dtype)
        layer = gradient_arguments.transposed(
            settings, source, w, bias, (0, *case.output_padding)[-len(case.size) :], None
        )
    elif job == "weight_gradient":
        layer = gradient_arguments.weight_gradient(settings, x, grad, w, bias and weight_type)
    if twist == "rounded_weights":
        layer = replace(layer, problem=replace(layer.problem, may_round_weights=True))
    return layer


def source_shape(case, job):
    """The shape of the images that the job convolves."""
    if job == "transposed":
        return layer_of(replace(case, multiplier=1, ceil_mode=False)).out_shape
    return layer_of(case).out_shape if job == "input_gradient" else case.shape


def offered(problem, target, name):
    kind = next(kind for kind in recipes_for(target, problem.computes) if kind.name == name)
    if kind.unsupported_reason(problem, target):
        return []
    return list(
        {each.schedule: each for each in kind.candidates(problem, target) if each.invalid_reason() is None}.values()
    )


@functools.cache
def _problems(job, twist, is_volume):
    rng = random.Random(0)
    return [
        layer_of(random_case(rng, twist, job, is_volume), job, twist).problem for _ in range(20 if is_volume else 200)
    ]


@functools.cache
def schedules(target, job="forward", twist="plain", is_volume=False):
    """The names of the target's schedules that have a candidate for some such layer."""
    names = [kind.name for kind in recipes_for(target, job if job == "weight_gradient" else "output")]
    return [
        name for name in names if any(offered(problem, target, name) for problem in _problems(job, twist, is_volume))
    ]


def pairs(device, job="forward"):
    """Every schedule of a kind of device, with every twist that it can meet in this job."""
    twists = [twist for twist in TWISTS[job] if (device, twist) != ("cpu", "64_bit_offsets")]
    return sorted((name, twist) for twist in twists for name in schedules(TARGETS[device], job, twist))


def needs_tensor_cores(name, job="forward"):
    return name in schedules(HOPPER, job) and name not in schedules(replace(HOPPER, matrix_products=False), job)


def skip_without_tensor_cores(target, name, job="forward"):
    if not isinstance(target, CpuTarget) and not target.matrix_products and needs_tensor_cores(name, job):
        pytest.skip("this GPU has no tensor cores that the schedule can use")
    if not isinstance(target, CpuTarget) and not target.async_copy and name == "spans":
        pytest.skip("this GPU has no asynchronous copies")
    if not isinstance(target, CpuTarget) and not target.dot_products and name == "dots":
        pytest.skip("this GPU has no dot-product instructions that the schedule can use")


def cases_for(name, twist, target, rng, job="forward", has_float64=True, is_volume=False):
    """Random cases for which the schedule has a candidate."""
    for _ in range(5000):
        case = random_case(rng, twist, job, is_volume)
        is_supported = case.dtype != "float64" or has_float64
        if is_supported and offered(layer_of(case, job, twist).problem, target, name):
            yield case
    pytest.fail(f"schedule {name!r} took no {job} layer with the twist {twist!r}")


class NoCandidateError(Exception):
    """The arrays lie in a way that the schedule does not take."""


@contextmanager
def _nothing_remembered():
    """Make the engine ask for a recipe at the next call, and keep no choice that is made within the block."""

    def forget():
        for listener in results.listeners:
            listener()

    forget()
    try:
        # Without a fingerprint, choices are neither read from the cache on disk nor written to it.
        with mock.patch.object(specialize, "FINGERPRINT", None):
            yield
    finally:
        forget()


@contextmanager
def _launches():
    """Yield a list that receives the recipe of each convolution and weight gradient as it is launched."""
    launched, recipes, program, prepare = [], {}, compile.program, runtimes.Runtime.prepare

    def noting(recipe, runtime):
        recipes[spec := program(recipe, runtime)] = recipe
        return spec

    def watching(runtime, executable, *rest):
        runner = prepare(runtime, executable, *rest)
        own = [recipes[spec] for spec in executable.programs if isinstance(recipes.get(spec), TunableRecipe)]
        return runner._replace(run=lambda *arguments: launched.extend(own) or runner.run(*arguments), native=None)

    with mock.patch.object(compile, "program", noting), mock.patch.object(runtimes.Runtime, "prepare", watching):
        yield launched


@contextmanager
def choosing(pick):
    """Give every call the recipe `pick(problem, target)`, and check that these ran and no others.

    It yields a list of the schedules that have been picked.
    """
    picked, spare, taken = [], [], []

    def choose(problem, target, schedule=None):
        # A plan for a small batch goes on to choose for large ones, which the trial may never run.
        if picked and picked[-1].problem.is_lone and picked[-1].problem.for_any_batch == problem:
            spare.append(pick(problem, target))
            return spare[-1]
        picked.append(pick(problem, target))
        taken.append(picked[-1].schedule)
        return picked[-1]

    with _nothing_remembered(), _launches() as launched, mock.patch.object(heuristics, "choose", choose):
        yield taken
    ran = [recipe.schedule for recipe in launched]
    assert picked, f"no schedule was asked for, and {ran} ran"
    assert picked[-1] in launched and set(launched) <= {*picked, *spare}, f"{taken} were forced, but {ran} ran"


def forced(name, pick, where=lambda recipe: True):
    """As `choosing`, with the candidate that `pick` takes from those of one schedule that `where` accepts."""

    def from_schedule(problem, target):
        if not (recipes := list(filter(where, offered(problem, target, name)))):
            raise NoCandidateError
        return pick(recipes)

    return choosing(from_schedule)


def cheapest(recipes):
    return min(recipes, key=lambda recipe: recipe.cost())


class _Trial:
    """One call, with each array among values that would show if they were read or overwritten."""

    def __init__(self, device, case, job, twist, rng):
        self.device, self.case, self.job, self.twist, self.rng = device, case, job, twist, rng
        self.layer, self.runtime = layer_of(case, job, twist), runtimes.get(device)
        self.has_channels_first_weights = case.is_channels_last == (twist == "other_weight_order")

    def place(self, values, filler, is_image=False):
        shift = self.rng.choice([1, 2, 3, 4, 4]) if self.twist == "unaligned" else 0
        spare = self.rng.choice([1, 3, 8, 16]) if self.twist == "channel_slice" and is_image else 0
        return View(values, self.device, filler, shift, 1 if is_image and not self.case.is_channels_last else -1, spare)

    def place_weights(self, w, filler):
        """The view, and a tensor of it with the case's axes."""
        view = self.place(np.moveaxis(w, -1, 0) if self.has_channels_first_weights else w, filler)
        tensor = arrays.inspect(view.array, "w")
        return view, tensor.with_axes([*range(1, w.ndim), 0]) if self.has_channels_first_weights else tensor

    def run(self, weights=None, **given):
        tensors = {
            name: each if isinstance(each, arrays.Tensor) else arrays.inspect(each, name)
            for name, each in given.items()
            if each is not None
        }
        assert Placement(self.layer, self.runtime, tensors).run(Runners(weights)), "an array was copied"

    def spoil(self, values):
        for value in (np.nan, np.inf, -np.inf) * 2:
            values.flat[self.rng.randrange(values.size)] = value

    def convolve(self, seed, taken):
        case, job = self.case, self.job
        x, w, bias = case.operands(seed)
        if job != "forward":
            x, bias = case.normal(source_shape(case, job), seed), bias if job == "transposed" else None
        if self.twist == "not_finite":
            self.spoil(x)
        biases = None if bias is None else arrays.inspect(self.place(bias, np.nan).array, "bias")
        is_in_place = self.twist == "in_place"
        source = self.place(x, 77 if is_in_place else np.nan, is_image=True)
        result = source if is_in_place else self.place(case.blank(self.layer.out_shape), 77, is_image=True)
        self.run(x=source.array, w=self.place_weights(w, np.nan)[1], bias=biases, y=result.array)

        def expected(w):
            if job == "input_gradient":
                return case.expected_input_gradient(x, w)
            return (case.expected if job == "forward" else case.expected_transposed)(x, w, bias)

        got, terms = result.read(), self.layer.problem.taps * self.layer.problem.fan_in
        allowed = [w, w.astype(x.dtype)] if self.twist == "rounded_weights" else [w]
        ratio = min(reference.error_ratio(got, expected(each), case.dtype, terms) for each in allowed)
        assert ratio <= 1, f"{case} {taken[-1]}"

    def convolve_quantized(self, seed, taken):
        case = self.case
        x, w, bias = case.operands()
        source = self.place(x, 77, is_image=True)
        result = source if self.twist == "in_place" else self.place(case.blank(self.layer.out_shape), 77, is_image=True)
        self.run(Weights.quantized(case.folded(layer_of(case).problem)), x=source.array, y=result.array)
        case.check(result.read(), case.expected(x, w, bias), taken[-1])

    def correlate(self, seed, taken):
        case = self.case
        (x, w, _), grad = case.operands(seed), case.normal(self.layer.out_shape, seed)
        if self.twist == "not_finite":
            channel, filter = self.rng.randrange(case.channels), self.rng.randrange(w.shape[-1])
            for images, index in ((x, channel), (grad, filter)):
                self.spoil(images[..., index] if case.is_channels_last else images[:, index])
        images = [arrays.inspect(self.place(each, np.nan, is_image=True).array, "x") for each in (x, grad)]
        # The results are always new arrays, and so aligned.
        self.twist = "plain"
        blank = np.full(w.shape, np.nan, dtypes.NUMPY[case.weight_dtype or case.dtype])
        (w_view, grad_w), bias_view = self.place_weights(blank, 77), self.place(blank.reshape(-1)[: w.shape[-1]], 77)
        grad_bias = arrays.inspect(bias_view.array, "bias") if case.has_bias else None
        self.run(x=images[0], grad_y=images[1], grad_w=grad_w, grad_bias=grad_bias)

        sums = [np.moveaxis(w_view.read(), 0, -1) if self.has_channels_first_weights else w_view.read()]
        sums += [bias_view.read()] * case.has_bias
        case.check_weight_gradients(sums, case.expected_weight_gradients(x, grad), grad, taken[-1])


def run(device, name, twist, seed, job="forward", where=lambda recipe: True, is_volume=False):
    """Check one candidate that `where` accepts, reading every array where it lies: the cheapest for odd seeds."""
    target, rng = runtimes.get(device).target, random.Random(f"{name} {twist} {seed} {job}")
    skip_without_tensor_cores(target, name, job)
    narrow = 0 if twist == "64_bit_offsets" else placement._NARROW_OFFSETS
    with (
        mock.patch.object(placement, "_NARROW_OFFSETS", narrow),
        forced(name, cheapest if seed % 2 else rng.choice, where) as taken,
    ):
        for case in cases_for(
            name, twist, target, rng, job, "float64" in runtimes.get(device).device.dtypes, is_volume
        ):
            trial = _Trial(device, case, job, twist, rng)
            with suppress(NoCandidateError):
                special = {"weight_gradient": trial.correlate, "quantized": trial.convolve_quantized}
                return special.get(job, trial.convolve)(seed, taken)
