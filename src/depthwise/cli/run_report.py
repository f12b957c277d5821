"""What `depthwise run` prints about a model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from depthwise.cli import terminal
from depthwise.cli.labels import Labels
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.graph import formats
from depthwise.graph.formats import files
from depthwise.graph.model import TensorInfo
from depthwise.graph.passes.constants import fold_constants

_LONGEST_NAME = 1000
# A large batch's rows stop after about this many lines.
_MOST_LINES = 120
_KEEP_INDICES = ("cast", "reshape", "transpose", "slice", "expand")


@dataclass(frozen=True)
class Output:
    """An output whose meaning is unknown, so that only its range is shown."""

    heading: str
    values: HostArray
    # How many classes the values choose from, if that is known.
    classes: int | None = None

    def lines(self, names: Mapping[int, str], top: int) -> list[str]:
        if not self.values.size:
            return [self.heading]
        if nans := np.isnan(self.values).sum():
            return [f"{self.heading}, of which {nans} are NaN"]
        return [f"{self.heading}, from {self.values.min():.4g} to {self.values.max():.4g}"]


class Scores(Output):
    """A row for each item of the batch, with a score for each class."""

    def lines(self, names: Mapping[int, str], top: int) -> list[str]:
        lines, rows = [self.heading], self.values
        for place, row in enumerate(rows):
            if len(lines) > _MOST_LINES:
                return [*lines, f"  and {len(rows) - place} more rows, which --output saves"]
            lines += [f"  row {place}"] * (len(rows) > 1)
            lines += [_line(index, f"{row[index]:.4f}", names) for index in _best(row, top)]
        return lines


class Indices(Output):
    """Each value is a class, as in a segmenter's map."""

    def lines(self, names: Mapping[int, str], top: int) -> list[str]:
        found, counts = np.unique(self.values, return_counts=True)
        shares = counts / self.values.size
        return [self.heading, *(_line(int(found[i]), f"{shares[i]:.1%}", names) for i in _best(counts, top))]


def interpret(port: TensorInfo, result: HostArray, batch: int, arg_max_classes: int | None) -> Output:
    heading = f"{files.printable(port.name)}: {result.dtype} {'×'.join(map(str, result.shape)) or 'scalar'}"
    if not result.size:
        return Output(heading, result)
    if arg_max_classes or (result.dtype.kind != "f" and not port.quantization):
        return Indices(heading, result, arg_max_classes)
    real = result.astype(np.float64) + 0.0  # which has no negative zero
    if port.quantization:
        real = (real - port.quantization.zero_point) * port.quantization.scale
    # A first axis that is not the batch counts something else, such as a detector's anchors.
    rows, *sizes = real.shape if real.ndim > 1 or real.shape == (batch,) else (1, *real.shape)
    if rows in (1, batch) and sum(size > 1 for size in sizes) <= 1 and not np.isnan(real).any():
        return Scores(heading, real.reshape(rows, -1), real.size // rows)
    return Output(heading, real)


def arg_max_classes(model: Path, inputs: Sequence[HostArray]) -> list[int | None]:
    """For each output that comes from an arg max, how many classes that chose from."""
    graph = fold_constants(formats.read(model), [each.shape for each in inputs])
    counts = {}
    for node in graph.nodes:
        if node.operator == "arg_max":
            counts[node.output] = node.inputs[0].size // node.output.size
        elif node.operator in _KEEP_INDICES and node.inputs[0] in counts:
            counts[node.output] = counts[node.inputs[0]]
    return list(map(counts.get, graph.outputs[: len(graph.output_names)]))


def names_for(outputs: Sequence[Output], labels: Labels, path: Path) -> list[dict[int, str]]:
    """Each output's names. A model may have other outputs beside its classes, so the labels need fit only one."""
    fitting, misfits = {}, []
    for classes in dict.fromkeys(output.classes for output in outputs):
        try:
            fitting[classes] = labels.for_classes(classes) if classes else {}
        except ArgumentError as error:
            misfits.append(error)
    if not any(fitting.values()):
        if misfits:
            raise ArgumentError(f"{path}: {misfits[0]}")
        terminal.note(f"{path} was not used, since no output is a row of scores or comes from an arg max")
    return [fitting.get(output.classes, {}) for output in outputs]


def _line(index: int, figure: str, names: Mapping[int, str]) -> str:
    name = files.printable(" ".join(names.get(index, "").split()), _LONGEST_NAME)
    return f"{index:>6}  {figure:>9}  {name}".rstrip()


def _best(scores: HostArray, count: int) -> list[int]:
    return list(np.argsort(-scores, kind="stable")[:count].tolist())
