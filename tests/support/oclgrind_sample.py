"""Runs OpenCL kernels on Oclgrind's simulated device. Usage: oclgrind_sample.py KIND [SEED]

schedules   one kernel of each schedule in each job
layer       a random layer, with every kernel that the tuner may pick and that reads no image
images      two kernels that read images; or with a seed, all that the tuner may pick for a random layer
network     each of a network's operators, on random shapes
"""

import itertools
import os
import random
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import sweeps
import trials
from cases import Case
from graph_cases import DTYPES, KINDS, GraphCase
from isolated_runs import run_isolated

import depthwise as dw
from depthwise import reference, runtimes
from depthwise.printers import opencl as printer
from depthwise.runtimes.opencl import runtime as opencl

# The simulator runs about a million instructions a second.
trials._MOST_PRODUCTS = 6000


def _without_images(device):
    runtime = runtimes.get(device)
    runtime.target = replace(runtime.target, largest_image=None)
    return runtime.target


def _run(layer, recipes):
    """Oclgrind's complaints name no kernel's options, so the first one ends the run."""
    log = Path(os.environ["OCLGRIND_LOG"])
    # With out=x, a staged input is read before a barrier and overwritten after it. The value that is stored
    # depends on the one that was read, which orders the two, but Oclgrind looks only for a fence.
    fenced = replace(printer._DIALECT, barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
    for recipe in recipes:
        with mock.patch.object(printer, "_DIALECT", fenced if layer.twist == "in_place" else printer._DIALECT):
            layer.run(recipe)
        assert not log.stat().st_size, f"{recipe.schedule} on {layer}: {log.read_text()[:2000]}"
    return len(recipes)


def layer(device, seed):
    _without_images(device)
    drawn = sweeps.layer(device, seed)
    return _run(drawn, drawn.contenders())


def schedules(device, seed):
    target, rng, count = _without_images(device), random.Random(seed), 0
    for job in ("forward", "input_gradient", "weight_gradient"):
        for name in trials.schedules(target, job):
            drawn = sweeps.layer_for(device, job, name, 200 * seed + 7 * count)
            count += _run(drawn, [rng.choice([each for each in drawn.contenders() if each.name == name])])
    rng, quant = np.random.default_rng(0), dw.Quant((0.5, 130), (0.002, 99), (0.5, 100))
    x, w = (rng.integers(0, 256, shape, np.uint8) for shape in ((1, 6, 6, 6), (3, 3, 6)))
    for layout in ("NHWC", "NCHW"):
        result = dw.conv2d(x, w, layout=layout, weight_layout="HWC", quant=quant, device=device)
        np.testing.assert_array_equal(result, reference.quantized_conv2d(x, w, None, quant, layout=layout))
    return count + 2


def volumes(device, seed):
    # The other twists need larger volumes than the simulator has time for.
    trials.TWISTS = dict.fromkeys(sweeps.JOBS, ("plain", "other_weight_order", "channel_slice", "unaligned"))
    target, rng, count = _without_images(device), random.Random(seed), 0
    for job in ("forward", "input_gradient", "weight_gradient"):
        for name in trials.schedules(target, job, is_volume=True):
            drawn = sweeps.layer_for(device, job, name, 200 * seed + 7 * count, is_volume=True)
            count += _run(drawn, [rng.choice([each for each in drawn.contenders() if each.name == name])])
    return count


def _reads_image(recipe):
    return any(value for option, value in recipe.schedule.options if option.endswith("_image"))


def images(device, seed=None):
    if seed is not None:
        layers = (sweeps.layer(device, each) for each in itertools.count(200 * seed))
        drawn = next(each for each in layers if any(map(_reads_image, each.contenders())))
        return _run(drawn, list(filter(_reads_image, drawn.contenders())))
    case, both = Case((5, 6), batch=1), dw.Schedule("registers", weight_image=1, input_image=1)
    runs = ((case, {"schedule": both}), (replace(case, dtype="float16"), {"plan_as": "Mali-G78"}))
    for each, options in runs:
        operands = each.operands()
        each.check(each.plan(*operands, device=device, **options)(operands[0]), each.expected(*operands))
    return len(runs)


def network(device, seed):
    _without_images(device)
    log = Path(os.environ["OCLGRIND_LOG"])
    for kind in KINDS:
        case = GraphCase(kind, DTYPES[seed % len(DTYPES)], seed)
        case.check(*run_isolated(case.graph, case.inputs, device))
        assert not log.stat().st_size, f"{kind} {seed}: {log.read_text()[:2000]}"
    return len(KINDS)


if __name__ == "__main__":
    # Oclgrind keeps a freed buffer's record of what was written, and gives it to the next one, whatever its size.
    kept, plain_init = [], opencl._Buffer.__init__
    opencl._Buffer.__init__ = lambda self, buffer: (kept.append(buffer), plain_init(self, buffer))[1]
    simulator = next(str(each) for each in dw.devices() if "Oclgrind" in each.description)
    run = {"schedules": schedules, "volumes": volumes, "layer": layer, "images": images, "network": network}[
        sys.argv[1]
    ]
    print(run(simulator, *map(int, sys.argv[2:])), "kernels ran")
