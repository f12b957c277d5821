"""Turns the outputs of a detector whose conventions are known into boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from depthwise.dtypes import HostArray


class Box(NamedTuple):
    """One detection. Its edges are in the image's pixels."""

    label: int
    score: float
    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Detector:
    """Which of a model's outputs are boxes, classes and scores, and how to read them."""

    boxes: int
    labels: int
    scores: int
    count: int | None = None  # the output that says how many rows are filled
    # How many classes there are, if that is known.
    classes: int | None = None
    # Where a row of `boxes` has its x, its y, and then its right and bottom edges or its width and height.
    order: Sequence[int] = (0, 1, 2, 3)
    form: Literal["edges", "corner", "centre"] = "edges"
    is_in_pixels: bool = False  # of the input; otherwise they are fractions of it
    # The input that is given the image's width and height, by which the model multiplies its boxes.
    size_input: int | None = None
    threshold: float = 0.5

    @property
    def outputs(self) -> set[int | None]:
        return {self.boxes, self.labels, self.scores, self.count}

    def decode(self, results: Sequence[HostArray], scale: HostArray, threshold: float) -> list[Box] | None:
        """Return the best boxes first, times a width and a height; or None if the results are not one image's."""
        boxes, labels, scores = results[self.boxes], results[self.labels], results[self.scores]
        count = np.array(scores.size) if self.count is None else results[self.count]
        if not (labels.shape == scores.shape == (1, scores.size) and boxes.shape == (1, scores.size, 4)):
            return None
        if count.size != 1 or not 0 <= count.item() <= scores.size:
            return None
        boxes, labels, scores = (each[0, : int(count.item())] for each in (boxes, labels, scores))
        if not (np.isfinite(labels).all() and np.array_equal(labels, np.rint(labels))):
            return None
        first, second = np.split(boxes[:, self.order].astype(np.float64), 2, axis=1)
        start = first - second / 2 if self.form == "centre" else first
        edges = np.hstack([start * scale, (second if self.form == "edges" else start + second) * scale])
        kept = (scores >= threshold) & np.isfinite(scores) & np.isfinite(edges).all(axis=1)
        best = [row for row in np.argsort(-scores.astype(np.float64), kind="stable") if kept[row]]
        return [Box(int(labels[row]), float(scores[row]), *edges[row].tolist()) for row in best]
