"""Check and time a training step's passes on the library's own device arrays, by the runtime's kernel timer."""

import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import depthwise as dw
from depthwise import runtimes
from depthwise.bench.backward.comparison import compare
from depthwise.bench.backward.step import Pass, Step
from depthwise.bench.on_device import rotation_length
from depthwise.bench.records import Measurement
from depthwise.bench.workload import Workload


def error_ratio(step: Step) -> float:
    place = partial(dw.to_device, device=step.workload.settings.device)
    x, grad = (place(step.own_view(each)) for each in step.batches())
    outputs = {name: [each.numpy() for each in call(x, grad)] for name, call in step.own_passes(place).items()}
    return step.error_ratio(step.results(outputs, np.asarray))


def measure(workload: Workload) -> Measurement:
    step, settings = Step.of(workload), workload.settings
    runtime, place = runtimes.get(settings.device), partial(dw.to_device, device=settings.device)
    assert isinstance(runtime, runtimes.DeviceRuntime)
    checked = Measurement(step.compile(), error_ratio(step))
    if not checked.correct:
        return checked

    batches = [step.own_view(each) for each in step.batches()]
    rotation = [
        [place(each) for each in batches] for _ in range(rotation_length(workload) if runtime.device.is_gpu else 2)
    ]

    def median_seconds(call: Pass) -> float:
        # Were the outputs dropped, they would all be written to one block, which stays in the cache.
        outputs: dict[int, Sequence[Any]] = {}

        def launch(turn: int) -> None:
            outputs.pop(turn, None)
            outputs[turn] = call(*rotation[turn])

        calls = [partial(launch, turn) for turn in range(len(rotation))]
        runtime.time(calls)
        return statistics.median(runtime.time(calls) for _ in range(settings.rounds))

    return compare(checked, step.own_passes(place), {}, lambda passes: [median_seconds(call) for call in passes])
