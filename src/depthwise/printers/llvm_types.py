"""Spells the IR's types and constants as LLVM assembly does."""

import struct

import numpy as np

from depthwise.ir import Const, Type

# 16-bit floats travel as integers, so that LLVM never calls its run-time library for them.
SCALARS = {
    "bool": "i1",
    "int8": "i8",
    "uint8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float16": "i16",
    "bfloat16": "i16",
    "float32": "float",
    "float64": "double",
}


def spell(type: Type, scalar: str | None = None) -> str:
    scalar = scalar or SCALARS[type.scalar]
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


def suffix(type: Type) -> str:
    scalar = {"float": "f32", "double": "f64"}.get(SCALARS[type.scalar], SCALARS[type.scalar])
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def spell_constant(value: Const) -> str:
    if value.type.is_float and not value.type.is_half:
        with np.errstate(over="ignore"):
            exact = float(np.dtype(value.type.scalar).type(value.value))
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = str(int(value.value))
    return text if value.type.lanes == 1 else spell_vector(SCALARS[value.type.scalar], [text] * value.type.lanes)


def spell_vector(scalar: str, items: list[str]) -> str:
    return "<" + ", ".join(f"{scalar} {item}" for item in items) + ">"
