"""What a model's file says about the meaning of its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from depthwise.cli.detectors import Detector
from depthwise.cli.labels import Labels
from depthwise.graph.formats import files

_DETR_SIZES = "orig_target_sizes"
_DETR_OUTPUTS = ("boxes", "labels", "scores")


@dataclass
class Notes:
    # The mean and the standard deviation for each input that has them, by its position.
    normalisations: dict[int, tuple[tuple[float, ...], tuple[float, ...]]] = field(default_factory=dict)
    # The names of the classes for each output that has them, by its position.
    labels: dict[int, Labels] = field(default_factory=dict)
    detector: Detector | None = None
    is_damaged: bool = False


def read(path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Notes:
    """Return the notes of a file that has been loaded, and whose inputs and outputs have these names."""
    with files.opened(path, str(path)) as (file, _):
        content = file.read()
    if content[4:8] == files.TFLITE_IDENTIFIER:
        from depthwise.cli import tflite_metadata

        return tflite_metadata.read(content)
    if _DETR_SIZES not in inputs or not set(_DETR_OUTPUTS) <= set(outputs):
        return Notes()
    # These names mark the exports of RT-DETR and its descendants, such as D-FINE and DEIM.
    boxes, labels, scores = map(outputs.index, _DETR_OUTPUTS)
    classes = _detr_classes(content)
    return Notes(detector=Detector(boxes, labels, scores, classes=classes, size_input=inputs.index(_DETR_SIZES)))


def _detr_classes(content: bytes) -> int | None:
    """Its labels are `index % classes`, or `index - index // classes * classes`."""
    import onnx

    graph = onnx.load_model_from_string(content).graph
    producers = {name: node for node in graph.node for name in node.output}
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}

    def second_operand(name: str | None, operator: str) -> Any:
        node = producers.get(name)
        return node.input[1] if node and node.op_type == operator and len(node.input) == 2 else None

    found = constants.get(second_operand("labels", "Mod") or second_operand(second_operand("labels", "Sub"), "Mul"))
    if (
        found is None
        or found.data_type != onnx.TensorProto.INT64
        or found.data_location
        or any(n != 1 for n in found.dims)
    ):
        return None
    return max(int(onnx.numpy_helper.to_array(found).item()), 0) or None
