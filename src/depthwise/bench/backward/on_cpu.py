"""Check and time a training step's passes on the CPU, beside PyTorch's."""

from dataclasses import replace
from functools import partial

import numpy as np

import depthwise as dw
from depthwise.bench import peers
from depthwise.bench.backward.comparison import compare
from depthwise.bench.backward.step import Step
from depthwise.bench.host_timing import Timed, interleaved
from depthwise.bench.records import Measurement
from depthwise.bench.workload import Workload


def measure(workload: Workload) -> Measurement:
    step, settings, threads = Step.of(workload), workload.settings, dw.get_num_threads()
    x, grad = map(step.own_view, step.batches())
    calls = {name: partial(call, x, grad) for name, call in step.own_passes(np.asarray).items()}
    results = step.results({name: call() for name, call in calls.items()}, np.asarray)
    checked = Measurement(step.compile(), step.error_ratio(results))
    if not checked.correct:
        return checked

    ways: dict[str, dict[str, Timed]] = {}
    if settings.peers:
        try:
            ways = peers.load("pytorch_backward").on_cpu(step, threads)
        except peers.UnavailableError as error:
            checked = replace(checked, absent={peers.PYTORCH: str(error)})
    own = {name: Timed(call) for name, call in calls.items()}
    return compare(checked, own, ways, partial(interleaved, rounds=settings.rounds, threads=threads))
