"""Finds the fields of a flatbuffer table that nothing has read, whether or not the installed schema has them."""

import struct
from typing import Any

from flatbuffers.number_types import Int32Flags, SOffsetTFlags, VOffsetTFlags
from flatbuffers.table import Table

from depthwise.graph.formats.files import check_count

# A vtable starts with its own size and its table's, and then has two bytes for each field.
_HEADER_BYTES, _FIELD_BYTES = 4, 2
_MOST = 256
# How many fields of each table are understood: each is read, or cannot change the result of an operator that runs.
_UNDERSTOOD = {
    "Model": 10,  # external buffers matter only to a tensor that names one
    "SubGraph": 6,
    "OperatorCode": 4,
    "Operator": 14,
    "Tensor": 11,
    "QuantizationParameters": 7,
    "Buffer": 3,
    "SparsityParameters": 3,
}


def _present(table: Any) -> list[int]:
    """The numbers of the fields that are stored. Writers leave out those that have their default."""
    vtable = table.Pos - table.Get(SOffsetTFlags, table.Pos)
    count = check_count("fields in a table", (table.Get(VOffsetTFlags, vtable) - _HEADER_BYTES) // _FIELD_BYTES, _MOST)
    places = struct.unpack_from(f"<{count}H", table.Bytes, vtable + _HEADER_BYTES)
    return [field for field, place in enumerate(places) if place]


def unknown_field(*objects: Any) -> str:
    """Names the first field beyond the understood ones in any of the schema's objects, or is empty."""
    for each in filter(None, objects):
        kind = type(each).__name__
        if later := [field for field in _present(each._tab) if field >= _UNDERSTOOD[kind]]:
            return f"the unknown field {later[0]} of the {kind} table"
    return ""


def integer(schema_object: Any, field: int) -> int:
    """A 32-bit field, for which the installed schema has no accessor that serves."""
    return int(schema_object._tab.GetSlot(_HEADER_BYTES + _FIELD_BYTES * field, 0, Int32Flags))


def only_integers(table: Any, count: int) -> list[int] | None:
    """The first fields of a table that the installed schema lacks, or None if it has any later ones."""
    if table is None or max(_present(table), default=0) >= count:
        return None
    return [int(table.GetSlot(_HEADER_BYTES + _FIELD_BYTES * field, 0, Int32Flags)) for field in range(count)]


class WatchedTable(Table):  # type: ignore[misc]
    """Notes each field that the schema's accessors look up."""

    def __init__(self, table: Any) -> None:
        super().__init__(table.Bytes, table.Pos)
        self.unread = _present(table)

    def Offset(self, place: int) -> int:
        self.unread = [field for field in self.unread if _HEADER_BYTES + _FIELD_BYTES * field != place]
        return int(super().Offset(place))

    def read_by(self, schema_class: Any) -> Any:
        schema_object = schema_class()
        schema_object._tab = self
        return schema_object
