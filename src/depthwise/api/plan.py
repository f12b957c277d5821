"""A layer with its weights prepared and its kernel compiled, ready to be called many times."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from depthwise import arrays, dtypes, runtimes, tuning
from depthwise.activation import Activation
from depthwise.arrays import Tensor
from depthwise.engine import calls, compile, copies, explain, placement, specialize
from depthwise.engine.constants import Constants, Weights
from depthwise.engine.dispatch import Dispatcher
from depthwise.engine.placement import Placement
from depthwise.engine.runners import Runners
from depthwise.engine.specialize import Request
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.kernels import Schedule, TunableRecipe
from depthwise.problem import arguments
from depthwise.problem.arguments import Layer, Settings, Shape, Spec
from depthwise.problem.folding import fold
from depthwise.quant import Quant
from depthwise.runtimes import Device, Runtime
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
        """Prepare the layer. Unless it `is_fixed`, it may use a size-generic kernel, as the functions' calls do."""
        self._settings, self._x, self._runtime = settings, x, runtime
        self._weight_specs = (w.spec, bias.spec if bias else None)
        layer = arguments.describe(settings, x, *self._weight_specs)
        self._out_shape, self._weights = layer.out_shape, _own_weights(layer, settings.quant, w, bias)
        stream = w.stream if w.runtime is runtime else None
        request = Placement(self._layer_for(x), runtime, {}).request(stream, is_fixed)
        request = request._replace(folded=self._weights.folded)
        tuned = tuning.tune(request, effort, schedule) if effort else None
        if tuned:  # unless a schedule was asked for, the store supplies it, and the default stands in if it fails
            recipe = specialize.loaded_choice(request.problem, runtime, tuned.schedule if schedule else None)
        else:
            recipe = specialize.select(request, schedule)
        fresh = tuned.winner if tuned and not tuned.was_stored else None
        self._recipe, self._origin = recipe, explain.origin(recipe, runtime, schedule, fresh)
        planned = {request.problem: recipe}
        if is_fixed:  # it must not compile for another batch
            for_many = request.problem.for_any_batch
            needs_another = request.problem.is_lone and not schedule
            planned[for_many] = specialize.loaded_choice(for_many, runtime, None) if needs_another else recipe
            planned[replace(for_many, is_lone=True)] = recipe

        def select(request: Request) -> TunableRecipe[Any]:
            """Keep to the plan's kernel where the arrays allow, whatever has been tuned since."""
            if request.runtime is runtime and request.problem in planned:
                return planned[request.problem]
            return specialize.select(request._replace(is_fixed=is_fixed), schedule)

        # The weights go to the device now, since the first call may come while a CUDA graph is being captured.
        self._select, constants = select, Constants(runtime)
        for each in planned.values():
            for values in self._weights.arranged(each).values():
                constants.place(values)
        self._runners = Runners(self._weights, constants, select)
        self._other_contexts = Dispatcher[Runners](_MOST_CONTEXTS, follows_tuning=False)
        self._calls, self._call_count = Dispatcher[calls.Entry](follows_tuning=False), 0
        self._native: Callable[[Any, Any], Any] | None = None

    def __call__(self, x: Any, out: Any = None) -> Any:
        """Convolve `x`, whose batch (and, in 1-D, length) may differ from the planned one."""
        if self._native and (result := self._native(x, out)) is not None:
            return result
        result = calls.run(self._calls, self._describe, (), x, out)
        self._call_count += 1
        if self._call_count % _HANDOVER_PERIOD == _HANDOVER_CALL and type(x) is np.ndarray:
            self._native = calls.in_native_code(self._calls, x, out, result) or self._native
        return result

    def _describe(self, options: tuple[()], given: Any) -> calls.Call:
        x, runtime, runners = arrays.inspect(given, "x", self._x.dtype), self._runtime, self._runners
        if x.host is None and x.runtime is not runtime:
            runtime = x.runtime
            if runtime.device != self.device:
                raise ArgumentError(
                    f"x is on {runtime.device}, but the plan is for {self.device}; move x, or plan again"
                )
            runners = self._other_contexts.find(runtime, Runners, self._weights, Constants(runtime), self._select)
        layer = self._layer_for(x.spec)
        return calls.Call(layer, runtime, {"x": x}, {"y": Spec(layer.out_shape, x.dtype)}, runners)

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
        layer, folded = arguments.describe(self._settings, x, *self._weight_specs), self._weights.folded
        return replace(layer, problem=folded.problem) if folded else layer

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
        return self._out_shape

    @property
    def schedule(self) -> Schedule:
        """Return the schedule in use, with every option fixed. It can be passed back to `dw.plan`."""
        return self._recipe.schedule

    @property
    def source(self) -> str:
        """Return the generated code: LLVM assembly, OpenCL C, CUDA C++ or GLSL."""
        return compile.program(self._recipe, self._runtime).source

    def explain(self, *, source: bool = False, assembly: bool = False) -> str:
        """Describe the problem, what bounds it, the schedule and where it came from; on request, the code too."""
        return explain.explain(self._recipe, self._runtime, self._origin, source, assembly)

    def __reduce__(self) -> Any:
        raise ArgumentTypeError("a plan holds compiled code, and cannot be pickled or copied; call dw.plan again")

    def __repr__(self) -> str:
        return f"<Plan {self.input_shape} -> {self.output_shape} {self.dtype} on {self.device}, {self.schedule!r}>"


def _own_weights(layer: Layer, quant: Quant | None, w: Tensor, bias: Tensor | None) -> Weights:
    order = "taps" if quant else layer.problem.weight_order
    values, biases = (
        placement.filter_view(layer, copies.to_host(w), order).host,
        copies.to_host(bias).host if bias else None,
    )
    assert values is not None
    if quant:
        return Weights.quantized(
            fold(layer.problem, quant, values.reshape(-1, layer.problem.cols.taps, layer.problem.filters), biases)
        )
    return Weights({"w": values} if biases is None else {"w": values, "bias": biases})


def _is_shape(x: Any) -> bool:
    """Say whether `x` is a shape. No input has a single axis, so a flat sequence can be nothing else."""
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
    """Prepare the weights and compile the kernel of `conv1d`, `conv2d` or `conv3d`, as the layout says.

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
    return Plan(settings, data.spec, weights, biases, placement.choose_runtime(data, device), asked, effort)
