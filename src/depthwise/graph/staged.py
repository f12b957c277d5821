"""A model of which ONNX Runtime or LiteRT runs some parts."""

import reprlib
import threading
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from depthwise import arrays, dtypes, runtimes
from depthwise.arrays import Tensor
from depthwise.dtypes import HostArray
from depthwise.engine import copies, placement
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph import calls, limits, transfers
from depthwise.graph.form import Graph, UnrunnableError
from depthwise.graph.formats.files import printable
from depthwise.graph.formats.partition import Pipeline
from depthwise.graph.formats.source import HandedOver, Key
from depthwise.graph.model import Model, parse_options
from depthwise.graph.values import TensorInfo
from depthwise.problem import arguments
from depthwise.problem.arguments import Shape
from depthwise.runtimes import Device

_ROUNDS = 10


class _Kernels(Model):
    """A stage of generated kernels. What the file says of its inputs' shapes is only a guess."""

    def _check_shapes(self, shapes: Sequence[Shape]) -> None:
        for name, shape in zip(self._names, shapes, strict=True):
            limits.check_shape(f"tensor {reprlib.repr(name)}", shape)

    def _prepare(self) -> None:
        try:
            if all(self._graph.input_shapes):
                super()._prepare()
        except UnrunnableError:
            raise
        except ModelError:  # if the guess was right, the first call says the same
            pass


