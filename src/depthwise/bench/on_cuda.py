"""Check and time a workload on CUDA beside PyTorch: both on its tensors, both replayed from CUDA graphs."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import torch

from depthwise.bench import peers
from depthwise.bench.on_device import rotation_length
from depthwise.bench.peers import pytorch
from depthwise.bench.peers.common import require_match
from depthwise.bench.records import Measurement, PeerTime
from depthwise.bench.workload import Workload

# A graph has enough calls to hide the cost of its own launch, unless they would take longer than this.
_FEWEST_CALLS = 24
_GRAPH_SECONDS = 0.008
# A slower call gains too little from the cache to need a whole rotation.
_SLOW_CALL_SECONDS = 0.0005
# Graphs of one very slow call get fewer rounds.
_TIMING_SECONDS = 0.1
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class _Replay:
    graph: torch.cuda.CUDAGraph
    calls: int
    estimated_seconds: float
    # The graph holds bare addresses; this keeps their tensors and the plan alive.
    launch: Callable[[int], object]


def is_usable() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def measure(workload: Workload) -> Measurement:
    settings = workload.settings
    stream = _stream(settings.device)
    with torch.cuda.device(settings.device), torch.cuda.stream(stream), _cudnn_benchmark():
        images = _random_batches(workload)
        inputs = [batch.view(workload.own_shape()) for batch in images]
        plan = workload.plan(inputs[0])
        outputs = [x.new_empty(plan.output_shape) for x in inputs]
        own = _capture(lambda turn: plan(inputs[turn], out=outputs[turn]), len(inputs))
        # Checking a replay, not an eager call, shows that the graph holds the work.
        outputs[0].fill_(math.nan)
        own.graph.replay()
        error_ratio = workload.error_ratio(pytorch.probe_outputs(outputs[0], workload))
        checked = Measurement(str(plan.schedule), error_ratio)
        if not checked.correct:
            return checked

        absent = {}
        if settings.peers:
            try:
                peer, note = _capture_pytorch(workload, images)
            except (peers.UnavailableError, RuntimeError) as error:
                absent[peers.PYTORCH] = peers.first_line(error)
            else:
                seconds, peer_seconds = _interleaved([own, peer], settings.rounds)
                return replace(checked, seconds=seconds, peers={peers.PYTORCH: PeerTime(peer_seconds, seconds, note)})
        return replace(checked, seconds=_interleaved([own], settings.rounds)[0], absent=absent)


def _capture_pytorch(workload: Workload, images: Sequence[torch.Tensor]) -> tuple[_Replay, str]:
    adapted = pytorch.adapt(workload)
    if adapted.layer.size != workload.layer.size:
        images = _random_batches(adapted)
    inputs = [pytorch.logical_view(batch, adapted) for batch in images]
    convolve = pytorch.convolution(adapted, adapted.settings.device)
    # Were its outputs dropped, PyTorch would write them all to one block, which stays in the cache.
    outputs: dict[int, torch.Tensor] = {}

    def launch(turn: int) -> None:
        outputs.pop(turn, None)
        outputs[turn] = convolve(inputs[turn])

    replay = _capture(launch, len(inputs))
    replay.graph.replay()
    require_match(adapted, pytorch.probe_outputs(outputs[0], adapted), "NCHW")
    return replay, f"{pytorch.note(adapted)}; cudnn.benchmark"


def _random_batches(workload: Workload) -> list[torch.Tensor]:
    """The rotation's inputs, made on the device. The first holds the probes."""
    settings = workload.settings
    probes = pytorch.to_tensor(workload.probes_in(settings.layout), settings.device)
    shape = (settings.batch, *probes.shape[1:])
    generator = torch.Generator(settings.device).manual_seed(0)
    batches = [probes.new_empty(shape).normal_(generator=generator) for _ in range(rotation_length(workload))]
    batches[0][0], batches[0][-1] = probes[0], probes[-1]
    return batches


def _capture(launch: Callable[[int], object], buffers: int) -> _Replay:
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
    return _Replay(graph, calls, calls * call_seconds, launch)


def _interleaved(replays: Sequence[_Replay], rounds: int) -> list[float]:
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
