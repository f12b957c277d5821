"""A whole network, ready to be called."""

import copy
import os
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from depthwise import arrays, dtypes, runtimes
from depthwise.arrays import Tensor
from depthwise.engine import placement
from depthwise.engine.dispatch import Dispatcher
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph import formats, limits, summary, transfers
from depthwise.graph.compiled import Compiled, Options
from depthwise.graph.form import Graph, check_operators
from depthwise.graph.passes.constants import fold_constants
from depthwise.graph.values import Quantization
from depthwise.problem import arguments
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Device, Runtime
from depthwise.tuning import efforts

_KEPT_SHAPES = 16
# Image sizes beyond this many share their depthwise kernels.
_FIXED_SIZES = 4
# Sizes to try in a model whose own are open. Strides divide them.
_TRIAL_SIZES = (256, 384)


class TensorInfo(NamedTuple):
    """One of a model's inputs or outputs. A size that varies is None; so is a whole shape that cannot be foreseen."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any] | None
    quantization: Quantization | None


class Model:
    """Runs a `Graph`; `dw.load` makes one from a file. Any thread may call it."""

    def __init__(
        self, graph: Graph, device: str | Device | None = None, *, dtype: Any = None, tune: str = "off"
    ) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentTypeError(f"graph is {reprlib.repr(graph)}; give a dw.Graph, or use dw.load for a file")
        precision = None if dtype is None else dtypes.parse(dtype, "dtype")
        if precision not in (None, "float32", "float16"):
            raise ArgumentError(
                f"dtype is {precision}; give float32 or float16, or omit it. 8 bits are the model's own choice"
            )
        self._options, self._asked = Options(precision, efforts.parse(tune, None)), device
        self._runtime = runtimes.get("cpu" if device is None else device)
        self._is_on_host = self._runtime.device.backend == "cpu"
        check_operators(graph)
        self._graph = copy.copy(graph)
        vars(self._graph).update({name: list(each) for name, each in vars(graph).items() if isinstance(each, list)})
        self._compiled = Dispatcher[Compiled](_KEPT_SHAPES, follows_tuning=False)
        self._captured: set[Compiled] = set()  # kept for as long as the model is
        self._sizes_met: set[tuple[Shape, ...]] = set()
        self._latest: tuple[Shape, ...] | None = None
        if all(isinstance(size, int) for shape in graph.input_shapes for size in shape[1:]):
            self._for(self._runtime, self._trial_shapes(0))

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

    def __call__(self, *inputs: Any) -> list[Any]:
        """The outputs, in order, as the kind of array that the inputs are."""
        signatures = tuple([(each.shape, each.dtype) if type(each) is np.ndarray else None for each in inputs])
        if self._is_on_host and (compiled := self._compiled.get((self._runtime, signatures))):
            space = compiled.take()
            try:
                return transfers.call_on_host(space, inputs)
            finally:
                compiled.idle.append(space)
        if len(inputs) != len(self._graph.inputs):
            names = ", ".join(reprlib.repr(each.name) for each in self._graph.inputs)
            raise ArgumentTypeError(
                f"the model takes {len(self._graph.inputs)} inputs ({names}), and was given {len(inputs)}"
            )
        tensors = [self._inspect(index, each) for index, each in enumerate(inputs)]
        runtime = placement.choose_runtime(
            next((each for each in tensors if each.host is None), tensors[0]), self._asked
        )
        for value, tensor in zip(self._graph.inputs, tensors, strict=True):
            placement.check_place(f"input {reprlib.repr(value.name)}", tensor, runtime)
        compiled = self._for(runtime, tuple(each.shape for each in tensors))
        space = compiled.take()
        try:
            return transfers.call(space, tensors)
        finally:
            if space.is_captured:
                self._captured.add(compiled)
            compiled.idle.append(space)

    def _inspect(self, index: int, array: Any) -> Tensor:
        value = self._graph.inputs[index]
        name, dtype = f"input {reprlib.repr(value.name)}", dtypes.parse(value.dtype, "an input")
        tensor = arrays.inspect(array, name, dtype)
        if tensor.dtype != dtype:
            scales = value.quantization
            how = f" with dw.quantize(x, {scales.scale!r}, {scales.zero_point}, {dtype!r})" if scales else ""
            raise ArgumentTypeError(f"{name} has type {tensor.dtype}, and the model takes {dtype}; convert it{how}")
        return tensor

    def _check_shapes(self, shapes: Sequence[Shape]) -> None:
        for value, wanted, shape in zip(self._graph.inputs, self._graph.input_shapes, shapes, strict=True):
            name = f"input {reprlib.repr(value.name)}"
            sizes = list(zip(wanted, shape, strict=False))
            if len(shape) != len(wanted) or any(isinstance(size, int) and size != given for size, given in sizes):
                raise ArgumentError(f"{name} has shape {shape}, and the model takes {reprlib.repr(wanted)}")
            if 0 in shape:
                raise ArgumentError(f"{name} has shape {shape}; it must not be empty")
            limits.check_shape(name, shape)

    def _for(self, runtime: Runtime, shapes: tuple[Shape, ...]) -> Compiled:
        signatures = tuple(zip(shapes, (np.dtype(value.dtype) for value in self._graph.inputs), strict=True))
        compiled = self._compiled.find((runtime, signatures), self._compile, runtime, shapes)
        self._latest = shapes
        return compiled

    def _compile(self, runtime: Runtime, shapes: tuple[Shape, ...]) -> Compiled:
        self._check_shapes(shapes)
        sizes = tuple(shape[1:] for shape in shapes)
        if len(self._sizes_met) < _FIXED_SIZES:
            self._sizes_met.add(sizes)
        return Compiled(self._graph, shapes, runtime, self._options._replace(is_fixed=sizes in self._sizes_met))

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


def load(
    path: str | os.PathLike[str], device: str | Device | None = None, *, dtype: Any = None, tune: str = "off"
) -> Model:
    """Read a .tflite or .onnx file, and compile it for a device: by default the CPU, or wherever a call's inputs are.

    `dtype="float16"` stores the float tensors inside the network in 16 bits; its inputs and outputs keep their types.
    `tune` is the effort spent on its depthwise layers, as for `dw.plan`.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is {reprlib.repr(path)}; give the path of a .tflite or .onnx file")
    graph = formats.read(Path(path))
    try:
        return Model(graph, device, dtype=dtype, tune=tune)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
