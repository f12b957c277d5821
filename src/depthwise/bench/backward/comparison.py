"""Turns the times of our passes and of PyTorch's into a measurement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from depthwise.bench import peers
from depthwise.bench.records import BOTH, FORWARD, INPUT_GRADIENT, PASSES, WEIGHT_GRADIENT, Measurement, PeerTime

Timed = TypeVar("Timed")


def compare(
    checked: Measurement,
    own: Mapping[str, Timed],
    ways: Mapping[str, Mapping[str, Timed]],
    interleaved: Callable[[Sequence[Timed]], list[float]],
) -> Measurement:
    """Time all in turns. `ways` has PyTorch's passes for each way to run it, by its note; the fastest counts."""
    contenders = [own, *ways.values()]
    seconds = iter(interleaved([timed for passes in contenders for timed in passes.values()]))
    ours, *theirs = [{name: next(seconds) for name in passes} for passes in contenders]
    backward = ours.pop(BOTH)
    measured = replace(checked, seconds=backward, passes=ours)
    if not ways:
        return measured
    peer_backward, note = min(
        (min(times[BOTH], times[INPUT_GRADIENT] + times[WEIGHT_GRADIENT]), note)
        for times, note in zip(theirs, ways, strict=True)
    )
    fastest = theirs[list(ways).index(note)]
    passes = {name: fastest[name] for name in PASSES} | {FORWARD: min(times[FORWARD] for times in theirs)}
    return replace(measured, peers={peers.PYTORCH: PeerTime(peer_backward, backward, note, passes)}, absent={})