class _Peer:
    """A stage that is handed over."""

    def __init__(self, part: HandedOver, all_parts: Sequence[HandedOver]) -> None:
        self.part = part
        self._operators = ", ".join(dict.fromkeys(each.operators for each in all_parts))
        with self._blaming("cannot run them either"):
            self._session = part.start()

    def __call__(self, *inputs: HostArray) -> list[HostArray]:
        try:
            return self._session(inputs)
        except Exception:
            with self._blaming(f"failed on inputs of shapes {', '.join(str(each.shape) for each in inputs)}"):
                raise

    @contextmanager
    def _blaming(self, what: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's have no common base
            raise ModelError(
                f"the model has operators that depthwise cannot run: {self._operators}; "
                f"{self.part.runtime} {what}: {printable(' '.join(str(error).split()), 600)}"
            ) from None


class StagedModel(Model):
    def __init__(
        self, pipeline: Pipeline, device: str | Device | None, *, dtype: Any = None, tune: str = "off"
    ) -> None:
        self._pipeline, self._asked, self._options = pipeline, device, parse_options(dtype, tune)
        self._runtime = runtimes.get("cpu" if device is None else device)
        self.handed_over = tuple(each.part for each in pipeline.stages if isinstance(each.part, HandedOver))
        self._stages: list[_Kernels | _Peer] = [
            _Kernels(part, device, dtype=dtype, tune=tune) if isinstance(part, Graph) else _Peer(part, self.handed_over)
            for part, _, _ in pipeline.stages
        ]
        self._names = [info.name for _, info in pipeline.inputs]
        self._input_keys, self._output_keys = ([key for key, _ in each] for each in (pipeline.inputs, pipeline.outputs))
        self._state = self._initial_state()
        has_state = pipeline.variables or any(each.has_state for each in self.handed_over)
        self._lock = threading.Lock() if has_state else None
        # Results are new arrays, even where a tensor is an input or a state too, or is wanted twice.
        taken = {*self._input_keys, *(key for each in pipeline.variables for key in each[:2])}
        self._copied = [
            place for place, key in enumerate(self._output_keys) if key in taken | {*self._output_keys[:place]}
        ]
        # Where one part is the whole model, its inputs and results need no sorting, which a small model would notice.
        ends = [(list(inputs), list(outputs)) for _, inputs, outputs in pipeline.stages]
        self._is_one_part = ends == [(self._input_keys, self._output_keys)] and not has_state
        self._checked: list[Any] | None = None  # the shapes and types of the latest call

    def _initial_state(self) -> dict[Key, HostArray]:
        return {each.before: each.initial for each in self._pipeline.variables}

    @property
    def inputs(self) -> list[TensorInfo]:
        return [info for _, info in self._pipeline.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        return [info for _, info in self._pipeline.outputs]

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        if named:
            inputs = calls.in_order(self._names, inputs, named)
        like = None
        if [(each.shape, each.dtype) if type(each) is np.ndarray else None for each in inputs] != self._checked:
            inputs, like = self._on_host(calls.in_order(self._names, inputs, {}))
        elif self._is_one_part:
            return self._stages[0](*inputs)
        values = dict(zip(self._input_keys, inputs, strict=False))
        if self._lock:
            with self._lock:
                self._run_stages(self._stages, values := values | self._state, like)
                self._state = {before: np.array(values[after]) for before, after, _ in self._pipeline.variables}
        else:
            self._run_stages(self._stages, values, like)
        results = [values[key] for key in self._output_keys]
        for place in self._copied:
            results[place] = results[place].copy()
        return [_delivered(each, like) for each in results] if like else results

    def _run_stages(
        self, stages: Sequence[Callable[..., list[Any]]], values: dict[Key, Any], like: Tensor | None
    ) -> None:
        """Tensors pass between stages through the host. Kernels run where `like` lives, if no device was chosen."""
        for stage, (part, inputs, outputs) in zip(stages, self._pipeline.stages, strict=False):
            given = [values[key] for key in inputs]
            if like and like.host is None and isinstance(part, Graph):
                made = stage(*(transfers.from_host(each, like) for each in given))
                results = [copies.to_host(arrays.inspect(each, "a tensor")).array for each in made]
            else:
                results = stage(*given)
            values.update(zip(outputs, results, strict=False))

    def _on_host(self, inputs: Sequence[Any]) -> tuple[tuple[HostArray, ...], Tensor | None]:
        """Check the inputs. Return them as NumPy arrays, and any other kind of array that the results are to be."""
        found, others = [], []
        for info, given in zip(self.inputs, inputs, strict=True):
            name = f"input {reprlib.repr(info.name)}"
            assert info.dtype and info.shape is not None
            if isinstance(given, np.ndarray | np.generic):
                array = np.asarray(given, given.dtype.newbyteorder("="))
            elif isinstance(given, list | tuple | int | float):
                array = _from_numbers(name, given, info.dtype)
            else:
                others.append(tensor := arrays.inspect(given, name, "float32"))
                placement.choose_runtime(tensor, self._asked, name)
                array = copies.to_host(tensor).array
            calls.check_type(info.name, array.dtype.name, info.dtype.name, info.quantization)
            calls.check_shape(info.name, array.shape, info.shape)
            found.append(array)
        self._checked = [(each.shape, each.dtype) for each in found]
        return tuple(found), min(others, key=lambda each: each.host is not None, default=None)

    def reset(self) -> None:
        with self._lock or nullcontext():
            self._state, self._stages = self._initial_state(), self._fresh_stages()

    def _fresh_stages(self) -> list[_Kernels | _Peer]:
        return [
            _Peer(each.part, self.handed_over) if isinstance(each, _Peer) and each.part.has_state else each
            for each in self._stages
        ]

    def summary(self, *shapes: Sequence[int], times: bool = False) -> str:
        """The shapes between stages are found by running the model on ones, which leaves any state as it is."""
        given = [arguments.parse_shape(shape, "a shape") for shape in shapes] or [
            each[0] for each in self._checked or ()
        ]
        if not given and all(None not in (info.shape or ())[1:] for info in self.inputs):
            given = [tuple(size or 1 for size in info.shape or ()) for info in self.inputs]
        if len(given) != len(self.inputs):
            wanted = [info.shape for info in self.inputs]
            raise ArgumentError(f"the model's inputs are {wanted}; give a shape for each, or call it first")
        values, texts = self._initial_state(), list[str]()
        for (key, info), shape in zip(self._pipeline.inputs, given, strict=True):
            calls.check_shape(info.name, shape, info.shape or ())
            values[key] = np.ones(shape, info.dtype)
        for number, (stage, (_, inputs, outputs)) in enumerate(
            zip(self._fresh_stages(), self._pipeline.stages, strict=True), 1
        ):
            arrays_in = [values[key] for key in inputs] if values.keys() >= {*inputs} else None
            texts.append(f"part {number} of {len(self._stages)}: {_describe(stage, arrays_in, times)}")
            with suppress(ModelError):  # ones may not suit it, and it may still be described
                values.update(zip(outputs, stage(*arrays_in) if arrays_in is not None else (), strict=False))
        return "\n\n".join(texts)

    def __reduce__(self) -> Any:
        return _restore, (self._pipeline, None if self._asked is None else str(self._asked), self._options.dtype)


def _restore(pipeline: Pipeline, device: str | None, dtype: str | None) -> StagedModel:
    return StagedModel(pipeline, device, dtype=dtype)


def _from_numbers(name: str, given: Any, dtype: np.dtype[Any]) -> HostArray:
    with suppress(TypeError, ValueError, OverflowError):
        if np.asarray(given).dtype.kind in ("biuf" if dtype.kind in "fc" else "biu"):
            return np.array(given, dtype)
    raise ArgumentTypeError(f"{name} is {reprlib.repr(given)}; give an array of {dtype}")


def _delivered(result: HostArray, like: Tensor) -> Any:
    """A result of a type that only NumPy's arrays can have here, such as bool, stays one."""
    return transfers.from_host(result, like) if result.dtype.name in dtypes.ITEMSIZE else result


def _describe(stage: _Kernels | _Peer, inputs: list[HostArray] | None, with_times: bool) -> str:
    if isinstance(stage, _Kernels):
        if inputs is None and stage._latest is None:
            return "generated kernels, for shapes that the first call will tell"
        return f"generated kernels\n{stage.summary(*(each.shape for each in inputs or ()), times=with_times)}"
    part = stage.part
    text = f"{part.count} operators handed over to {part.runtime}, because of {part.operators}"
    if with_times and inputs is not None:
        with suppress(ModelError):
            text += f"\ntime: {min(timeit.repeat(lambda: stage(*inputs), number=1, repeat=_ROUNDS)) * 1e3:.3f} ms"
    return text
