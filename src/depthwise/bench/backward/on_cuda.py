"""Check and time a training step's passes on CUDA beside PyTorch's, all replayed from CUDA graphs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from depthwise.bench import peers
from depthwise.bench.backward.comparison import compare
from depthwise.bench.backward.step import Pass, Results, Step
from depthwise.bench.cuda_graphs import Replay, capturable, capture, interleaved
from depthwise.bench.on_device import rotation_length
from depthwise.bench.peers import pytorch, pytorch_backward
from depthwise.bench.records import Measurement
from depthwise.bench.workload import Workload


def measure(workload: Workload) -> Measurement:
    step, settings = Step.of(workload), workload.settings
    with capturable(settings.device):
        passes = step.own_passes(partial(pytorch.to_tensor, device=settings.device))
        own, results = _capture_passes(step, passes, step.own_view)
        checked = Measurement(step.compile(), step.error_ratio(results))
        if not checked.correct:
            return checked

        ways: dict[str, dict[str, Replay]] = {}
        if settings.peers:
            try:
                ways = pytorch_backward.each_way(step, _capture_pytorch)
            except peers.UnavailableError as error:
                checked = replace(checked, absent={peers.PYTORCH: str(error)})
        ways = {f"{note}; cudnn.benchmark": replays for note, replays in ways.items()}
        return compare(checked, own, ways, partial(interleaved, rounds=settings.rounds))


def _capture_pytorch(step: Step) -> tuple[dict[str, Replay], Results]:
    passes = pytorch_backward.passes(step, step.workload.settings.device)
    return _capture_passes(step, passes, partial(pytorch.logical_view, workload=step.workload))


def _capture_passes(
    step: Step, passes: Mapping[str, Pass], view: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[dict[str, Replay], Results]:
    rotation = [(view(x), view(grad)) for x, grad in _rotation(step)]
    # Were the outputs dropped, they would all be written to one block, which stays in the cache.
    outputs: dict[tuple[str, int], Sequence[torch.Tensor]] = {}

    def launch(name: str, turn: int) -> None:
        outputs.pop((name, turn), None)
        outputs[name, turn] = passes[name](*rotation[turn])

    replays = {name: capture(partial(launch, name), len(rotation)) for name in passes}
    # Checking a replay, not an eager call, shows that the graph holds the work.
    for name, replay in replays.items():
        for output in outputs[name, 0]:
            output.fill_(math.nan)
        replay.graph.replay()
    return replays, step.results({name: outputs[name, 0] for name in passes}, pytorch_backward.fetch)


def _rotation(step: Step) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs of x and a gradient, made on the device. The first repeats the probes, and the others are random."""
    settings, sides = step.workload.settings, []
    generator = torch.Generator(settings.device).manual_seed(0)
    for values in step.probes():
        probes = pytorch.to_tensor(values, settings.device)
        shape = (settings.batch, *probes.shape[1:])
        batches = [probes.new_empty(shape).normal_(generator=generator) for _ in range(rotation_length(step.workload))]
        batches[0][:-1], batches[0][-1] = probes[0], probes[-1]
        sides.append(batches)
    return list(zip(sides[0], sides[1], strict=True))
