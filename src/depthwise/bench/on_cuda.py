"""Check and time a workload on CUDA beside PyTorch: both on its tensors, both replayed from CUDA graphs."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from depthwise import dtypes
from depthwise.bench import peers
from depthwise.bench.cuda_graphs import Replay, capturable, capture, interleaved
from depthwise.bench.on_device import rotation_length
from depthwise.bench.peers import pytorch
from depthwise.bench.peers.common import require_match
from depthwise.bench.records import Measurement, PeerTime
from depthwise.bench.workload import Workload


def is_usable() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def measure(workload: Workload) -> Measurement:
    settings = workload.settings
    with capturable(settings.device):
        images = _random_batches(workload)
        inputs = [batch.view(workload.own_shape()) for batch in images]
        plan = workload.plan(inputs[0])
        outputs = [x.new_empty(plan.output_shape) for x in inputs]
        own = capture(lambda turn: plan(inputs[turn], out=outputs[turn]), len(inputs))
        # Checking a replay, not an eager call, shows that the graph holds the work.
        outputs[0].fill_(workload.blank)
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
                seconds, peer_seconds = interleaved([own, peer], settings.rounds)
                return replace(checked, seconds=seconds, peers={peers.PYTORCH: PeerTime(peer_seconds, seconds, note)})
        return replace(checked, seconds=interleaved([own], settings.rounds)[0], absent=absent)


def _capture_pytorch(workload: Workload, images: Sequence[torch.Tensor]) -> tuple[Replay, str]:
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

    replay = capture(launch, len(inputs))
    replay.graph.replay()
    require_match(adapted, pytorch.probe_outputs(outputs[0], adapted), "NCHW")
    return replay, f"{pytorch.note(adapted)}; cudnn.benchmark"


def _random_batches(workload: Workload) -> list[torch.Tensor]:
    """The rotation's inputs, made on the device. The first holds the probes."""
    settings = workload.settings
    probes = pytorch.to_tensor(workload.probes_in(settings.layout), settings.device)
    shape = (settings.batch, *probes.shape[1:])
    generator = torch.Generator(settings.device).manual_seed(0)
    batches = [probes.new_empty(shape) for _ in range(rotation_length(workload))]
    for batch in batches:
        if workload.quant:
            least, greatest = dtypes.limits(settings.dtype)
            batch.random_(least, greatest + 1, generator=generator)
        else:
            batch.normal_(generator=generator)
    batches[0][0], batches[0][-1] = probes[0], probes[-1]
    return batches
