"""Makes a model from a file."""

import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.graph import formats
from depthwise.graph.form import Graph, UnrunnableError
from depthwise.graph.formats import files
from depthwise.graph.model import Model
from depthwise.graph.staged import StagedModel
from depthwise.runtimes import Device


def load(
    path: str | os.PathLike[str] | bytes | bytearray | memoryview,
    device: str | Device | None = None,
    *,
    dtype: Any = None,
    tune: str = "off",
    outputs: Sequence[str] | None = None,
    hand_over: bool = True,
) -> Model:
    """Read a TFLite or ONNX model, and compile it for a device: by default the CPU, or wherever a call's inputs are.

    `path` is the file's path or its bytes. `outputs` names the tensors to give in place of the file's own outputs.
    `dtype="float16"` stores the float tensors inside the network in 16 bits; its inputs and outputs keep their types.
    `tune` is the effort spent on its depthwise layers, as for `dw.plan`.
    Operators that have no kernel are run by ONNX Runtime or LiteRT; with `hand_over=False` they are an error.
    """
    if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"path is {reprlib.repr(path)}; give the path or the bytes of a TFLite or ONNX file")
    if outputs is not None and not (
        isinstance(outputs, list | tuple) and all(isinstance(each, str) for each in outputs)
    ):
        raise ArgumentTypeError(f"outputs is {reprlib.repr(outputs)}; give a list of tensors' names")
    if outputs is not None and not outputs:
        raise ArgumentError("outputs is empty; name at least one tensor, or omit it")
    if not isinstance(hand_over, bool):
        raise ArgumentTypeError(f"hand_over is {reprlib.repr(hand_over)}; give True or False")
    source = Path(path) if isinstance(path, str | os.PathLike) else bytes(path)
    partition = formats.open_file(source, outputs)
    while True:
        with files.naming(source):
            plan = partition.plan(hand_over)
        try:
            if isinstance(plan, Graph):
                return Model(plan, device, dtype=dtype, tune=tune)
            return StagedModel(plan, device, dtype=dtype, tune=tune)
        except ModelError as error:
            # Only its shapes show that some operators have no kernel.
            if not isinstance(error, UnrunnableError) or error.step is None or error.step in partition.refused:
                raise ModelError(f"{files.describe(source)}: {error}") from None
            partition.refused[error.step] = "{} ({})".format(*str(error).split(": ", 1))
