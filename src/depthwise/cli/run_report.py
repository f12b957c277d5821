"""What `depthwise run` prints about a model's outputs, as lines and as JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from depthwise.cli.detectors import Box
from depthwise.dtypes import HostArray
from depthwise.graph.formats import files
from depthwise.graph.model import TensorInfo

_LONGEST_NAME = 1000
# A large batch's rows stop after about this many lines.
_MOST_LINES = 120


@dataclass
class Output:
    """An output whose meaning is unknown, so that only its range is shown."""

    name: str
    result: HostArray  # as the model gave it
    values: HostArray
    # How many classes the values choose from, if that is known.
    classes: int | None = None
    names: Mapping[int, str] = field(default_factory=dict)

    @property
    def heading(self) -> str:
        return f"{files.printable(self.name)}: {self.result.dtype} {'×'.join(map(str, self.result.shape)) or 'scalar'}"

    def lines(self, top: int) -> list[str]:
        if not self.values.size:
            return [self.heading]
        if nans := np.isnan(self.values).sum():
            return [f"{self.heading}, of which {nans} are NaN"]
        return [f"{self.heading}, from {self.values.min():.4g} to {self.values.max():.4g}"]

    def record(self, top: int) -> dict[str, Any]:
        return {"name": self.name, "dtype": str(self.result.dtype), "shape": self.result.shape} | self._findings(top)

    def _findings(self, top: int) -> dict[str, Any]:
        low, high = (self.values.min(), self.values.max()) if self.values.size else (math.nan, math.nan)
        return {"min": _number(low), "max": _number(high), "nans": int(np.isnan(self.values).sum())}

    def _line(self, index: int, figure: str) -> str:
        return f"{index:>6}  {figure:>9}  {self.names.get(index, '')}".rstrip()

    def _class(self, index: int) -> dict[str, Any]:
        return {"class": index, "label": self.names.get(index) or None}


class Scores(Output):
    """A row for each item of the batch, with a score for each class."""

    def lines(self, top: int) -> list[str]:
        lines, rows = [self.heading], self.values
        for place, row in enumerate(rows):
            if len(lines) > _MOST_LINES:
                return [*lines, f"  and {len(rows) - place} more rows, which --output saves"]
            lines += [f"  row {place}"] * (len(rows) > 1)
            lines += [self._line(index, f"{row[index]:.4f}") for index in _best(row, top)]
        return lines

    def _findings(self, top: int) -> dict[str, Any]:
        return {"top": [[self._class(i) | {"score": _number(row[i])} for i in _best(row, top)] for row in self.values]}


class Indices(Output):
    """Each value is a class, as in a segmenter's map."""

    def _shares(self, top: int) -> list[tuple[int, float]]:
        found, counts = np.unique(self.values, return_counts=True)
        return [(int(found[place]), float(counts[place] / self.values.size)) for place in _best(counts, top)]

    def lines(self, top: int) -> list[str]:
        return [self.heading, *(self._line(index, f"{share:.1%}") for index, share in self._shares(top))]

    def _findings(self, top: int) -> dict[str, Any]:
        return {"classes": [self._class(index) | {"share": share} for index, share in self._shares(top)]}


@dataclass
class Detections:
    """What a detector found."""

    boxes: Sequence[Box]
    threshold: float
    classes: int | None
    are_pixels: bool  # they are fractions if the model's input is no image
    names: Mapping[int, str] = field(default_factory=dict)

    def lines(self) -> list[str]:
        lines = [f"boxes with a score of at least {self.threshold:g}: {len(self.boxes)}"]
        if self.boxes:
            lines.append(f"{'class':>6}  {'score':>9}{'left':>8}{'top':>8}{'right':>8}{'bottom':>8}")
        for label, score, *edges in self.boxes:
            places = "".join(f" {edge:7.{1 if self.are_pixels else 3}f}" for edge in edges)
            lines.append(f"{label:>6}  {score:9.4f}{places}  {self.names.get(label, '')}".rstrip())
        return lines

    def records(self) -> list[dict[str, Any]]:
        return [
            {"class": label, "label": self.names.get(label) or None, "score": score, "box": edges}
            for label, score, *edges in self.boxes
        ]


def dequantized(port: TensorInfo, result: HostArray) -> HostArray:
    """Return real numbers in float64, and integers that stand for themselves as they are."""
    if result.dtype.kind != "f" and not port.quantization:
        return result
    real = result.astype(np.float64) + 0.0  # which has no negative zero
    return (real - port.quantization.zero_point) * port.quantization.scale if port.quantization else real


def interpret(port: TensorInfo, result: HostArray, batch: int, arg_max_classes: int | None) -> Output:
    values = dequantized(port, result)
    if not result.size:
        return Output(port.name, result, values)
    if arg_max_classes or values.dtype.kind != "f":
        return Indices(port.name, result, result, arg_max_classes)
    # A first axis that is not the batch counts something else, such as a detector's anchors.
    rows, *sizes = values.shape if values.ndim > 1 or values.shape == (batch,) else (1, *values.shape)
    if rows in (1, batch) and sum(size > 1 for size in sizes) <= 1 and not np.isnan(values).any():
        return Scores(port.name, result, values.reshape(rows, -1), values.size // rows)
    return Output(port.name, result, values)


def printable(names: Mapping[int, str]) -> dict[int, str]:
    return {index: files.printable(" ".join(name.split()), _LONGEST_NAME) for index, name in names.items()}


def _number(value: Any) -> float | None:
    """JSON has neither NaN nor infinity."""
    return float(value) if math.isfinite(value) else None


def _best(scores: HostArray, count: int) -> list[int]:
    return list(np.argsort(-scores, kind="stable")[:count].tolist())
