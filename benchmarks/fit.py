"""Fits a cost model's rates to the times from `sweep.py`, and says how far its choices are from the best.

    python benchmarks/fit.py cuda sweep.jsonl --judge others.jsonl

Kernels with several results have rates of their own, so fit their sweeps apart. It needs SciPy.
Copy the rates that it prints into the model's file. A CPU's are for this machine's vector width.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from functools import partial

import numpy as np
from scipy.optimize import least_squares
from sweep_cases import Case

from depthwise import runtimes
from depthwise.kernels.cpu import channels_cost, dots_cost, nchw_cost
from depthwise.kernels.gpu import cost
from depthwise.kernels.gpu.compound import cost as compound_cost
from depthwise.runtimes.cuda.runtime import target_of
from depthwise.selection import heuristics
from depthwise.selection.separate import Separate

# Roughly, so that the rates keep their meaning.
CYCLES_PER_US = {"cpu": 3000, "cuda": 1900}
# Each model's rates, and the schedules whose cycles it estimates.
CPU_MODELS = {
    "channels": (channels_cost.rates_for, {"channels": channels_cost.cycles}),
    "nchw": (nchw_cost.rates_for, {"rows": nchw_cost.rows_cycles, "planes": nchw_cost.planes_cycles}),
    "dots": (dots_cost.rates_for, {"dots": dots_cost.cycles}),
}
# A rate of zero starts from this, since the fit works on logarithms.
FIRST_GUESS = 0.2
H100 = target_of(90, units=132, shared_bytes=232448, shared_per_unit=233472, threads_per_unit=2048)


def separate_cycles(recipe, batch):
    if isinstance(recipe, Separate):
        steps = [each for each in (*recipe.parts, recipe.norm_pass) if each]
        launches = (recipe.cost() - sum(each.cost() for each in steps)) * cost.NOMINAL_BATCH
        return launches + sum(separate_cycles(each, batch) for each in steps)
    rates = cost.Rates() if isinstance(recipe, cost.GpuRecipe) else compound_cost.Rates()
    return recipe.estimate(batch).cycles(rates) if hasattr(recipe, "estimate") else recipe.cost() * batch


def read(paths, target, schedules):
    """For each case, its (recipe, function from rates to cycles, microseconds)."""
    cases = defaultdict(list)
    for path in paths:
        with open(path) as lines:
            for line in map(json.loads, lines):
                case = Case(*line["case"])
                kinds = {kind.name: kind for kind in heuristics.kinds_for(case.problem, target)}
                recipe = kinds[line["schedule"]](case.problem, target, **line["options"])
                if isinstance(recipe, Separate) and target == H100:  # its own rates are not fitted with these
                    cycles = separate_cycles(recipe, case.batch)
                    cases[path, case].append((recipe, lambda rates, cycles=cycles: cycles, line["us"]))
                elif isinstance(recipe, cost.GpuRecipe | compound_cost.EstimatedRecipe):
                    cases[path, case].append((recipe, recipe.estimate(case.batch).cycles, line["us"]))
                elif recipe.name in schedules:
                    us = line["us"] * line["threads"] / case.batch
                    cases[path, case].append((recipe, partial(schedules[recipe.name], recipe), us))
    return cases


def residuals(cases, rates, clock):
    """Only the order within a case matters, and most of all among its fastest candidates."""
    for samples in cases.values():
        measured = np.log([us for *_, us in samples])
        estimated = np.log([cycles(rates) for _, cycles, _ in samples])
        # What the choice loses to the best, smoothed over the candidates that are nearly chosen.
        yield 4 * np.average(measured - measured.min(), weights=np.exp((estimated.min() - estimated) / 0.02))
        errors = estimated - measured
        weights = 0.3 + np.exp(-6 * (measured - measured.min()))
        offset = np.average(errors, weights=weights)
        yield from weights * (errors - offset) / len(samples) ** 0.25
        yield 0.1 * (offset - np.log(clock))


def report(title, cases, rates):
    losses = []
    for (_, case), samples in cases.items():
        chosen, best = min(samples, key=lambda sample: sample[1](rates)), min(samples, key=lambda sample: sample[2])
        losses.append((chosen[2] / best[2], case, chosen[0].schedule, best[0].schedule))
    mean = np.exp(np.mean(np.log([loss[0] for loss in losses])))
    print(f"{title}: choices take {mean:.3f}× the best measured, over {len(losses)} cases")
    return sorted(losses, key=lambda loss: -loss[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("sweeps", nargs="+")
    parser.add_argument("--judge", nargs="+", default=[], help="sweeps to judge the fit on, and not fit to")
    parser.add_argument("--model", choices=CPU_MODELS, default="channels", help="on the CPU, each has its own rates")
    parser.add_argument("--worst", type=int, default=8, help="how many of the worst choices to list")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    target, (rates_for, schedules) = H100 if is_gpu else runtimes.get("cpu").target, CPU_MODELS[options.model]
    cases = read(options.sweeps, target, schedules)
    if is_gpu:
        current = compound_cost.Rates() if all(case.problem.is_compound for _, case in cases) else cost.Rates()
    else:
        current = rates_for(target)
    kind, start = type(current), np.log([rate or FIRST_GUESS for rate in asdict(current).values()])
    report("current rates", cases, current)

    def loss(logs):
        return [*residuals(cases, kind(*np.exp(logs).tolist()), CYCLES_PER_US[options.device]), *0.03 * (logs - start)]

    rates = kind(*np.exp(least_squares(loss, start, loss="soft_l1", f_scale=0.2, max_nfev=25).x).tolist())
    print(", ".join(f"{name}={value:.3g}" for name, value in asdict(rates).items()))
    losses = report("fitted rates", cases, rates)
    if options.judge:
        losses = report("cases not fitted to", read(options.judge, target, schedules), rates)
    for ratio, case, chosen, best in losses[: options.worst]:
        print(f"{ratio:.2f}× {' '.join(case[:4])}\n    chose {chosen}\n    best  {best}")


if __name__ == "__main__":
    main()
