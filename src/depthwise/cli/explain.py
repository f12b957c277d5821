"""`depthwise explain`."""

from typing import Annotated

import typer

from depthwise.bench import Settings, load
from depthwise.bench.workload import Workload
from depthwise.cli import options


def explain(
    what: options.What,
    device: options.Device = Settings.device,
    dtype: options.Dtype = None,
    layout: options.LayoutName = Settings.layout,
    layer: options.Layers = None,
    source: Annotated[bool, typer.Option("--source", help="Print the generated code too.")] = False,
    assembly: Annotated[bool, typer.Option("--assembly", help="Print the compiled code too.")] = False,
) -> None:
    """Show each layer's schedule, where the choice came from, and what bounds the layer."""
    network = load(what, layer or ())
    settings = options.settings(network, device, dtype, layout)
    for each in network.layers:
        workload = Workload.of(each, settings)
        plan = workload.plan(workload.own_shape())
        print(f"{each.name}\n{plan.explain(source=source, assembly=assembly)}\n")
