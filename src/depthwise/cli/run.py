"""`depthwise run`."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import depthwise as dw
from depthwise.cli import label_files, model_notes, options, run_inputs, run_outputs, terminal
from depthwise.cli.run_inputs import Inputs, Preparation, UnreadableImageError
from depthwise.cli.run_outputs import Job
from depthwise.cli.run_reader import Findings, Reader
from depthwise.errors import ArgumentError, Error
from depthwise.graph.formats import files
from depthwise.runtimes.cpu.threads import num_threads

_PER_CHANNEL = "In units of 0 to 255: one value, or one for each channel, with commas between."
_FOR_A_FOLDER = "For a folder of images, a folder."


def run(
    model: options.ModelFile,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="INPUT...", help="An image or .npy file for each input, or a folder of images for one."),
    ] = None,
    device: options.Device = "cpu",
    dtype: options.StoredAs = None,
    threads: Annotated[int | None, typer.Option(help="The most CPU threads to use.")] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WIDTHxHEIGHT", help="Resize images to this, if the model's sizes are open.")
    ] = None,
    mean: Annotated[str | None, typer.Option(help=f"Subtracted from the pixels. {_PER_CHANNEL}")] = None,
    std: Annotated[str | None, typer.Option(help=f"Then divides them. {_PER_CHANNEL}")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Give the pixels' bytes to the model as they are.")] = False,
    bgr: Annotated[bool, typer.Option("--bgr", help="Give the channels as blue, green and red.")] = False,
    labels: Annotated[Path | None, typer.Option(help="The classes' names, as text, JSON, YAML, CSV or pbtxt.")] = None,
    top: Annotated[int, typer.Option(help="How many classes to print.")] = 5,
    threshold: Annotated[
        float | None, typer.Option(help="The least score of a box. By default the model's own, or 0.5.")
    ] = None,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help=f"Draw the boxes or the mask over the image. {_FOR_A_FOLDER}"),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help=f"Save the outputs, by name. {_FOR_A_FOLDER}")
    ] = None,
    as_json: options.AsJson = False,
    summary: Annotated[bool, typer.Option("--summary", help="Show the nodes, what was fused, and memory.")] = False,
    times: Annotated[bool, typer.Option("--times", help="Show the summary with each node's time.")] = False,
) -> None:
    """Run a whole network on images or arrays, and print its top classes or boxes, draw them, or save its outputs."""
    for option, value in (("--top", top), ("--threads", threads)):
        if value is not None and value < 1:
            raise ArgumentError(f"{option} is {value}; it must be at least 1")
    if threshold is not None and not math.isfinite(threshold):
        raise ArgumentError(f"--threshold is {threshold}; give a number such as 0.5")
    preparation = Preparation(run_inputs.Scaling.parse(mean, std, raw), run_inputs.parse_size(size), bgr)
    given_labels = (labels, label_files.read(labels)) if labels else None
    has_calls = inputs or output or picture or not (summary or times)
    jobs = run_outputs.plan(inputs or [], output, picture) if has_calls else []
    with num_threads(threads):
        network = dw.load(model, device=device, dtype=dtype)
        notes = model_notes.read(model, *([each.name for each in ports] for ports in (network.inputs, network.outputs)))
        if not jobs and any(None in (port.shape or ())[1:] for port in network.inputs):
            raise ArgumentError("the model's sizes follow its inputs'; give a file for each, to see its summary")
        reader = Reader(model, network, notes, given_labels, threshold)
        records = _Session(network, notes, preparation, reader, top, as_json).run(jobs)
        described = {"summary": network.summary(times=times)} if summary or times else {}
    if as_json:
        print(json.dumps({"model": str(model), "results": records, **described}, indent=2))
    elif described:
        print(described["summary"])
    if failed := sum("error" in record for record in records):
        raise Error(f"{failed} of the {len(records)} images could not be read")


@dataclass
class _Session:
    network: "dw.Model"
    notes: model_notes.Notes
    preparation: Preparation
    reader: Reader
    top: int
    as_json: bool

    def run(self, jobs: Sequence[Job]) -> list[dict[str, Any]]:
        """Return each job's JSON. One of a folder's images that cannot be read does not stop the others."""
        records, is_folder = [], any(job.title for job in jobs)
        with terminal.progress(jobs, lambda job: job.title) if is_folder else nullcontext(jobs) as each:
            for job in each:
                record: dict[str, Any] = {"inputs": list(map(str, job.inputs))}
                try:
                    record |= self._run(job)
                except UnreadableImageError as error:
                    if not is_folder:
                        raise
                    record["error"] = str(error)
                    print(f"error: {files.printable(str(error), 1000)}", file=sys.stderr)
                records.append(record)
        return records

    def _run(self, job: Job) -> dict[str, Any]:
        inputs = run_inputs.read_all(job.inputs, self.network.inputs, self.preparation, self.notes)
        self.network.reset()  # a folder's images are no stream
        results = self.network(*inputs.arrays)
        if job.output:
            run_outputs.save(job.output, self.network.outputs, results)
        findings = self.reader.read(inputs, results)
        if job.picture:
            _draw(job.picture, inputs, findings)
        if self.as_json:
            return findings.record(self.top)
        print(*[f"{job.title}:"] * bool(job.title), *findings.lines(self.top), sep="\n")
        return {}


def _draw(path: Path, inputs: Inputs, findings: Findings) -> None:
    from depthwise.cli import pictures

    if inputs.image is None:
        raise ArgumentError("--picture draws over an image, and every input is a .npy file")
    picture = pictures.Picture(inputs.image)
    if findings.detections:
        picture.add_boxes(findings.detections.boxes, findings.detections.names)
    elif findings.mask:
        picture.add_mask(findings.mask.classes, findings.outputs[findings.mask.output].names)
    else:
        raise ArgumentError(
            "--picture draws boxes or a mask, and no output of this model is known to be either; "
            "if one has a score for each class at each pixel, name those classes with --labels"
        )
    picture.save(path)
