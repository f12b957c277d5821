"""PyTorch's passes of a training step: the operators that its autograd calls, without autograd's own cost."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from depthwise.bench.backward.step import Pass, Results, Step
from depthwise.bench.host_timing import Timed
from depthwise.bench.peers import UnavailableError, first_line, pytorch
from depthwise.bench.records import BOTH, FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
from depthwise.dtypes import HostArray

Ready = TypeVar("Ready")


def passes(step: Step, device: str) -> dict[str, Pass]:
    workload, layer = step.workload, step.workload.layer
    convolve, weights = pytorch.convolution(workload, device), pytorch.weight_tensor(workload, device)
    has_bias, padding = workload.bias is not None, [pads[0] for pads in layer.padding]
    bias_sizes = [layer.out_channels] if has_bias else None
    fixed = (weights, bias_sizes, layer.stride, padding, layer.dilation, False, [0] * len(padding), layer.channels)
    backward = torch.ops.aten.convolution_backward.default

    def gradients(*wanted: bool) -> Pass:
        # Some back ends also return gradients that were not asked for.
        places = [place for place, is_wanted in enumerate(wanted) if is_wanted]

        def call(x: torch.Tensor, grad: torch.Tensor) -> list[torch.Tensor]:
            results = backward(grad, x, *fixed, wanted)
            return [results[place] for place in places]

        return call

    return {
        FORWARD: lambda x, grad: (convolve(x),),
        INPUT_GRADIENT: gradients(True, False, False),
        WEIGHT_GRADIENT: gradients(False, True, has_bias),
        BOTH: gradients(True, True, has_bias),
    }


def each_way(step: Step, prepare: Callable[[Step], tuple[Ready, Results]]) -> dict[str, Ready]:
    """What `prepare` makes of each form of the layer that PyTorch gets right, by a note on that form."""
    ways, reason = {}, "its result differs from the reference"
    # Which way up a 1-D layer lies can change PyTorch's time severalfold.
    for given in (step, step.as_column()) if step.workload.layer.is_1d else (step,):
        workload = pytorch.adapt(given.workload)
        adapted = given if workload is given.workload else Step(workload, given.grads)
        try:
            ready, results = prepare(adapted)
        except RuntimeError as error:
            reason = first_line(error)
            continue
        if adapted.roughly_matches(results, "NCHW"):
            ways[pytorch.note(workload)] = ready
    if not ways:
        raise UnavailableError(reason)
    return ways


def on_cpu(step: Step, threads: int) -> dict[str, dict[str, Timed]]:
    context = partial(pytorch.inference, threads)

    def prepare(adapted: Step) -> tuple[dict[str, Timed], Results]:
        x, grad = (pytorch.logical_view(pytorch.to_tensor(each, "cpu"), adapted.workload) for each in adapted.batches())
        calls = {name: partial(call, x, grad) for name, call in passes(adapted, "cpu").items()}
        with context():
            results = adapted.results({name: call() for name, call in calls.items()}, fetch)
        return {name: Timed(call, context) for name, call in calls.items()}, results

    return each_way(step, prepare)


def fetch(tensor: torch.Tensor) -> HostArray:
    return tensor.cpu().double().numpy()
