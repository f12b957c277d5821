"""PyTorch, on tensors whose memory has the benchmark's layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from depthwise.bench.host_timing import Timed
from depthwise.bench.peers import Contender, UnavailableError
from depthwise.bench.peers.common import clamp_bounds, require_match
from depthwise.bench.workload import Workload
from depthwise.dtypes import HostArray


def prepare(workload: Workload, threads: int) -> Contender:
    workload = adapt(workload)
    x = logical_view(to_tensor(workload.images(workload.settings.layout), "cpu"), workload)
    call = partial(convolution(workload, "cpu"), x)
    with inference(threads):
        require_match(workload, probe_outputs(call(), workload), "NCHW")
    return Contender(Timed(call, partial(inference, threads)), allocates=True, note=note(workload))


def adapt(workload: Workload) -> Workload:
    """PyTorch pads both sides of an axis alike."""
    if workload.quant:
        raise UnavailableError("it is not compared on 8-bit layers")
    return workload.with_padding_among(tuple((max(pads), max(pads)) for pads in workload.layer.padding))


def note(workload: Workload) -> str:
    memory_format = "channels_last" if workload.settings.layout == "NHWC" else "contiguous"
    return "; ".join((f"{torch.__version__}, {memory_format}", *workload.changes))


def convolution(workload: Workload, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """1-D layers use conv2d too: conv1d does the same inside, but cannot keep channels last."""
    layer = workload.layer
    weights = weight_tensor(workload, device)
    bias = None if workload.bias is None else to_tensor(workload.bias, device)
    stride, dilation, groups = layer.stride, layer.dilation, layer.channels
    padding, function = [pads[0] for pads in layer.padding], torch.conv3d if layer.is_3d else torch.conv2d
    bounds = clamp_bounds(layer.activation)

    def convolve(x: torch.Tensor) -> torch.Tensor:
        y = function(x, weights, bias, stride, padding, dilation, groups)
        return y if bounds is None else y.clamp_(*bounds)

    return convolve


def weight_tensor(workload: Workload, device: str) -> torch.Tensor:
    weights = to_tensor(workload.channels_first_weights, device)
    channels_last = torch.channels_last_3d if workload.layer.is_3d else torch.channels_last
    return weights.to(memory_format=channels_last) if workload.settings.layout == "NHWC" else weights


def logical_view(images: torch.Tensor, workload: Workload) -> torch.Tensor:
    """PyTorch's axes always begin with the batch and the channels, whatever their order in memory."""
    return images.movedim(-1, 1) if workload.settings.layout == "NHWC" else images


def to_tensor(array: HostArray, device: str) -> torch.Tensor:
    """A copy in PyTorch's own, aligned memory. It goes by way of integers, as NumPy's bfloat16 is foreign."""
    bits = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(device, copy=True)


def probe_outputs(y: torch.Tensor, workload: Workload) -> HostArray:
    return np.stack([y[place].cpu().double().numpy() for place in workload.probe_places])


@contextmanager
def inference(threads: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(previous)
