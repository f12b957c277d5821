"""Gives launches PyTorch's allocator, and its current CUDA stream or its own CPU threads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from depthwise import errors, runtimes
from depthwise.arrays.pytorch import cuda_stream
from depthwise.runtimes.base import Runner, Stream
from depthwise.runtimes.cpu import teams
from depthwise.torch.geometry import Sizes


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    """Caught by code that expects either library's error."""


class Form(NamedTuple):
    """What it takes to allocate a tensor."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    # An operator cannot return None, so it has an empty tensor for an absent result. No kernel is given that.
    is_written: bool = True


def absent(dtype: torch.dtype) -> Form:
    return Form((0,), (1,), dtype, is_written=False)


def runtime_of(device: torch.device, name: str) -> runtimes.Runtime:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise errors.ArgumentError(f"{name} is on {device}; move it to the CPU or an NVIDIA GPU")
    return runtimes.get(f"cuda:{device.index}" if device.type == "cuda" else "cpu")


def _cpu_team() -> Stream:
    return teams.team(torch.get_num_threads(), torch._C.__file__)


def stream_source(device: torch.device) -> Callable[[], Stream]:
    """Return a function that gives the device's stream at the time of a launch."""
    return functools.partial(cuda_stream, device.index) if device.type == "cuda" else _cpu_team


@functools.cache
def _allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    def public(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # The form that Inductor's code calls skips the dispatcher, but knows only the current device.
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", public)
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return quick
    index, current = device.index, torch._C._cuda_getDevice
    return lambda shape, strides, dtype: (quick if current() == index else public)(shape, strides, dtype)


def _reraise(error: RuntimeError) -> NoReturn:
    if isinstance(error, errors.Error) or ("memory" not in str(error) and "alloc" not in str(error)):
        raise error
    raise OutOfMemoryError(f"there is no memory for a result: {error}") from error


def allocate(device: torch.device, form: Form) -> torch.Tensor:
    try:
        return _allocator(device)(*form[:3])
    except RuntimeError as error:
        _reraise(error)


class Hazard(NamedTuple):
    """Two arguments, by index, whose memory may overlap if the first's address less the second's is in `near`."""

    first: int
    second: int
    near: range
    instead: Callable[..., Any]  # it then makes the call


class Launch:
    """A call that only allocates its results and runs a runner, so that native code can repeat it.

    The runner takes the addresses of the arguments with the indices in `inputs`, then those of the results that are
    written, and then that of any workspace. A call returns a lone result as it is, and any others as a tuple.
    """

    def __init__(self, runner: Runner, device: torch.device, inputs: Sequence[int], results: Sequence[Form]) -> None:
        self.runner, self.device, self.inputs, self.results = runner, device, inputs, results
        workspace = [Form((runner.workspace_bytes,), (1,), torch.uint8)] if runner.workspace_bytes else []
        self.allocations = [*results, *workspace]
        self.hazard: Hazard | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self.hazard:
            first, second, near, instead = self.hazard
            if arguments[first].data_ptr() - arguments[second].data_ptr() in near:
                return instead(*arguments)
        made = [allocate(self.device, form) for form in self.allocations]
        addresses = [arguments[index].data_ptr() for index in self.inputs]
        addresses += [each.data_ptr() for each, form in zip(made, self.allocations, strict=True) if form.is_written]
        self.runner.run(stream_source(self.device)(), *addresses)
        return made[0] if len(self.results) == 1 else tuple(made[: len(self.results)])


def after_copies(launch: Launch, copies: Mapping[int, Form]) -> Callable[..., Any]:
    """Return a function that first copies the arguments with these indices, to tensors of these forms."""

    def call(*arguments: Any) -> Any:
        held = list(arguments)
        for index, form in copies.items():
            held[index] = allocate(launch.device, form).copy_(held[index])
        return launch(*held)

    return call if copies else launch
