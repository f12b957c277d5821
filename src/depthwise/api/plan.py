"""A layer with its weights prepared and its kernel compiled, ready to be called many times."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from depthwise import arrays, dtypes, runtimes, tuning
from depthwise.activation import Activation
from depthwise.arrays import Tensor
from depthwise.engine import calls, copies, explanation, prepared, programs, selection
from depthwise.engine.calls import Call, Weights
from depthwise.engine.replay import PROBES, Replay, remember
from depthwise.engine.selection import Request
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.kernels import Schedule, Sizes
from depthwise.problem import arguments
from depthwise.problem.arguments import Layer, Settings, Shape, Spec
from depthwise.problem.folding import Folded, fold
from depthwise.problem.layer import Problem
from depthwise.quant import Quant
from depthwise.runtimes import Device, Runtime
from depthwise.runtimes.base import NO_SHORTCUT, Stream
from depthwise.runtimes.cpu import threads
from depthwise.tuning import efforts
from depthwise.tuning.efforts import Effort

_MOST_CONTEXTS = 32
# Of every so many calls that Python repeats, this one is handed to native code. Doing so costs about twenty calls.
_HANDOVER_PERIOD, _HANDOVER_CALL = 512, 16


class Plan:
    """Made by `dw.plan`. It holds its own copy of the weights, and any thread may call it."""

    def __init__(
        self,
        settings: Settings,
        x: Spec,
        w: Tensor,
        bias: Tensor | None,
        runtime: Runtime,
        schedule: Schedule | None,
        effort: Effort | None = None,
        *,
        is_fixed: bool = True,
    ) -> None:
        """Unless it `is_fixed`, it shares a size-generic kernel with its like, as the functions' calls do."""
        self._settings, self._x, self._asked, self._is_fixed = settings, x, schedule, is_fixed
        self._weight_specs = (w.spec, bias.spec if bias else None)
        self._layer = layer = arguments.describe(settings, x, *self._weight_specs)
        programs.check_type(layer.problem, runtime)
        order = layer.problem.weight_order
        view, host_bias = calls.filter_view(layer, copies.to_host(w)), copies.to_host(bias) if bias else None
        self._host_weights: Weights | Folded = Weights(
            copies.to_host(view.with_axes(calls.WEIGHT_AXES[order])), host_bias, order
        )
        if settings.quant:
            assert view.host is not None
            values = view.host.reshape(layer.reading.height, layer.reading.width, -1)
            self._host_weights = fold(layer.problem, settings.quant, values, host_bias.host if host_bias else None)
        self._weights: dict[Runtime, Weights] = {}
        self._runtime, self._replays = runtime, dict[Hashable, Replay]()
        self._shortcut, self._repeats = NO_SHORTCUT, 0
        weights = self._weights_on(runtime)
        self._w_at, self._bias_at = weights.addresses
        self._problem, sizes = calls.specialise(self._layer_for(x), runtime, None, None, weights)
        request = self._request(self._problem, runtime, sizes, w.stream if w.runtime is runtime else None)
        tuned = tuning.tune(request, effort, schedule) if effort else None
        if tuned:  # unless a schedule was asked for, the store supplies it, and the default stands in if it fails
            self._kernel = programs.convolution(self._problem, runtime, tuned.schedule if schedule else None)
        else:
            self._kernel = self._choose(request)
        fresh = tuned.winner if tuned and not tuned.was_stored else None
        self._origin = explanation.origin(self._kernel, schedule, fresh)
        weights.for_recipe(self._kernel.recipe)

    def _request(self, problem: Problem, runtime: Runtime, sizes: Sizes, stream: Stream) -> Request:
        folded = self._host_weights if isinstance(self._host_weights, Folded) else None
        return Request(problem, runtime, sizes, stream, folded)

    def _choose(self, request: Request) -> programs.Convolution:
        problem = request.problem if self._asked else selection.settle(request, self._is_fixed)
        return programs.convolution(problem, request.runtime, self._asked)

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Convolve `x`, whose batch (and, in 1-D, length) may differ from the planned one."""
        epoch, native = self._shortcut
        if epoch is threads.epoch and (result := native(x, out)) is not None:
            return result
        (x_facts, x_at), (y_facts, y_at) = PROBES[type(x)](x), PROBES[type(out)](out)
        replay = self._replays.get((x_facts, y_facts))
        if replay and (result := replay.run(x, out, x_at, self._w_at, self._bias_at, y_at)) is not None:
            if replay.job:
                self._repeats += 1
                if self._repeats % _HANDOVER_PERIOD == _HANDOVER_CALL:
                    self._shortcut = replay.in_native_code(x, result)
            return result
        data = arrays.inspect(x, "x", self._x.dtype)
        runtime = self._runtime if data.host is not None else data.runtime
        if runtime.device != self.device:
            raise ArgumentError(f"x is on {runtime.device}, but the plan is for {self.device}; move x, or plan again")
        result, replay = _PlannedCall(self, runtime, data).run(out, self._weights_on(runtime))
        remember(self._replays, (x_facts, y_facts), replay)
        return result

    def _layer_for(self, x: Spec) -> Layer:
        if x.dtype != self._x.dtype:
            raise ArgumentTypeError(
                f"x has type {x.dtype}, but the plan is for {self._x.dtype}; convert x, or plan again"
            )
        names = self._settings.layout_name[1:]
        fixed = [None if name == "L" else size for name, size in zip(names, self._x.shape[-len(names) :], strict=True)]
        if any(size not in (None, given) for size, given in zip(fixed[::-1], x.shape[::-1], strict=False)):
            free = "batch and length" if "L" in names else "batch"
            raise ArgumentError(
                f"x has shape {x.shape}, but the plan is for {self._x.shape}; only the {free} may differ"
            )
        layer, host = arguments.describe(self._settings, x, *self._weight_specs), self._host_weights
        return replace(layer, problem=host.problem) if isinstance(host, Folded) else layer

    def _weights_on(self, runtime: Runtime) -> Weights:
        """One copy for each context of the device in which the plan is called."""
        if weights := self._weights.get(runtime):
            return weights
        if len(self._weights) >= _MOST_CONTEXTS:
            self._weights = {self._runtime: self._weights[self._runtime]}
        return self._weights.setdefault(runtime, prepared.place(self._host_weights, runtime))

    @property
    def device(self) -> Device:
        return self._runtime.device

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.NUMPY[self._x.dtype]

    @property
    def input_shape(self) -> Shape:
        return self._x.shape

    @property
    def output_shape(self) -> Shape:
        return self._layer.out_shape

    @property
    def schedule(self) -> Schedule:
        """The schedule in use, with every option fixed. It can be passed back to `dw.plan`."""
        return self._kernel.recipe.schedule

    @property
    def source(self) -> str:
        """The generated code: LLVM assembly, OpenCL C, CUDA C++ or GLSL."""
        return self._kernel.source

    def explain(self, *, source: bool = False, assembly: bool = False) -> str:
        """The problem, what bounds it, the schedule and where it came from; on request, the code too."""
        return explanation.explain(self._kernel, self._origin, source, assembly)

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a plan holds compiled code, and cannot be pickled or copied; call dw.plan again")

    def __repr__(self) -> str:
        return f"<Plan {self.input_shape} -> {self.output_shape} {self.dtype} on {self.device}, {self.schedule!r}>"


class _PlannedCall(Call):
    """Keeps to the plan's kernel where the arrays allow, whatever has been tuned since."""

    def __init__(self, plan: Plan, runtime: Runtime, x: Tensor) -> None:
        super().__init__(plan._layer_for(x.spec), runtime, x)
        self.plan = plan

    def kernel(self, problem: Problem, sizes: Sizes) -> programs.Convolution:
        plan = self.plan
        if problem == plan._problem and self.runtime is plan._runtime:
            return plan._kernel
        return plan._choose(plan._request(problem, self.runtime, sizes, self.stream))


