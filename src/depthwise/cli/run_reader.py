"""Gives a model's results their meaning, from its file's notes and the user's labels."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from depthwise.cli import labels as label_kinds
from depthwise.cli import masks, run_report, terminal
from depthwise.cli.labels import Labels, Listed
from depthwise.cli.model_notes import Notes
from depthwise.cli.run_inputs import Inputs
from depthwise.cli.run_report import Detections, Indices, Output
from depthwise.dtypes import HostArray
from depthwise.errors import ArgumentError
from depthwise.graph import formats
from depthwise.graph.model import Model
from depthwise.graph.passes.constants import fold_constants
from depthwise.problem.arguments import Shape

_KEEP_INDICES = ("cast", "reshape", "transpose", "slice", "expand")


class Findings(NamedTuple):
    """What one call of the model gave."""

    outputs: dict[int, Output]  # by position, without those that the detections come from
    detections: Detections | None
    mask: masks.Mask | None

    def lines(self, top: int) -> list[str]:
        boxes = self.detections.lines() if self.detections else []
        return [*boxes, *(line for output in self.outputs.values() for line in output.lines(top))]

    def record(self, top: int) -> dict[str, Any]:
        boxes = {"detections": self.detections.records()} if self.detections else {}
        return boxes | {"outputs": [output.record(top) for output in self.outputs.values()]}


class Reader:
    """`given` is the file of `--labels` with its contents, which replace the model's own labels."""

    def __init__(
        self, path: Path, model: Model, notes: Notes, given: tuple[Path, Labels] | None, threshold: float | None
    ) -> None:
        self._path, self._model, self._notes, self._given, self._threshold = path, model, notes, given, threshold
        # A folder's images share these.
        self._note, self._arg_max_classes = functools.cache(terminal.note), functools.cache(self._find_arg_max_classes)

    def read(self, inputs: Inputs, results: Sequence[HostArray]) -> Findings:
        ports, first = self._model.outputs, inputs.arrays[0]
        values = list(map(run_report.dequantized, ports, results))
        detections, detector = self._detections(inputs, values), self._notes.detector
        # Only labels need these counts, and finding them reads the file again.
        has_labels = (self._given or self._notes.labels) and not (detector or self._model.handed_over)
        counts = self._arg_max_classes(tuple(each.shape for each in inputs.arrays)) if has_labels else {}
        outputs = {
            index: run_report.interpret(ports[index], result, len(first) if first.ndim > 1 else 1, counts.get(index))
            for index, result in enumerate(results)
            if not (detector and index in detector.outputs)
        }
        if detector and not detections:
            # A row of a detector's scores is for boxes, and must not pass for one of classes.
            outputs |= {i: Output(ports[i].name, results[i], values[i]) for i in detector.outputs if i is not None}
        mask = None
        if inputs.fitted_size and not detector:
            maps = [each.astype(np.int64) if index in counts else each for index, each in enumerate(values)]
            mask = masks.find(maps, inputs.fitted_size, inputs.is_planar, self._has_names)
        if mask and mask.scored and self._has_names(mask.output, mask.scored):
            outputs[mask.output] = Indices(ports[mask.output].name, results[mask.output], mask.classes, mask.scored)
        self._name({**outputs, detector.labels: detections} if detector and detections else outputs)
        return Findings(dict(sorted(outputs.items())), detections, mask)

    def _detections(self, inputs: Inputs, values: Sequence[HostArray]) -> Detections | None:
        if not (detector := self._notes.detector):
            return None
        fitted = inputs.fitted_size or (1, 1)
        units: Any = fitted if detector.is_in_pixels else 1
        if detector.size_input is not None:
            units = inputs.arrays[detector.size_input].ravel()[:2].clip(1)
        threshold = detector.threshold if self._threshold is None else self._threshold
        boxes = detector.decode(values, np.divide(inputs.image.size if inputs.image else fitted, units), threshold)
        return None if boxes is None else Detections(boxes, threshold, detector.classes, bool(inputs.fitted_size))

    def _labels(self, output: int) -> Labels | None:
        return self._given[1] if self._given else self._notes.labels.get(output)

    def _has_names(self, output: int, classes: int) -> bool:
        with suppress(ArgumentError):
            return bool((labels := self._labels(output)) and labels.for_classes(classes))
        return False

    def _name(self, outputs: Mapping[int, Output | Detections]) -> None:
        """A model may have other outputs beside its classes, so the user's labels need fit only one."""
        misfits = []
        for index, output in outputs.items():
            labels, is_detector = self._labels(index), isinstance(output, Detections)
            try:
                if labels and output.classes:
                    fit = (
                        label_kinds.for_detector(labels, output.classes)
                        if is_detector
                        else labels.for_classes(output.classes)
                    )
                    output.names = run_report.printable(fit)
                elif is_detector and isinstance(labels, Listed) and not self._given:
                    # The metadata itself says that each value is a line's number.
                    output.names = run_report.printable(dict(enumerate(labels.names)))
            except ArgumentError as error:
                misfits.append(error)
        if any(output.names for output in outputs.values()):
            return
        if self._given and misfits:
            raise ArgumentError(f"{self._given[0]}: {misfits[0]}")
        if self._given:
            self._note(f"{self._given[0]} was not used, since no output is known to choose among a number of classes")
        elif misfits:
            self._note(f"the labels inside {self._path} were not used: {str(misfits[0]).partition(';')[0]}")

    def _find_arg_max_classes(self, shapes: tuple[Shape, ...]) -> dict[int, int]:
        """Return how many classes each output that comes from an arg max chose from."""
        graph, counts = fold_constants(formats.read(self._path), shapes), {}
        for node in graph.nodes:
            if node.operator == "arg_max":
                counts[node.output] = node.inputs[0].size // node.output.size
            elif node.operator in _KEEP_INDICES and node.inputs[0] in counts:
                counts[node.output] = counts[node.inputs[0]]
        outputs = graph.outputs[: len(graph.output_names)]  # a streaming model's states follow them
        return {index: counts[value] for index, value in enumerate(outputs) if value in counts}
