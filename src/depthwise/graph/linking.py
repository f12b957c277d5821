"""Compiles a task's kernel and puts its constants on the device, so that only the tensors' addresses are missing."""

import functools
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from depthwise.arrays import Tensor
from depthwise.dtypes import HostArray
from depthwise.engine import operations, pieces, prepared
from depthwise.errors import ArgumentError
from depthwise.graph.lowering.tasks import DepthwiseTask, Inside, Operand, Task
from depthwise.graph.passes.memory import reserved_bytes
from depthwise.graph.values import Value
from depthwise.runtimes import Runtime
from depthwise.runtimes.base import Address, Job, Launch, Replayer, Stream
from depthwise.target import GpuTarget


class Step(NamedTuple):
    # A job that lacks its addresses, or for a layer that takes several launches a function of the stream and them.
    kernel: Job | Launch
    # Each a place in a computed tensor, or in a constant on the device.
    operands: Sequence[tuple[Value | Tensor, int]]
    description: str


def place_constant(data: HostArray, runtime: Runtime) -> Tensor:
    padded = np.zeros(reserved_bytes(data.size, data.itemsize), np.uint8)
    padded[: data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
    return prepared.placed(padded, runtime)


def _located(operand: Operand, runtime: Runtime, is_whole: bool) -> tuple[Value | Tensor, int]:
    found, nbytes = operand if isinstance(operand, Inside) else (operand, 0)
    if is_whole and not isinstance(found, Tensor):
        pieces.check_size("one of its tensors", found.nbytes, runtime.target, "use a smaller batch, or another device")
    data = found.data if isinstance(found, Value) else found
    if isinstance(data, np.ndarray):
        return place_constant(data, runtime), nbytes
    assert not isinstance(found, np.ndarray)
    return found, nbytes


def link(task: Task | DepthwiseTask, runtime: Runtime) -> Step:
    operands = [_located(each, runtime, isinstance(task, Task)) for each in task.operands]
    if isinstance(task, DepthwiseTask):
        kernel, sizes, _ = task
        return Step(kernel.job(sizes) or kernel.bind(sizes), operands, f"depthwise {kernel.recipe.name}")
    operation, count, _ = task
    most = runtime.target.loop_turns if isinstance(runtime.target, GpuTarget) else None
    if most and operation.loop_turns > most:
        raise ArgumentError(f"its loops take {operation.loop_turns} turns, and this device allows {most}; use another")
    job = Job(operations.program(operation, runtime), operation.work(count), [count], operation.cycles(count), ())
    return Step(job, operands, operation.name)


def sequence(steps: Sequence[Step], runtime: Runtime, locate: Callable[[Value], Address]) -> Replayer:
    def addresses(step: Step) -> list[Address]:
        starts = ((locate(each) if isinstance(each, Value) else each.address, skip) for each, skip in step.operands)
        return [runtime.advance(*start) for start in starts]

    parts: list[Replayer] = []
    for are_jobs, run in groupby(steps, lambda step: isinstance(step.kernel, Job)):
        jobs = []
        for step in run:
            if isinstance(step.kernel, Job):
                jobs.append(step.kernel._replace(addresses=addresses(step)))
            else:
                parts.append(functools.partial(_launch, step.kernel, addresses(step)))
        if are_jobs:
            parts.append(runtime.sequence(jobs))
    return parts[0] if len(parts) == 1 else lambda stream: [part(stream) for part in parts]


def _launch(launch: Launch, addresses: list[Address], stream: Stream) -> None:
    launch(stream, *addresses)
