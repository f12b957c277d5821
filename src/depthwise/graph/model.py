"""A whole network, ready to be called."""

import copy
import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from depthwise import arrays, dtypes, runtimes
from depthwise.arrays import Tensor
from depthwise.engine import placement
from depthwise.engine.dispatch import Dispatcher
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph import calls, summary, transfers
from depthwise.graph.compiled import Compiled, Options, Workspace
from depthwise.graph.form import Graph, UnrunnableError, check_operators
from depthwise.graph.formats.source import HandedOver
from depthwise.graph.passes.constants import fold_constants
from depthwise.graph.streaming import Stream
from depthwise.graph.values import TensorInfo
from depthwise.problem import arguments
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Device, Runtime
from depthwise.tuning import efforts

__all__ = ["Model", "TensorInfo"]

# For shapes other than those of the latest call.
_KEPT_SHAPES, _KEPT_BYTES = 64, 128 << 20
# Image sizes beyond this many share their kernels.
_FIXED_SIZES = 3
# Sizes to try in a model whose own are open. Strides divide them.
_TRIAL_SIZES = (256, 384)


def parse_options(dtype: Any, tune: str) -> Options:
    precision = None if dtype is None else dtypes.parse(dtype, "dtype")
    if precision not in (None, "float32", "float16"):
        raise ArgumentError(
            f"dtype is {precision}; give float32 or float16, or omit it. 8 bits are the model's own choice"
        )
    return Options(precision, efforts.parse(tune, None))


