"""`depthwise bench`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from depthwise import runtimes
from depthwise.bench import Settings, by_filter_size, geometric_means, load, run, worst_layer
from depthwise.cli import bench_table, options, terminal


def bench(
    what: options.What,
    device: options.Device = Settings.device,
    dtype: options.Dtype = None,
    layout: options.LayoutName = Settings.layout,
    batch: Annotated[int, typer.Option(help="Images in each call.")] = Settings.batch,
    threads: Annotated[int | None, typer.Option(help="CPU threads, for the peers too.")] = None,
    layer: options.Layers = None,
    peers: Annotated[bool, typer.Option(help="Compare with the other libraries that are installed.")] = True,
    rounds: Annotated[int, typer.Option(help="Turns for each contender; the median counts.")] = Settings.rounds,
    backward: Annotated[
        bool, typer.Option("--backward", help="Time the gradients of the input and weights, beside PyTorch's.")
    ] = False,
    unaligned: Annotated[
        bool, typer.Option("--unaligned", help="Start CPU inputs 16 bytes past a cache line, as NumPy does.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Check and time a network's depthwise layers, beside other libraries."""
    network = load(what, layer or ())
    how = {"threads": threads, "peers": peers, "rounds": rounds, "backward": backward, "unaligned": unaligned}
    settings = options.settings(network, device, dtype, layout, batch=batch, **how)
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
