"""Kernel times on CUDA: calls on PyTorch's tensors, captured in graphs that are replayed in turn."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

# A graph has enough calls to hide the cost of its own launch, unless they would take longer than this.
_FEWEST_CALLS = 24
_GRAPH_SECONDS = 0.008
# A slower call gains too little from the cache to need a whole rotation.
_SLOW_CALL_SECONDS = 0.0005
# Graphs of one very slow call get fewer rounds.
_TIMING_SECONDS = 0.1
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    calls: int
    estimated_seconds: float
    # The graph holds bare addresses; this keeps their tensors and the plan alive.
    launch: Callable[[int], object]


@contextmanager
def capturable(device: str) -> Iterator[None]:
    """Work on a stream that can be captured, with cuDNN free to find its best kernels."""
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)), _cudnn_benchmark():
        yield


def capture(launch: Callable[[int], object], buffers: int) -> Replay:
    # The first call compiles, or lets cuDNN choose, and neither may happen during a capture.
    launch(0)
    start = _mark()
    launch(0)
    end = _mark()
    end.synchronize()
    call_seconds = max(_seconds_between(start, end), 1e-6)

    whole_rotations = math.ceil(_FEWEST_CALLS / buffers) * buffers
    fewest = buffers if call_seconds < _SLOW_CALL_SECONDS else 1
    calls = max(fewest, min(whole_rotations, int(_GRAPH_SECONDS / call_seconds)))
    graph = torch.cuda.CUDAGraph()
    # Relaxed, since the garbage collector may free an earlier layer's memory at any moment.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="relaxed"):
        for call in range(calls):
            launch(call % buffers)
    return Replay(graph, calls, calls * call_seconds, launch)


def interleaved(replays: Sequence[Replay], rounds: int) -> list[float]:
    """Each graph's median seconds a call. All are queued at once, so the device never waits for the host."""
    affordable = int(_TIMING_SECONDS / sum(replay.estimated_seconds for replay in replays))
    turns = list(replays) * min(rounds, max(affordable, _FEWEST_ROUNDS))
    # The device has idled during the check: this round wakes it, and lets the host get ahead.
    for replay in replays:
        replay.graph.replay()
    marks = [_mark()]
    for replay in turns:
        replay.graph.replay()
        marks.append(_mark())
    marks[-1].synchronize()
    times = [_seconds_between(*span) / turn.calls for turn, span in zip(turns, pairwise(marks), strict=True)]
    return [statistics.median(times[place :: len(replays)]) for place in range(len(replays))]


@cache
def _stream(device: str) -> torch.cuda.Stream:
    """The default stream cannot be captured, so all work goes to this one."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


def _seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    return float(start.elapsed_time(end)) / 1e3


@contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
