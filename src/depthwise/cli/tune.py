"""`depthwise tune`."""

import json
import sys
import time
from functools import partial
from statistics import geometric_mean
from typing import Annotated, Any

import typer
from rich.table import Table

import depthwise as dw
from depthwise import runtimes
from depthwise.bench import Settings, load
from depthwise.bench.backward.step import Step
from depthwise.bench.workload import Workload
from depthwise.cli import options, terminal
from depthwise.errors import ArgumentError
from depthwise.runtimes import Runtime
from depthwise.runtimes.cpu.threads import num_threads
from depthwise.selection import results
from depthwise.storage.files import FOLDER_VARIABLE
from depthwise.tuning.efforts import LEVELS
from depthwise.tuning.entries import Result


def tune(
    what: options.What,
    effort: Annotated[str, typer.Option(help=f"One of {', '.join(LEVELS)}.")] = "normal",
    budget: Annotated[float | None, typer.Option(help="Seconds for each kernel.")] = None,
    device: options.Device = Settings.device,
    dtype: options.Dtype = None,
    layout: options.LayoutName = Settings.layout,
    batch: Annotated[int, typer.Option(help="Images in each timed call.")] = Settings.batch,
    threads: Annotated[int | None, typer.Option(help="CPU threads.")] = None,
    layer: options.Layers = None,
    backward: Annotated[bool, typer.Option("--backward", help="Tune a training step's kernels.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Measure even where a result is stored.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Find and store the fastest kernel for each of a network's depthwise layers."""
    if effort not in LEVELS:
        raise ArgumentError(f"effort is {effort!r}; choose one of {', '.join(LEVELS)}")
    network = load(what, layer or ())
    settings = options.settings(network, device, dtype, layout, batch=batch, threads=threads, backward=backward)
    rows, runtime = [], runtimes.get(settings.device)
    with num_threads(settings.threads), terminal.progress(network.layers, lambda each: each.name) as pending:
        for each in pending:
            calls = _calls(Workload.of(each, settings), backward)
            # The call for both gradients meets each of them again, and a block tunes a kernel only once.
            with dw.autotune(effort, budget=budget, again=again) as found:
                for name, call in calls.items():
                    start, earlier = time.perf_counter(), len(found)
                    call()
                    seconds = time.perf_counter() - start
                    rows += [_row(each.name, name, result, seconds, runtime) for result in found[earlier:]]

    gains = [row["gain"] for row in rows] or [1.0]
    report = {
        "network": what,
        "description": runtime.device.description,
        "settings": {name: getattr(settings, name) for name in ("device", "dtype", "layout", "batch", "threads")},
        "layers": rows,
        "left_out": network.left_out,
        "geometric_mean_gain": geometric_mean(gains),
        "largest_gain": max(gains),
    }
    if as_json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        _show(report)
    for row in rows:
        if not row["is_used"]:
            print(f"note: {row['name']}, {row['pass']}: {_why_unused(row)}", file=sys.stderr)
    if results.has_unsaved():
        raise ArgumentError(
            f"the results could not be stored in {results.folder() or 'a cache folder'}, and so are lost; "
            f"set {FOLDER_VARIABLE} to a folder that can be written"
        )


def _why_unused(row: dict[str, Any]) -> str:
    if row["candidates"] == 1:
        return "no rival was timed, so nothing was stored; give a larger --budget"
    return "an earlier result timed more candidates and stays in use; raise --effort, or clear the stored results"


def _calls(workload: Workload, backward: bool) -> dict[str, Any]:
    """For each pass, a function that meets its kernel."""
    if not backward:
        return {"forward": partial(workload.plan, workload.own_shape())}
    step, place = Step.of(workload), partial(dw.to_device, device=workload.settings.device)
    x, grad = (place(step.own_view(each)) for each in step.batches())
    return {name: partial(call, x, grad) for name, call in step.own_passes(place).items()}


def _row(layer: str, name: str, result: Result, seconds: float, runtime: Runtime) -> dict[str, Any]:
    used = results.find(result.problem, runtime)
    return {
        "name": layer,
        "pass": name,
        "effort": result.effort.name,
        "schedule": repr(result.schedule),
        "default_us": result.default_us,
        "best_us": result.best_us,
        "gain": result.gain,
        "batch": result.batch,
        "candidates": result.candidates,
        "was_stored": result.was_stored,
        "is_used": used is not None and used.schedule == result.schedule,
        "seconds": seconds,
    }


def _show(report: dict[str, Any]) -> None:
    table = Table("layer", "pass", box=None, pad_edge=False)
    for heading in ("default µs", "best µs", "gain", "timed", "seconds"):
        table.add_column(heading, justify="right")
    for row in report["layers"]:
        figures = (f"{row['default_us']:,.1f}", f"{row['best_us']:,.1f}", f"{row['gain']:.2f}×", str(row["candidates"]))
        table.add_row(row["name"], row["pass"], *figures, "stored" if row["was_stored"] else f"{row['seconds']:.1f}")
    table.add_row("geometric mean", "", "", "", f"{report['geometric_mean_gain']:.2f}×", style="bold")
    console = terminal.console()
    console.print(f"{report['network']} on {report['settings']['device']} ({report['description']})\n", style="bold")
    console.print(table)
    if report["left_out"]:
        console.print(f"\nLayers left out: {len(report['left_out'])}.", style="dim")
