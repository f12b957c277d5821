"""Runs a piece of a model in ONNX Runtime or LiteRT, on the CPU, with as many threads as the kernels use."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from depthwise.dtypes import HostArray
from depthwise.graph.formats.source import HandedOver, Session, numpy_type
from depthwise.runtimes.cpu.threads import get_num_threads


def _is_array(kind: str) -> bool:
    name = kind.removeprefix("tensor(").removesuffix(")")
    return name in ("float", "double") or numpy_type(name) is not None


class OnnxRuntimePart(HandedOver):
    runtime, module, package = "ONNX Runtime", "onnxruntime", "onnxruntime"

    def start(self) -> Session:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 4  # its errors are raised anyway
        # Its threads would go on spinning while the next part's kernels need their cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Without VNNI, its sums of 8-bit products would saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"], enable_fallback=False)
        inputs, outputs = ([each.name for each in ports] for ports in (session.get_inputs(), session.get_outputs()))
        if odd := [each for each in session.get_outputs() if not _is_array(each.type)]:
            raise ValueError(f"{odd[0].name!r} is a {odd[0].type}, not an array of one of NumPy's types of numbers")
        return lambda arrays: session.run(outputs, dict(zip(inputs, arrays, strict=False)))


class LiteRtPart(HandedOver):
    runtime, module, package = "LiteRT", "ai_edge_litert.interpreter", "ai-edge-litert"

    def __init__(self, content: bytes, count: int, operators: str, *, is_quantized: bool, has_state: bool) -> None:
        super().__init__(content, count, operators)
        self._is_quantized, self._has_state = is_quantized, has_state

    @property
    def has_state(self) -> bool:
        return self._has_state

    def _interpreter(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        def allocated(kernels: Any) -> Any:
            made = Interpreter(
                model_content=self.content, num_threads=get_num_threads(), experimental_op_resolver_type=kernels
            )
            made.allocate_tensors()
            return made

        # 8-bit results are those of the reference kernels, to the bit, unless an operator has none.
        if self._is_quantized:
            with suppress(ValueError, RuntimeError):
                return allocated(OpResolverType.BUILTIN_REF)
        # XNNPACK takes each variable to keep its shape, and writes beyond one that grows.
        return allocated(OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if self._has_state else OpResolverType.AUTO)

    def start(self) -> Session:
        interpreter, lock = self._interpreter(), threading.Lock()
        inputs = [each["index"] for each in interpreter.get_input_details()]
        outputs = [each["index"] for each in interpreter.get_output_details()]
        shapes = [tuple(each["shape"]) for each in interpreter.get_input_details()]

        def run(arrays: Sequence[HostArray]) -> list[HostArray]:
            with lock:
                if (given := [each.shape for each in arrays]) != shapes:
                    shapes.clear()
                    for index, shape in zip(inputs, given, strict=True):
                        interpreter.resize_tensor_input(index, shape)
                    interpreter.allocate_tensors()
                    shapes.extend(given)
                for index, array in zip(inputs, arrays, strict=True):
                    interpreter.set_tensor(index, array)
                interpreter.invoke()
                return [interpreter.get_tensor(index) for index in outputs]

        return run
