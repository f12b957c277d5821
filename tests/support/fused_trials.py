"""Seeded random layers with fused operations, for a named schedule."""

import random
from dataclasses import replace

import numpy as np
import pytest
import trials
from direct_calls import Call, with_run_time_sizes

from depthwise import Activation
from depthwise.problem.fused import Activate, AddTensor, ScaleShift

# Each gives a prologue and an epilogue, from two activations.
CHAINS = {
    "norm": lambda first, second: ((ScaleShift(),), ()),
    "residual": lambda first, second: ((), (AddTensor(),)),
    "block": lambda first, second: ((ScaleShift(), first), (second, AddTensor())),
    "everything": lambda first, second: ((AddTensor(), ScaleShift(), first), (ScaleShift(), AddTensor(), second)),
}
TWISTS = ("plain", "not_finite", "channel_slice", "any_size", "64_bit_offsets", "long_filter", "wide_image")
# These are exact on the calls' coarse values, so that a kernel and NumPy round the same number to 16 bits.
_EXACT = (Activation("relu6"), Activation("leaky_relu", slope=0.25), Activation("linear", a=0.5, b=1))
_ANY = (*_EXACT, Activation("silu"))


def triples(target):
    """List each job with each of its schedules and chains. A weight gradient has no epilogue."""
    return [
        (job, name, chain)
        for job in trials.JOBS
        for name in trials.schedules(target, job)
        for chain in CHAINS
        if (job, chain) != ("weight_gradient", "residual")
    ]


def find(target, job, name, chain, twist, seed, dtypes=None, is_volume=False):
    """Return a call and one of the schedule's candidates for it. The twist is dropped if the schedule has none."""
    rng = random.Random(f"{job} {name} {chain} {twist} {seed}")
    for attempt in range(3000):
        twist = twist if attempt < 300 else "plain"
        case = trials.random_case(rng, twist, job, is_volume)
        if (dtypes and case.dtype not in dtypes) or not trials.offered(
            trials.layer_of(case, job).problem, target, name
        ):
            continue
        first = rng.choice(_EXACT if case.dtype.endswith("16") else _ANY)
        prologue, epilogue = CHAINS[chain](Activate(first), Activate(rng.choice(_ANY)))
        spare = rng.choice([1, 3, 8, 16]) if twist == "channel_slice" else 0
        call = Call(case, job, prologue, () if job == "weight_gradient" else epilogue, seed, spare)
        problem = with_run_time_sizes(call.problem) if twist == "any_size" else call.problem
        problem = replace(problem, access=replace(problem.access, wide=twist == "64_bit_offsets"))
        if recipes := trials.offered(problem, target, name):
            for each in problem.operands:
                if twist == "not_finite" and each.is_image:
                    values = call.arrays[each.name]
                    values.flat[[0, rng.randrange(values.size), -1]] = rng.sample([np.nan, np.inf, -np.inf], 3)
            return call, trials.cheapest(recipes) if seed % 2 else rng.choice(recipes)
    pytest.fail(f"schedule {name!r} took no {job} layer")
