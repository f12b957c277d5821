"""Reads the public test data as cases. Without the data, each table is empty and its tests skip."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from cases import Case, same_padding

import depthwise as dw

FOLDER = os.environ.get("DEPTHWISE_TEST_DATA")
needed = pytest.mark.skipif(not FOLDER, reason="DEPTHWISE_TEST_DATA does not name the folder of public test data")


def rows(name):
    return dict(enumerate(json.loads(Path(FOLDER, f"{name}.json").read_text()))) if FOLDER else {}


def _case(row, **fields):
    stride, dilation = tuple(row["stride"]), tuple(row["dilation"])
    size, taps = (row["h"], row["w"]), (row["kh"], row["kw"])
    return Case(size, row["c"], taps, row["n"], stride=stride, dilation=dilation, **fields)


def acl_case(row, layout="NHWC"):
    padding = (tuple(row["pad"][:2]), tuple(row["pad"][2:]))
    multiplier = row.get("depth_multiplier", 1)
    return _case(row, multiplier=multiplier, padding=padding, ceil_mode=row["rounding"] == "ceil", layout=layout)


def awkward_case(row):
    if row["padding"] == "same":
        padding = same_padding((row["h"], row["w"]), (row["kh"], row["kw"]), row["stride"], row["dilation"])
    else:
        sides = (0, 0) if row["padding"] == "valid" else row["padding"]
        padding = tuple(tuple(side) if isinstance(side, list) else (side, side) for side in sides)
    return _case(row, multiplier=row["multiplier"], padding=padding, layout=row["layout"], dtype=row["dtype"])


def float_vectors():
    return {row["name"]: row for row in rows("vectors").values() if "float" in row["arrays"]["input"]["dtype"]}


def quantized_vectors():
    return {row["name"]: row for row in rows("vectors").values() if row["arrays"]["input"]["dtype"] == "int8"}


def vector_case(row):
    """The case, the file's arrays, and its weights as (KH, KW, C·M)."""
    with np.load(Path(FOLDER, "vectors.npz")) as archive:
        arrays = {role: archive[entry["key"]] for role, entry in row["arrays"].items()}
    w = arrays["weights"].transpose([row["weight_layout"].index(axis) for axis in "hwio"])[:, :, 0]
    pads, clamp = row["pads_tlbr"], row.get("clamp")
    case = Case(
        taps=w.shape[:2],
        stride=tuple(row["strides"]),
        dilation=tuple(row["dilations"]),
        padding=(tuple(pads[::2]), tuple(pads[1::2])),
        layout=row["input_layout"].upper(),
        dtype=arrays["input"].dtype.name,
        activation=dw.Activation("clamp", lower=clamp[0], upper=clamp[1]) if clamp else None,
    )
    return case, arrays, w
