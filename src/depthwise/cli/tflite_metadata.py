"""Reads a TFLite file's normalisation, labels and boxes, from its metadata and its detection post-processing.

The metadata is a flatbuffer of the schema "M001", whose label files lie in a zip archive at the end of the model.
"""

import io
import math
import struct
import zipfile
import zlib
from dataclasses import replace
from typing import Any, Literal

import tflite
from flatbuffers import flexbuffers

from depthwise.cli.detectors import Detector
from depthwise.cli.labels import Labels, Listed
from depthwise.cli.model_notes import Notes
from depthwise.graph.formats.tflite_container import DAMAGE

_LARGEST_LABEL_FILE = 16 << 20
# The schema's fields, by table.
_SUBGRAPHS = 3
_INPUTS, _OUTPUTS = 2, 3
_NAME, _CONTENT, _PROCESS_UNITS, _FILES = 0, 3, 4, 6
_FILE_TYPE = 2
_BOX_INDEX, _BOX_TYPE, _BOX_COORDINATES = range(3)
# The values of its unions and enumerations.
_NORMALISATION, _THRESHOLD = 1, 3
_BOUNDING_BOX = 3
_AXIS_LABELS, _VALUE_LABELS = 2, 3
_BOX_FORMS: dict[int, Literal["edges", "corner", "centre"]] = {1: "edges", 2: "corner", 3: "centre"}


class _Table:
    """A flatbuffer's table, whose fields go by number."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._start = pointer + self._read("I", pointer)

    def _read(self, kind: str, position: int) -> Any:
        if position < 0:
            raise IndexError(position)
        return struct.unpack_from(f"<{kind}", self._data, position)[0]

    def _position(self, field: int) -> int | None:
        layout, slot = self._start - self._read("i", self._start), 4 + 2 * field
        offset = self._read("H", layout + slot) if slot < self._read("H", layout) else 0
        return self._start + offset if offset else None

    def _elements(self, field: int, size: int) -> range:
        if (position := self._position(field)) is None:
            return range(0)
        start = position + self._read("I", position) + 4
        if (stop := start + size * self._read("I", start - 4)) > len(self._data):
            raise IndexError(stop)
        return range(start, stop, size)

    def number(self, field: int, kind: str = "B") -> Any:
        return 0 if (position := self._position(field)) is None else self._read(kind, position)

    def numbers(self, field: int, kind: str) -> tuple[Any, ...]:
        return tuple(self._read(kind, position) for position in self._elements(field, struct.calcsize(kind)))

    def text(self, field: int) -> str:
        places = self._elements(field, 1)
        return self._data[places.start : places.stop].decode(errors="replace")

    def table(self, field: int) -> "_Table | None":
        return None if (position := self._position(field)) is None else _Table(self._data, position)

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self._data, position) for position in self._elements(field, 4)]

    def variant(self, kind: int) -> "_Table | None":
        """Return the value of the union that this table begins with, if it is of that kind."""
        return self.table(1) if self.number(0) == kind else None


def read(content: bytes) -> Notes:
    model, notes = tflite.Model.GetRootAs(content, 0), Notes()
    try:
        notes.detector = _post_processing(model)
        entries = map(model.Metadata, range(model.MetadataLength()))
        if entry := next((each for each in entries if each.Name() == b"TFLITE_METADATA"), None):
            _add_metadata(notes, model.Subgraphs(0), model.Buffers(entry.Buffer()).DataAsNumpy().tobytes(), content)
    except DAMAGE:
        return Notes(detector=notes.detector, is_damaged=True)
    return notes


def _post_processing(model: Any) -> Detector | None:
    """The operator's outputs are boxes as (top, left, bottom, right), classes from 0, scores and their number."""
    graph = model.Subgraphs(0)
    outputs = graph.OutputsAsNumpy().tolist()
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if model.OperatorCodes(operator.OpcodeIndex()).CustomCode() == b"TFLite_Detection_PostProcess":
            own = operator.OutputsAsNumpy().tolist()
            if len(own) == 4 and set(own) <= set(outputs):
                classes = flexbuffers.GetRoot(operator.CustomOptionsAsNumpy().tobytes()).AsMap["num_classes"].AsInt
                boxes, labels, scores, count = map(outputs.index, own)
                return Detector(boxes, labels, scores, count, classes, order=(1, 0, 3, 2))
    return None


def _add_metadata(notes: Notes, graph: Any, metadata: bytes, content: bytes) -> None:
    if metadata[4:8] != b"M001":
        raise ValueError("another schema")
    subgraphs = _Table(metadata, 0).tables(_SUBGRAPHS)
    inputs, outputs = (subgraphs[0].tables(field) if subgraphs else [] for field in (_INPUTS, _OUTPUTS))
    if len(inputs) not in (0, graph.InputsLength()) or len(outputs) not in (0, graph.OutputsLength()):
        raise ValueError("it describes another model")
    for index, tensor in enumerate(inputs):
        if options := _process_unit(tensor, _NORMALISATION):
            mean, std = notes.normalisations[index] = options.numbers(0, "f"), options.numbers(1, "f")
            if 0 in std or not all(map(math.isfinite, mean + std)):
                raise ValueError("no pixel can be normalised so")
    notes.detector = detector = notes.detector or _described_detector(outputs)
    for index, tensor in enumerate(outputs):
        for file in tensor.tables(_FILES):
            if (kind := file.number(_FILE_TYPE)) in (_AXIS_LABELS, _VALUE_LABELS):
                # Converters reorder a detector's outputs and leave its metadata behind.
                owner = detector.labels if detector and kind == _VALUE_LABELS else index
                if labels := _labels(content, file.text(_NAME)):
                    notes.labels[owner] = labels
                break
        if notes.detector and (options := _process_unit(tensor, _THRESHOLD)):
            notes.detector = replace(notes.detector, threshold=options.number(0, "f"))


def _process_unit(tensor: _Table, kind: int) -> _Table | None:
    return next(filter(None, (unit.variant(kind) for unit in tensor.tables(_PROCESS_UNITS))), None)


def _described_detector(outputs: list[_Table]) -> Detector | None:
    """The names are those that TensorFlow's metadata writer gives, and that its own object detector goes by."""
    places = {tensor.text(_NAME): index for index, tensor in enumerate(outputs)}
    if not {"location", "category", "score"} <= places.keys():
        return None
    content = outputs[places["location"]].table(_CONTENT)
    if not (box := content and content.variant(_BOUNDING_BOX)):
        return None
    order, form = box.numbers(_BOX_INDEX, "I") or (0, 1, 2, 3), _BOX_FORMS.get(box.number(_BOX_TYPE))
    if sorted(order) != [0, 1, 2, 3] or form is None:
        return None
    boxes, labels, scores, count = (
        places["location"],
        places["category"],
        places["score"],
        places.get("number of detections"),
    )
    return Detector(boxes, labels, scores, count, None, order, form, is_in_pixels=bool(box.number(_BOX_COORDINATES)))


def _labels(content: bytes, name: str) -> Labels | None:
    """Each line is a class. Tools that rewrite a model often drop the archive, and the classes then have no names."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(name) as file:
            text = file.read(_LARGEST_LABEL_FILE)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError):
        return None
    lines = io.StringIO(text.decode("utf-8-sig", errors="replace"), newline=None).read().rstrip().split("\n")
    return Listed(lines) if len(text) < _LARGEST_LABEL_FILE else None
