"""`depthwise bench`."""

import json
from dataclasses import asdict
from typing import Annotated, cast

import typer

from depthwise import runtimes
from depthwise.bench import NETWORKS, Settings, by_filter_size, geometric_means, load, resolve, run, worst_layer
from depthwise.cli import bench_table, terminal
from depthwise.dtypes import DType
from depthwise.problem import Layout


def bench(
    what: Annotated[str, typer.Argument(help=f"A .tflite or .onnx file, or one of {', '.join(NETWORKS)}.")],
    device: Annotated[str, typer.Option(help="A name that `depthwise devices` lists.")] = Settings.device,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="float32, float16, bfloat16, float64, int8 or uint8. By default a quantized model's own, else float32."
        ),
    ] = None,
    layout: Annotated[str, typer.Option(help="NHWC or NCHW; 1-D layers run as NLC or NCL.")] = Settings.layout,
    batch: Annotated[int, typer.Option(help="Images in each call.")] = Settings.batch,
    threads: Annotated[int | None, typer.Option(help="CPU threads, for the peers too.")] = None,
    layer: Annotated[
        list[str] | None, typer.Option(help="Run only layers whose name contains this. May be repeated.")
    ] = None,
    peers: Annotated[bool, typer.Option(help="Compare with the other libraries that are installed.")] = True,
    rounds: Annotated[int, typer.Option(help="Turns for each contender; the median counts.")] = Settings.rounds,
    backward: Annotated[
        bool, typer.Option("--backward", help="Time the gradients of the input and weights, beside PyTorch's.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Check and time a network's depthwise layers, beside other libraries."""
    network = load(what, layer or ())
    if dtype is None:
        dtype = Settings.dtype if backward else network.dtype or Settings.dtype
    # Settings refuses any other type or layout.
    settings = Settings(
        device, cast(DType, dtype), cast(Layout, layout.upper()), batch, threads, peers, rounds, backward
    )
    settings = resolve(settings)
    found = runtimes.get(settings.device).device
    with terminal.progress(network.layers, lambda each: each.name) as pending:
        records = run(pending, settings)

    if as_json:
        report = {
            "network": what,
            "description": found.description,
            "settings": asdict(settings),
            "layers": [record.as_dict() for record in records],
            "left_out": network.left_out,
            "geometric_means": geometric_means(records),
            "geometric_means_by_filter": {
                name: geometric_means(group) for name, group in by_filter_size(records).items()
            },
            "worst_layer": worst[0] if (worst := worst_layer(records)) else None,
        }
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        bench_table.show(what, found, settings, records, network.left_out)
    if not all(record.measurement.correct for record in records):
        raise typer.Exit(1)