class Model:
    """Runs a `Graph`; `dw.load` makes one from a file. Any thread may call it."""

    # The parts that the file's own runtime runs.
    handed_over: tuple[HandedOver, ...] = ()

    def __init__(
        self, graph: Graph, device: str | Device | None = None, *, dtype: Any = None, tune: str = "off"
    ) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentTypeError(f"graph is {reprlib.repr(graph)}; give a dw.Graph, or use dw.load for a file")
        self._options, self._asked = parse_options(dtype, tune), device
        self._runtime = runtimes.get("cpu" if device is None else device)
        self._is_on_host = self._runtime.device.backend == "cpu"
        check_operators(graph)
        self._graph = copy.copy(graph)
        vars(self._graph).update({name: list(each) for name, each in vars(graph).items() if isinstance(each, list)})
        self._compiled = Dispatcher[Compiled](_KEPT_SHAPES, follows_tuning=False)
        self._captured: set[Compiled] = set()  # kept for as long as the model is
        self._sizes_met: set[tuple[Shape, ...]] = set()
        self._typical: dict[Runtime, dict[tuple[str, int], Shape]] = {}
        self._latest: tuple[Shape, ...] | None = None
        self._names = [each.name for each in graph.inputs]
        self._stream = Stream([each.initial for each in graph.states]) if graph.states else None
        self._prepare()

    def _prepare(self) -> None:
        """Compile now, unless an image's size is yet to be known."""
        if not self._has_open_sizes:
            self._for(self._runtime, self._trial_shapes(0))

    @property
    def _has_open_sizes(self) -> bool:
        return not all(isinstance(size, int) for shape in self._graph.input_shapes for size in shape[1:])

    @property
    def device(self) -> Device:
        return self._runtime.device

    @property
    def inputs(self) -> list[TensorInfo]:
        return [
            TensorInfo(
                value.name,
                tuple(s if isinstance(s, int) else None for s in shape),
                np.dtype(value.dtype),
                value.quantization,
            )
            for value, shape in zip(self._graph.inputs, self._graph.input_shapes, strict=True)
        ]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        trials = []
        for shapes in dict.fromkeys(map(self._trial_shapes, (0, 1))):
            with suppress(ModelError):
                trials.append(fold_constants(self._graph, shapes).outputs)
        found = []
        for index, name in enumerate(self._graph.output_names):
            values = [outputs[index] for outputs in trials]
            known = values[0] if values else self._graph.outputs[index]
            sizes = zip(*(value.shape for value in values), strict=False)
            shape = tuple(each[0] if len(set(each)) == 1 else None for each in sizes) if values else None
            found.append(TensorInfo(name, shape, np.dtype(known.dtype) if known.dtype else None, known.quantization))
        return found

    def _trial_shapes(self, turn: int) -> tuple[Shape, ...]:
        return tuple(
            tuple(
                size if isinstance(size, int) else _TRIAL_SIZES[turn] if axis else 1 + turn
                for axis, size in enumerate(shape)
            )
            for shape in self._graph.input_shapes
        )

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        """The outputs, in order, as the kind of array that the inputs are. Inputs may be given by name."""
        if named:
            inputs = calls.in_order(self._names, inputs, named)
        signatures = tuple([(each.shape, each.dtype) if type(each) is np.ndarray else None for each in inputs])
        if self._is_on_host and (compiled := self._compiled.get((self._runtime, signatures))):
            return self._run(compiled, transfers.call_on_host, inputs)
        tensors = [self._inspect(index, each) for index, each in enumerate(calls.in_order(self._names, inputs, {}))]
        runtime = placement.choose_runtime(
            next((each for each in tensors if each.host is None), tensors[0]), self._asked
        )
        for value, tensor in zip(self._graph.inputs, tensors, strict=True):
            placement.check_place(f"input {reprlib.repr(value.name)}", tensor, runtime)
        compiled = self._for(runtime, tuple(each.shape for each in tensors))

        def call(space: Workspace, given: Sequence[Tensor]) -> list[Any]:
            try:
                return transfers.call(space, given)
            finally:
                if space.is_captured:
                    self._captured.add(compiled)

        return self._run(compiled, call, tensors)

    def _run(self, compiled: Compiled, call: Callable[[Workspace, Any], list[Any]], inputs: Any) -> list[Any]:
        if not compiled.idle and not (self._stream and self._stream.compiled is compiled):
            self._make_room(compiled)
        if self._stream:
            return self._stream.call(compiled, call, inputs)
        space = compiled.take()
        try:
            return call(space, inputs)
        finally:
            compiled.idle.append(space)

    def reset(self) -> None:
        """Put a streaming model's state back to what it was before the first call. Other models have none."""
        if self._stream:
            self._stream.reset()

    def _inspect(self, index: int, array: Any) -> Tensor:
        value = self._graph.inputs[index]
        tensor = arrays.inspect(array, f"input {reprlib.repr(value.name)}", dtypes.parse(value.dtype, "an input"))
        calls.check_type(value.name, tensor.dtype, value.dtype, value.quantization)
        return tensor

    def _check_shapes(self, shapes: Sequence[Shape]) -> None:
        for name, wanted, shape in zip(self._names, self._graph.input_shapes, shapes, strict=True):
            calls.check_shape(name, shape, wanted)
            if 0 in shape:
                raise ArgumentError(f"input {reprlib.repr(name)} has shape {shape}; it must not be empty")

    def _make_room(self, current: Compiled | None) -> None:
        """Bound what is kept for other shapes. Workspaces go first, the oldest first, as they are quick to make."""
        past = [(key, each) for key, each in list(self._compiled.entries.items()) if each is not current]
        past = [(key, each) for key, each in past if each not in self._captured]
        excess = sum(each.constant_bytes + each.idle_bytes for _, each in past) - _KEPT_BYTES
        for _, each in past:
            if excess > 0:
                excess -= each.idle_bytes
                each.idle.clear()
        for key, each in past[:-1]:
            if excess > 0:
                excess -= each.constant_bytes
                self._compiled.entries.pop(key, None)

    def _for(self, runtime: Runtime, shapes: tuple[Shape, ...]) -> Compiled:
        signatures = tuple(zip(shapes, (np.dtype(value.dtype) for value in self._graph.inputs), strict=True))
        compiled = self._compiled.find((runtime, signatures), self._compile, runtime, shapes)
        self._latest = shapes
        return compiled

    def _compile(self, runtime: Runtime, shapes: tuple[Shape, ...]) -> Compiled:
        self._check_shapes(shapes)
        self._make_room(None)
        sizes = tuple(shape[1:] or shape for shape in shapes)
        if len(self._sizes_met) < _FIXED_SIZES:
            self._sizes_met.add(sizes)
        typical = None if sizes in self._sizes_met else self._typical.setdefault(runtime, {})
        try:
            return Compiled(self._graph, shapes, runtime, self._options._replace(typical=typical))
        except ModelError as error:
            if self._has_open_sizes and not isinstance(error, UnrunnableError):
                error.args = (
                    f"{error}; that is for inputs of shapes {', '.join(map(str, shapes))}. "
                    "A network may need sizes that all of its strides divide, such as multiples of 32",
                )
            raise

    def summary(self, *shapes: Sequence[int], times: bool = False) -> str:
        """Each node, what was fused into it and whether it runs in place; peak memory; on request, each node's time.

        It is for inputs of these shapes, or else of those that the model was last made ready for.
        """
        given = tuple(arguments.parse_shape(shape, "a shape") for shape in shapes) or self._latest
        if given is None or len(given) != len(self._graph.inputs):
            raise ArgumentError(
                f"the model's inputs are {self._graph.input_shapes}; give a shape for each, or call it first"
            )
        return summary.describe(self._for(self._runtime, given), times)

    def __reduce__(self) -> Any:
        options = {"dtype": self._options.dtype}
        return _restore, (self._graph, None if self._asked is None else str(self._asked), options)

    def __repr__(self) -> str:
        return f"<Model {', '.join(f'{each.shape} {each.dtype}' for each in self.inputs)} on {self.device}>"


def _restore(graph: Graph, device: str | None, options: dict[str, Any]) -> Model:
    return Model(graph, device, **options)
