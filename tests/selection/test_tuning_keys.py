"""The key under which a tuning result is stored, which must tell problems apart and never change its spelling."""

import json
import math
import typing
from dataclasses import fields, is_dataclass, replace
from itertools import product

import pytest

from depthwise import Activation
from depthwise.problem.fused import Activate, NormGradient, ScaleShift
from depthwise.problem.layer import Access, Axis, Problem, Scaling
from depthwise.runtimes import Device
from depthwise.selection import entries

DEVICE = Device("cuda", 0, "a GPU", ("float32",), True)
PLAIN = Problem("NHWC", "float32", 8, 1, Axis(9, 9), Axis(None, None), "float32", "taps")
SCALING = Scaling(0, 0, -128, 127, "narrow")
# For every field of Problem and of the records inside it, a value that PLAIN and SCALING do not have.
OTHER_VALUES = {
    Problem: {
        "layout": "NCHW",
        "dtype": "float16",
        "channels": 12,
        "multiplier": 2,
        "rows": Axis(5, 4),
        "cols": Axis(7, 6),
        "depth": Axis(3, 2),
        "is_lone": True,
        "weight_dtype": "bfloat16",
        "weight_order": "channels",
        "bias_dtype": "float64",
        "epilogue": (Activate(Activation("clamp", lower=-math.inf, upper=6)),),
        "prologue": (ScaleShift(), Activate(Activation("leaky_relu"))),
        "access": Access(wide=True),
        "fan_in": 3,
        "is_flipped": True,
        "may_round_weights": True,
        "computes": "weight_gradient",
        "scaling": SCALING,
        "sums_halves": True,
        "planned_as": "Mali-G78",
        "grad_prologue": (NormGradient(Activation("relu")),),
    },
    Axis: {"size": 20, "outputs": 21, "taps": 3, "stride": 2, "dilation": 4, "pad": -1, "spread": 5, "typical": 41},
    Access: {"x_pitch": 24, "y_pitch": 32, "alignment": 4, "weight_alignment": 8, "wide": True, "image_alignment": 8},
    Scaling: {
        "input_zero": 1,
        "output_zero": 2,
        "lower": 0,
        "upper": 6,
        "method": "wide",
        "has_large_ratio": True,
        "has_lookup": True,
    },
}


def key_of(problem):
    return entries.key(problem, DEVICE)["problem"]


def records_in(annotation):
    """Yield every dataclass that a value of this type may hold, at any depth."""
    inner = typing.get_args(annotation)
    if is_dataclass(annotation):
        yield annotation
        hints = typing.get_type_hints(annotation)
        inner = [hints[field.name] for field in fields(annotation)]
    for each in inner:
        yield from records_in(each)


def changed(record, name):
    """Return a copy of the record in which one field has its other value."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record) | {name: OTHER_VALUES[type(record)][name]})
    return copy


def test_every_field_is_accounted_for():
    """If this fails, spell the new field in selection/entries.py, omitted at its default, and list it above."""
    found = {record: {field.name for field in fields(record)} for record in records_in(Problem)}
    assert found == {record: set(values) for record, values in OTHER_VALUES.items()}


@pytest.mark.parametrize("name", OTHER_VALUES[Problem])
def test_each_field_of_a_problem_changes_the_key(name):
    assert key_of(changed(PLAIN, name)) != key_of(PLAIN)


@pytest.mark.parametrize("place", ["depth", "rows", "cols", "access"])
def test_each_field_of_an_inner_record_changes_the_key(place):
    record = getattr(PLAIN, place)
    for name in OTHER_VALUES[type(record)].keys() - {"image_alignment"}:
        assert key_of(replace(PLAIN, **{place: changed(record, name)})) != key_of(PLAIN), name


def test_size_generic_layers_keep_the_keys_of_format_1():
    """It has no alignment of images, and no typical size under 11."""
    small, least = (replace(PLAIN, cols=Axis(None, None, typical=typical)) for typical in (6, 11))
    assert key_of(replace(small, access=Access(image_alignment=8))) == key_of(least)
    assert key_of(least)["cols"]["typical"] == 11


def test_each_chain_of_fused_operations_has_a_key_of_its_own():
    ops = [ScaleShift(), *(Activate(Activation("leaky_relu", slope=slope)) for slope in (0.1, 0.5))]
    chains = [(), *product(ops), *product(ops, ops)]
    problems = [replace(PLAIN, prologue=before, epilogue=after) for before, after in product(chains, chains)]
    assert len({json.dumps(key_of(problem)) for problem in problems}) == len(problems)


def test_how_sums_are_scaled_is_no_part_of_the_key():
    scalings = [SCALING, *(changed(SCALING, name) for name in OTHER_VALUES[Scaling])]
    assert all(key_of(replace(PLAIN, scaling=each)) == key_of(PLAIN) | {"scaling": {}} for each in scalings)


def test_defaults_are_left_out():
    assert json.dumps(entries.key(PLAIN, DEVICE)) == (
        '{"device": {"backend": "cuda", "name": "a GPU"}, "problem": {"layout": "NHWC", "dtype": "float32", '
        '"channels": 8, "multiplier": 1, "rows": {"size": 9, "outputs": 9}, "cols": {"size": null, "outputs": null}, '
        '"weight_dtype": "float32", "weight_order": "taps"}}'
    )


def test_every_name_of_format_1():
    inner = {"rows": Axis(**OTHER_VALUES[Axis]), "access": Access(**OTHER_VALUES[Access])}
    # Keys are found by a hash of their text, in which 6.0 is not 6 and true is not 1.
    assert json.dumps(key_of(Problem(**OTHER_VALUES[Problem] | inner))) == (
        '{"layout": "NCHW", "dtype": "float16", "channels": 12, "multiplier": 2, "rows": {"size": 20, "outputs": 21, '
        '"taps": 3, "stride": 2, "dilation": 4, "pad": -1, "spread": 5, "typical": 41}, "cols": {"size": 7, '
        '"outputs": 6}, "weight_dtype": "bfloat16", "weight_order": "channels", "bias_dtype": "float64", '
        '"activation": {"name": "clamp", "lower": "-inf", "upper": 6.0}, '
        """"prologue": ["ScaleShift()", "Activation('leaky_relu', slope=0.01)"], """
        '"access": {"x_pitch": 24, "y_pitch": 32, '
        '"alignment": 4, "weight_alignment": 8, "wide": true}, "fan_in": 3, "is_flipped": true, '
        '"may_round_weights": true, "is_weight_gradient": true, "scaling": {}, "sums_halves": true, '
        """"planned_as": "Mali-G78", "grad_prologue": ["NormGradient(activation=Activation('relu'))"], """
        '"depth": {"size": 3, "outputs": 2}, "is_lone": true}'
    )
    assert key_of(replace(PLAIN, computes="both_gradients")) == key_of(PLAIN) | {"has_both_gradients": True}
