"""Adds metadata of the schema "M001" to a small TFLite model. A table is a dictionary from field numbers to values."""

import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

AXIS_LABELS, VALUE_LABELS = 2, 3


def _offset(builder, value):
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_offset(builder, each) for each in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {field: _offset(builder, each) for field, each in value.items() if not isinstance(each, int | float)}
    builder.StartObject(8)
    for field, each in value.items():
        slot = {int: builder.PrependUint8Slot, float: builder.PrependFloat32Slot}.get(type(each))
        slot(field, each, 0) if slot else builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
    return builder.EndObject()


def tensor(name="", mean=None, std=None, labels=None, box=None, threshold=None):
    """`labels` is the kind of labels.txt, and `box` is the order, the type and the kind of coordinates."""
    units = [{0: 1, 1: {0: np.float32(mean), 1: np.float32(std)}}] if mean else []
    units += [{0: 3, 1: {0: threshold}}] if threshold else []
    content = {3: {0: 3, 1: {0: np.uint32(box[0]), 1: box[1], 2: box[2]}}} if box else {}
    return {0: name, **content, 4: units, 6: [{0: "labels.txt", 2: labels}] if labels else []}


def save(net, folder, inputs, outputs, labels=None, damage=bytes):
    builder, buffer, entry = flatbuffers.Builder(), schema.BufferT(), schema.MetadataT()
    builder.Finish(_offset(builder, {3: [{2: inputs, 3: outputs}]}), file_identifier=b"M001")
    buffer.data = np.frombuffer(damage(builder.Output()), np.uint8)
    entry.name, entry.buffer = "TFLITE_METADATA", len(net.model.buffers)
    net.model.buffers.append(buffer)
    net.model.metadata = [entry]
    path = net.save(folder)
    if labels:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("labels.txt", labels)
    return path
