"""The stored form of tuning results. Every later version must read what this one writes: see docs/tuning.md."""

import json
import math
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias

from depthwise.activation import Activation
from depthwise.errors import ArgumentError
from depthwise.kernels import Schedule, all_recipes
from depthwise.problem.layer import Problem, Scaling
from depthwise.runtimes import Device
from depthwise.selection.efforts import LEVELS, Effort

Json: TypeAlias = dict[str, Any]

FORMAT, VERSION = "depthwise-tuning", 1
# How an 8-bit layer's sums are scaled follows from its weights' values, and hardly changes which schedule is fastest.
_NO_PART_OF_KEY = {"Scaling": tuple(field.name for field in fields(Scaling))}


class NewerFormatError(ArgumentError):
    """A later version wrote the document."""


class Result(NamedTuple):
    """What tuning found for one problem on one device."""

    problem: Problem
    effort: Effort
    schedule: Schedule
    best_us: float
    default_us: float
    batch: int  # at which those were measured
    candidates: int  # that were timed
    was_stored: bool = False

    @property
    def gain(self) -> float:
        return self.default_us / self.best_us


def _named(value: Any) -> Any:
    """Fields that have their defaults are left out, so that a new one leaves older keys as they are."""
    if isinstance(value, Activation):
        return {"name": value.name} | {
            key: each if math.isfinite(each) else str(each) for key, each in value.parameters
        }
    if not is_dataclass(value):
        return value
    return {
        field.name: _named(getattr(value, field.name))
        for field in fields(value)
        if field.name not in _NO_PART_OF_KEY.get(type(value).__name__, ())
        and (field.default is MISSING or getattr(value, field.name) != field.default)
    }


def key(problem: Problem, device: Device) -> Json:
    return {"device": {"backend": device.backend, "name": device.description}, "problem": _named(problem)}


def key_of(entry: Json) -> Json:
    """Of an entry that is understood. Many JSON tools rewrite 6.0 as 6, which would change the key's hash."""
    problem = entry["problem"]
    if isinstance(activation := problem.get("activation"), dict):
        whole = {name: float(each) for name, each in activation.items() if type(each) is int and abs(each) < 1e308}
        problem = problem | {"activation": activation | whole}
    return {"device": entry["device"], "problem": problem}


def entry(result: Result, device: Device) -> Json:
    return key(result.problem, device) | {
        "effort": result.effort.name,
        "budget": result.effort.seconds,
        "schedule": {"name": result.schedule.name, "options": dict(result.schedule.options)},
        "best_us": result.best_us,
        "default_us": result.default_us,
        "batch": result.batch,
        "candidates": result.candidates,
    }


def _is_positive(value: Any, limit: float = 1e18) -> bool:
    return type(value) in (int, float) and 0 < value < limit


def is_understood(entry: Any) -> bool:
    """Whether it has the fields of this version, with their types."""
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
                effort in LEVELS
                and _is_positive(entry.get("budget"), math.inf)
                and all(_is_positive(entry.get(name)) for name in ("best_us", "default_us"))
                and all(type(value) is int and name not in ("name", "self") for name, value in options.items())
            )
    return False


def has_known_schedule(entry: Any) -> bool:
    """Whether it is understood, and this release has a schedule with its name and options."""
    return is_understood(entry) and any(
        kind.name == entry["schedule"]["name"] and set(entry["schedule"]["options"]) <= set(kind.option_names())
        for kind in all_recipes()
    )


def result(entry: Json, problem: Problem) -> Result:
    """Of an entry that is understood."""
    schedule = Schedule(entry["schedule"]["name"], **entry["schedule"]["options"])
    figures = (entry[name] for name in ("best_us", "default_us", "batch", "candidates"))
    return Result(problem, Effort(entry["effort"], entry["budget"]), schedule, *figures)._replace(was_stored=True)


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
