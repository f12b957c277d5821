"""`depthwise run`."""

from pathlib import Path
from typing import Annotated

import typer

import depthwise as dw
from depthwise.cli import label_files, options, run_inputs, run_outputs, run_report
from depthwise.errors import ArgumentError

_PER_CHANNEL = "In units of 0 to 255: one value, or one for each channel, with commas between."


def run(
    model: Annotated[Path, typer.Argument(help="A .tflite or .onnx file.")],
    inputs: Annotated[
        list[Path] | None, typer.Argument(metavar="INPUT...", help="An image or .npy file for each input, in order.")
    ] = None,
    device: options.Device = "cpu",
    dtype: Annotated[str | None, typer.Option(help="float16 stores the tensors between layers in 16 bits.")] = None,
    mean: Annotated[str | None, typer.Option(help=f"Subtracted from the pixels. {_PER_CHANNEL}")] = None,
    std: Annotated[str | None, typer.Option(help=f"Then divides them. {_PER_CHANNEL}")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Give the pixels' bytes to the model as they are.")] = False,
    labels: Annotated[Path | None, typer.Option(help="The classes' names, as text, JSON, YAML, CSV or pbtxt.")] = None,
    top: Annotated[int, typer.Option(help="How many classes to print.")] = 5,
    output: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Save the outputs, by name.")] = None,
    summary: Annotated[bool, typer.Option("--summary", help="Show the nodes, what was fused, and memory.")] = False,
    times: Annotated[bool, typer.Option("--times", help="Show the summary with each node's time.")] = False,
) -> None:
    """Run a whole network on images or arrays, and print its top classes or save its outputs."""
    if top < 1:
        raise ArgumentError(f"--top is {top}; it must be at least 1")
    scaling = run_inputs.Scaling.parse(mean, std, raw)
    known_labels = label_files.read(labels) if labels else None
    if output:
        run_outputs.check_destination(output)
    network = dw.load(model, device=device, dtype=dtype)
    if inputs or output or not (summary or times):
        arrays = run_inputs.read_all(inputs or [], network.inputs, scaling)
        results = network(*arrays)
        if output:
            run_outputs.save(output, network.outputs, results)
        batch = len(arrays[0]) if arrays[0].ndim > 1 else 1
        # Only labels need these counts, and finding them reads the file again.
        counts = (
            run_report.arg_max_classes(model, arrays) if labels and not network.handed_over else [None] * len(results)
        )
        outputs = [
            run_report.interpret(port, result, batch, count)
            for port, result, count in zip(network.outputs, results, counts, strict=True)
        ]
        names = run_report.names_for(outputs, known_labels, labels) if labels and known_labels else [{}] * len(outputs)
        for each, its_names in zip(outputs, names, strict=True):
            print(*each.lines(its_names, top), sep="\n")
    elif any(None in (port.shape or ())[1:] for port in network.inputs):
        raise ArgumentError("the model's sizes follow its inputs'; give a file for each, to see its summary")
    if summary or times:
        print(network.summary(times=times))
