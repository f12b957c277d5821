"""The arguments that say which layers to run, and how, for `tune` and `explain`."""

from typing import Annotated, cast

import typer

from depthwise.bench import NETWORKS, Settings, resolve
from depthwise.dtypes import DType
from depthwise.problem import Layout

What = Annotated[str, typer.Argument(help=f"A .tflite or .onnx file, or one of {', '.join(NETWORKS)}.")]
Device = Annotated[str, typer.Option(help="A name that `depthwise devices` lists.")]
Dtype = Annotated[str, typer.Option(help="The data's type, as for `depthwise bench`.")]
LayoutName = Annotated[str, typer.Option(help="NHWC or NCHW; 1-D layers run as NLC or NCL.")]
Layers = Annotated[list[str] | None, typer.Option(help="Only layers whose name contains this. May be repeated.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def settings(device: str, dtype: str, layout: str, batch: int = 1, threads: int | None = None) -> Settings:
    # Settings refuses any other type or layout.
    return resolve(Settings(device, cast(DType, dtype), cast(Layout, layout.upper()), batch, threads))
