"""The stored form of tuning results. Every later version must read what this one writes: see docs/tuning.md."""

import json
import math
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from depthwise.activation import IDENTITY, Activation
from depthwise.errors import ArgumentError
from depthwise.kernels import Schedule, TunableRecipe, all_recipes
from depthwise.problem.fused import Chain, lone_activation
from depthwise.problem.layer import Access, Axis, Problem
from depthwise.runtimes import Device
from depthwise.selection.separate import Separate

Json: TypeAlias = dict[str, Any]

FORMAT, VERSION = "depthwise-tuning", 1
# From the least to the greatest.
EFFORTS = ("rapid", "normal", "exhaustive")


class NewerFormatError(ArgumentError):
    """A later version wrote the document."""


class Winner(NamedTuple):
    """The schedule that won one search, with the search's figures. It is an entry without its key."""

    effort: str
    budget: float
    schedule: Schedule
    best_us: float
    default_us: float
    batch: int  # at which those were measured
    candidates: int  # that were timed


def _unless_default(**values: tuple[Any, Any]) -> Json:
    """Keep each value that differs from the default beside it. So a new field leaves older keys as they are."""
    return {name: value for name, (value, default) in values.items() if value != default}


def _axis_key(axis: Axis) -> Json:
    return {"size": axis.size, "outputs": axis.outputs} | _unless_default(
        taps=(axis.taps, 1),
        stride=(axis.stride, 1),
        dilation=(axis.dilation, 1),
        pad=(axis.pad, 0),
        spread=(axis.spread, 1),
        typical=(max(axis.typical, 11), 1024),  # smaller planes share the results of these
    )


def _access_key(access: Access) -> Json:
    return _unless_default(
        x_pitch=(access.x_pitch, None),
        y_pitch=(access.y_pitch, None),
        alignment=(access.alignment, 16),
        weight_alignment=(access.weight_alignment, 16),
        wide=(access.wide, False),
    )


def _activation_key(activation: Activation) -> Json:
    # JSON has no infinite numbers.
    parameters = {name: each if math.isfinite(each) else str(each) for name, each in activation.parameters}
    return {"name": activation.name, **parameters}


def _chain_key(ops: Chain) -> list[str]:
    return [str(op) for op in ops]


def _problem_key(problem: Problem) -> Json:
    """Spell a problem as format 1 does. These names and defaults are stored in users' files, and never change."""
    lone = lone_activation(problem.epilogue)
    return {
        "layout": problem.layout,
        "dtype": problem.dtype,
        "channels": problem.channels,
        "multiplier": problem.multiplier,
        "rows": _axis_key(problem.rows),
        "cols": _axis_key(problem.cols),
        "weight_dtype": problem.weight_dtype,
        "weight_order": problem.weight_order,
    } | _unless_default(
        bias_dtype=(problem.bias_dtype, None),
        activation=(_activation_key(lone or IDENTITY), {"name": "identity"}),
        prologue=(_chain_key(problem.prologue), []),
        epilogue=([] if lone else _chain_key(problem.epilogue), []),
        access=(_access_key(problem.access), {}),
        fan_in=(problem.fan_in, 1),
        is_flipped=(problem.is_flipped, False),
        may_round_weights=(problem.may_round_weights, False),
        is_weight_gradient=(problem.computes == "weight_gradient", False),
        # How 8-bit sums are scaled follows from the weights' values, and hardly changes which schedule is fastest.
        scaling=({} if problem.scaling else None, None),
        sums_halves=(problem.sums_halves, False),
        planned_as=(problem.planned_as, None),
        has_both_gradients=(problem.computes == "both_gradients", False),
        grad_prologue=(_chain_key(problem.grad_prologue), []),
        depth=(_axis_key(problem.depth), {"size": 1, "outputs": 1}),
        is_lone=(problem.is_lone, False),
    )


def key(problem: Problem, device: Device) -> Json:
    """Return the part of an entry by which it is found."""
    return {"device": {"backend": device.backend, "name": device.description}, "problem": _problem_key(problem)}


def key_of(entry: Json) -> Json:
    """Return an understood entry's key. Many JSON tools rewrite 6.0 as 6, which would change the key's hash."""
    problem = entry["problem"]
    if isinstance(activation := problem.get("activation"), dict):
        whole = {name: float(each) for name, each in activation.items() if type(each) is int and abs(each) < 1e308}
        problem = problem | {"activation": activation | whole}
    return {"device": entry["device"], "problem": problem}


def entry(problem: Problem, device: Device, winner: Winner) -> Json:
    return key(problem, device) | {
        "effort": winner.effort,
        "budget": winner.budget,
        "schedule": {"name": winner.schedule.name, "options": dict(winner.schedule.options)},
        "best_us": winner.best_us,
        "default_us": winner.default_us,
        "batch": winner.batch,
        "candidates": winner.candidates,
    }


def _is_positive(value: Any, limit: float = 1e18) -> bool:
    return type(value) in (int, float) and 0 < value < limit


def is_understood(entry: Any) -> bool:
    """Say whether it has the fields of this version, with their types."""
    match entry:
        case {
            "device": {"backend": str(), "name": str()},
            "problem": dict(),
            "effort": str(effort),
            "schedule": {"name": str(), "options": dict(options)},
            "batch": int(),
            "candidates": int(),
        }:
            return (
                effort in EFFORTS
                and _is_positive(entry.get("budget"), math.inf)
                and all(_is_positive(entry.get(name)) for name in ("best_us", "default_us"))
                and all(type(value) is int and name not in ("name", "self") for name, value in options.items())
            )
    return False


def has_known_schedule(entry: Any) -> bool:
    """Say whether it is understood, and this release has a schedule with its name and options."""
    return is_understood(entry) and any(
        kind.name == entry["schedule"]["name"] and set(entry["schedule"]["options"]) <= set(kind.option_names())
        for kind in chain[type[TunableRecipe[Any]]]([Separate], all_recipes())
    )


def winner_of(entry: Json) -> Winner:
    """Read an entry that is understood."""
    schedule = Schedule(entry["schedule"]["name"], **entry["schedule"]["options"])
    figures = (entry[name] for name in ("best_us", "default_us", "batch", "candidates"))
    return Winner(entry["effort"], entry["budget"], schedule, *figures)


def document(entries: list[Any]) -> Json:
    return {"format": FORMAT, "version": VERSION, "entries": entries}


def dump(document: Json) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def parse(data: bytes, name: str) -> Json:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{name} is not JSON ({error}); give a file from `depthwise cache export`") from None
    match found:
        case {"format": "depthwise-tuning", "version": int(version)} if version > VERSION:
            raise NewerFormatError(f"{name} has version {version}, and this release reads {VERSION}; upgrade depthwise")
        case {"format": "depthwise-tuning", "version": 1, "entries": list()}:
            return dict(found)
    raise ArgumentError(f"{name} holds no tuning results; give a file from `depthwise cache export`")
