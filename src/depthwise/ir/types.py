"""Defines the types of values. Each has a kind of scalar and a number of lanes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Scalar: TypeAlias = Literal[
    "bool", "int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]

_BYTES: dict[Scalar, int] = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}


@dataclass(frozen=True, slots=True)
class Type:
    scalar: Scalar
    lanes: int = 1

    @property
    def itemsize(self) -> int:
        return _BYTES[self.scalar]

    @property
    def nbytes(self) -> int:
        return self.itemsize * self.lanes

    @property
    def is_float(self) -> bool:
        return "float" in self.scalar

    @property
    def is_half(self) -> bool:
        """Say whether this is a 16-bit float. Those are for storage only, so cast them before any arithmetic."""
        return self.scalar in ("float16", "bfloat16")

    def with_lanes(self, lanes: int) -> "Type":
        return Type(self.scalar, lanes)

    def with_scalar(self, scalar: Scalar) -> "Type":
        return Type(scalar, self.lanes)


BOOL = Type("bool")
INT32 = Type("int32")
INT64 = Type("int64")
