"""The arguments that several commands share: which layers to run, where and how."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from depthwise.bench import NETWORKS, Network, Settings, resolve
from depthwise.dtypes import DATA, DType
from depthwise.problem.layer import Layout

What = Annotated[str, typer.Argument(help=f"A .tflite or .onnx file, or one of {', '.join(NETWORKS)}.")]
ModelFile = Annotated[Path, typer.Argument(help="A .tflite or .onnx file.")]
StoredAs = Annotated[str | None, typer.Option(help="float16 stores the tensors between layers in 16 bits.")]
Device = Annotated[str, typer.Option(help="A name that `depthwise devices` lists.")]
Dtype = Annotated[
    str | None, typer.Option(help=f"One of {', '.join(DATA)}. By default a quantized model's own, else float32.")
]
LayoutName = Annotated[
    str, typer.Option(help="NHWC or NCHW, which are also NLC or NCL in 1-D, and NDHWC or NCDHW in 3-D.")
]
Layers = Annotated[list[str] | None, typer.Option(help="Only layers whose name contains this. May be repeated.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_AS_2D = {"NLC": "NHWC", "NCL": "NCHW", "NDHWC": "NHWC", "NCDHW": "NCHW"}


def settings(network: Network, device: str, dtype: str | None, layout: str, **others: Any) -> Settings:
    dtype = dtype or (None if others.get("backward") else network.dtype) or Settings.dtype
    layout = _AS_2D.get(layout.upper(), layout.upper())
    # Settings refuses any other type or layout.
    return resolve(Settings(device, cast(DType, dtype), cast(Layout, layout), **others))