def _is_shape(x: Any) -> bool:
    """No input has a single axis, so a flat sequence can only be a shape."""
    return isinstance(x, tuple | list) and not any(hasattr(item, "__len__") for item in x)


def _agreed(wanted: dtypes.DType | None, found: dtypes.DType) -> dtypes.DType:
    if wanted not in (None, found):
        raise ArgumentTypeError(f"dtype is {wanted}, but x has type {found}; omit dtype, or convert x")
    return found


def plan(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    layout: str = "NHWC",
    weight_layout: str | None = None,
    activation: str | Activation | None = None,
    quant: Quant | None = None,
    device: str | Device | None = None,
    dtype: Any = None,
    tune: str = "off",
    schedule: str | Schedule | None = None,
    accumulate: Any = None,
    plan_as: str | None = None,
    budget: float | None = None,
) -> Plan:
    """Prepare the weights and compile the kernel of `conv2d`, or of `conv1d` for layouts "NLC" and "NCL".

    `x` is an example input, or a shape. A shape's type is `dtype`, or else the weights'; the pair
    `(shape, dtype)` works too. `schedule` is a schedule's name, or a `Schedule` that also fixes options.
    `tune` is "off", "rapid", "normal" or "exhaustive", and `budget` the seconds that it may take.
    `plan_as` names a GPU, such as "Mali-G78", whose choices are made for the device at hand.
    """
    rank = arguments.rank_of(layout)
    settings = arguments.parse_settings(
        rank, stride, padding, dilation, ceil_mode, layout, weight_layout, activation, quant, accumulate, plan_as
    )
    effort = efforts.parse(tune, budget)
    asked = schedule if schedule is None or isinstance(schedule, Schedule) else Schedule(schedule)
    wanted = None if dtype is None else dtypes.parse(dtype, "dtype")
    if isinstance(x, tuple) and len(x) == 2 and _is_shape(x[0]) and not isinstance(x[1], tuple | list | np.ndarray):
        x, paired = x
        wanted = wanted if paired is None else _agreed(wanted, dtypes.parse(paired, "x"))
    if _is_shape(x):
        weights = arrays.inspect(w, "w", wanted or "float64")
        spec = Spec(arguments.parse_shape(x), wanted or weights.dtype)
        biases = arrays.inspect_bias(bias, spec.dtype)
        runtime = weights.runtime if device is None else runtimes.get(device)
        return Plan(settings, spec, weights, biases, runtime, asked, effort)
    data, weights, biases = arrays.inspect_operands(x, w, bias)
    _agreed(wanted, data.dtype)
    return Plan(settings, data.spec, weights, biases, calls.choose_runtime(data, device), asked, effort)
