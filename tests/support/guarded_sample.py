"""Runs CPU kernels between guard pages, and names each before it runs. Usage: guarded_sample.py KIND FIRST STOP

For each seed from FIRST up to STOP, KIND runs:
  layers      a random layer, with every kernel that the tuner may pick and a few that only a user would
  schedules   one kernel of each schedule in each job
  volumes     as schedules, on 3-D layers
  fused       one kernel of each float schedule in each job, with every fused operation on both sides
  compound    one kernel of each schedule for y with its statistics, and for both gradients
  causal      a random causal convolution, forward and backward, and an update of its state
"""

import faulthandler
import random
import sys
from collections import Counter

import compound_calls
import fused_trials
import guarded_cpu
import sweeps
import trials
from guarded import ENDS

from depthwise.runtimes.native import jit

counts = Counter()


def _processor(seed):
    """Half are this one."""
    others = guarded_cpu.processors()[1:]
    return random.Random(seed).choice(["host"] * len(others) + others)


def _can_run(recipe):
    """8-bit arithmetic as wide as another processor's vectors needs instructions that this one lacks."""
    return not recipe.problem.scaling or recipe.target.integer_bytes <= jit.host_target().integer_bytes


def _run(processor, find_layer, choose, rng, guards_scratch=True):
    with guarded_cpu.installed(processor, guards_scratch) as cpu:
        layer = find_layer()
        calls = [layer, *layer.resized(rng, 3)]
        for recipe in choose(list(filter(_can_run, layer.contenders()))):
            for call in calls:
                for end in ENDS:
                    print(f"{processor}, {end} guarded, {guards_scratch=}: {recipe.schedule} on {call}", flush=True)
                    cpu.guard(end)
                    call.run(recipe, end)
            counts.update({"kernels": 1, "calls": len(calls) * len(ENDS), f"{layer.job} {recipe.name}": 1})


def layers(seed):
    rng, processor = random.Random(seed), _processor(seed)

    def find():
        return sweeps.layer("cpu", seed)

    _run(processor, find, lambda recipes: [*recipes, *filter(_can_run, sweeps.strangers(recipes, rng, 4))], rng)
    _run(processor, find, lambda recipes: [recipes[0], *sweeps.one_of_each(recipes[1:], rng)], rng, False)
    counts.update(["problems", processor])


def schedules(seed, is_volume=False):
    rng = random.Random(seed)
    pairs = [
        (job, name) for job in sweeps.JOBS for name in trials.schedules(trials.TARGETS["cpu"], job, "plain", is_volume)
    ]
    for turn, (job, name) in enumerate(pairs):
        processor = "host" if job == "quantized" else _processor(seed * len(pairs) + turn)
        _run(
            processor,
            lambda job=job, name=name, turn=turn: sweeps.layer_for("cpu", job, name, 7 * turn + 200 * seed, is_volume),
            lambda recipes, name=name: sweeps.one_of_each([each for each in recipes if each.name == name], rng),
            rng,
        )
        counts.update(["problems", processor])


def volumes(seed):
    schedules(seed, is_volume=True)


def fused(seed):
    triples = [each for each in fused_trials.triples(trials.TARGETS["cpu"]) if each[2] == "everything"]
    for turn, (job, name, chain) in enumerate(triples, seed * len(triples)):
        processor, twist = _processor(turn), ("plain", "any_size", "channel_slice", "plain", "long_filter")[turn % 5]
        with guarded_cpu.installed(processor) as cpu:
            call, recipe = fused_trials.find(cpu.target, job, name, chain, twist, turn)
            for end in ENDS:
                print(f"{processor}, {end} guarded: {recipe.schedule} on fused {job} {call.case}", flush=True)
                cpu.guard(end)
                call.verify(
                    recipe, "cpu", lambda values, device, *rest, end=end: sweeps.ExactView(values, device, end, *rest)
                )
        counts.update(["problems", processor, f"{job} {name}"])


def compound(seed):
    tasks = compound_calls.TASKS
    pairs = [(task, name) for task in tasks for name in compound_calls.schedules(trials.TARGETS["cpu"], task)]
    for turn, (task, name) in enumerate(pairs, seed * (len(pairs) + 1)):
        processor, twist = _processor(turn), ("plain", "any_size", "channel_slice", "not_finite")[turn % 4]
        with guarded_cpu.installed(processor) as cpu:
            call, recipe = compound_calls.find(cpu.target, task, name, twist, turn)
            for end in ENDS:
                print(f"{processor}, {end} guarded: {recipe.schedule} on {task} {call.case}", flush=True)
                cpu.guard(end)
                call.verify(
                    recipe, "cpu", lambda values, device, *rest, end=end: sweeps.ExactView(values, device, end, *rest)
                )
        counts.update(["problems", processor, f"{task} {name}"])


def causal(seed):
    import guarded_causal

    processor = _processor(seed)
    for guards_scratch in (True, False)[: 1 + (seed % 4 == 3)]:
        with guarded_cpu.installed(processor, guards_scratch) as cpu:
            for end in ENDS:
                cpu.guard(end)
                for name, call in guarded_causal.calls(seed, end):
                    print(f"{processor}, {end} guarded, {guards_scratch=}: {name}", flush=True)
                    call()
                    counts.update(["calls"])
            counts.update(kernels=cpu.kernels)
    counts.update(["problems", processor])


if __name__ == "__main__":
    faulthandler.enable()
    kind, first, stop = sys.argv[1:]
    for seed in range(int(first), int(stop)):
        {each.__name__: each for each in (layers, schedules, volumes, fused, compound, causal)}[kind](seed)
    print(dict(sorted(counts.items())))
