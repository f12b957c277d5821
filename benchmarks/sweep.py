"""Times many candidates for each layer, and writes one JSON line for each: the data that cost models are fitted to.

python benchmarks/sweep.py cuda sweep.jsonl suite others --dtype float32 bfloat16 --best 6 --random 6
"""

import argparse
import json
import multiprocessing
import random
import time
from dataclasses import replace
from functools import partial
from itertools import groupby, product

import numpy as np
from sweep_cases import NETWORKS, ROLES, Case, folded

from depthwise import arrays, runtimes
from depthwise.arrays.host import aligned_empty
from depthwise.engine import compile
from depthwise.engine.specialize import Request
from depthwise.runtimes.cpu import threads
from depthwise.runtimes.cpu.runtime import CYCLES_PER_THREAD
from depthwise.selection import heuristics
from depthwise.selection.separate import Separate
from depthwise.tuning.harness import Harness


class UnalignedHarness(Harness):
    """Starts a CPU's inputs 16 bytes past a cache line, as NumPy does."""

    def _place(self, values):
        moved = aligned_empty((16 + values.nbytes,), np.dtype("uint8"))[0][16:].view(values.dtype)
        moved[:] = values
        return arrays.inspect(moved, "x")


def family(recipe):
    """A schedule's name. Those with several results also differ much by their lanes and by loading ahead."""
    return recipe.name, *(getattr(recipe, name, 0) for name in ("lanes", "ahead") if recipe.problem.is_compound)


def sample(case, target, options):
    """The model's favourites, each family's favourites, and a random few of the plausible rest."""
    ranked = sorted(heuristics.candidates(case.problem, target), key=lambda recipe: recipe.cost())
    plausible = [recipe for recipe in ranked if recipe.cost() < options.within * ranked[0].cost()]
    chosen = ranked[: options.best]
    for wanted in dict.fromkeys(map(family, plausible)):
        chosen += [recipe for recipe in plausible if family(recipe) == wanted][: options.each]
    chosen += [recipe for recipe in ranked if isinstance(recipe, Separate)]
    rest = [recipe for recipe in plausible if recipe not in chosen]
    chosen += random.Random(f"{case}{options.seed}").sample(rest, min(options.random, len(rest)))
    return [(case, recipe) for recipe in dict.fromkeys(chosen)]


def kernels(recipe):
    if not isinstance(recipe, Separate):
        return [recipe]
    return [each for part in (*recipe.parts, recipe.norm_pass) if part for each in kernels(part)]


def compile_job(language, compiler, job):
    specs = {each: compile.without_body(compile.write(each, language, each.target)) for each in kernels(job[1])}
    return job, {each: replace(spec, binary=compiler.compile(spec.source, spec.kernel)) for each, spec in specs.items()}


def sweep(runtime, pool, jobs, harness_type):
    """Time each case's candidates with the tuner's own harness, in turns, so that noise does not fall on one."""
    work = partial(compile_job, runtime.language, runtime.compiler)
    # Compilers at work would disturb a CPU's times.
    compiled = (pool.imap if runtime.device.is_gpu else pool.map)(work, jobs)
    for case, results in groupby(compiled, key=lambda result: result[0][0]):
        specs, problem = {recipe: own for (_, recipe), own in results}, case.problem
        request = Request(problem, runtime, case.sizes, None, folded(problem) if problem.scaling else None)
        programs = {kernel: spec for own in specs.values() for kernel, spec in own.items()}
        # Separate kernels are the ones that a fused kernel is checked against.
        harness = harness_type(request, min(specs, key=lambda recipe: not isinstance(recipe, Separate)), programs)
        timers = {recipe: harness.timer(recipe) for recipe in specs}
        # Near the size that repays a second thread, only some candidates would get one.
        is_shared = min(recipe.cycles(harness.sizes) for recipe in specs) > 2 * CYCLES_PER_THREAD
        with threads.num_threads(None if is_shared else 1):
            rounds = np.array([[each() for each in timers.values()] for _ in range(1 if runtime.device.is_gpu else 12)])
            count = 1 if runtime.device.is_gpu else threads.get_num_threads()
        # A host's speed drifts from round to round, so each is scaled to the fastest.
        speeds = np.median(rounds, axis=1, keepdims=True)
        for recipe, seconds in zip(timers, np.median(rounds / speeds, axis=0) * speeds.min(), strict=True):
            figures = {"us": 1e6 * seconds, "threads": count, "is_right": harness.is_right(recipe)}
            yield (
                case,
                recipe,
                figures
                | (
                    registers(runtime.program(programs[recipe])) if runtime.device.is_gpu and recipe in programs else {}
                ),
            )


def registers(program):
    from cuda.bindings import driver as cu

    kinds = cu.CUfunction_attribute
    wanted = {"registers": kinds.CU_FUNC_ATTRIBUTE_NUM_REGS, "spilled_bytes": kinds.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES}
    return {name: cu.cuFuncGetAttribute(kind, program.function)[1] for name, kind in wanted.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("output")
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--layer", nargs="+", default=[""], help="parts of the names to keep")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--layout", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--role", nargs="+", choices=ROLES, default=["forward"])
    parser.add_argument("--batch", type=int, help="default: 64 on a GPU, else 1")
    parser.add_argument("--weight-order", choices=["taps", "channels"], help="default: the layout's own")
    parser.add_argument("--unaligned", action="store_true", help="on the CPU, inputs as NumPy aligns them")
    parser.add_argument("--within", type=float, default=2.0, help="the most estimated cost, over the least")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this long")
    for name, default in {"best": 4, "each": 2, "random": 6, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds

    names = [layer.name for network in options.networks for layer in NETWORKS[network]]
    own_order, batch = {"NHWC": "taps", "NCHW": "channels"}, options.batch or (64 if options.device == "cuda" else 1)
    cases = [
        Case(name, dtype, layout, options.weight_order or own_order[layout], batch, role)
        for name, dtype, layout, role in product(dict.fromkeys(names), options.dtype, options.layout, options.role)
        if any(part in name for part in options.layer)
    ]
    with multiprocessing.get_context("spawn").Pool() as pool, open(options.output, "a") as output:
        runtime = runtimes.get(options.device)
        jobs = [
            job for jobs in pool.map(partial(sample, target=runtime.target, options=options), cases) for job in jobs
        ]
        for case, recipe, figures in sweep(runtime, pool, jobs, UnalignedHarness if options.unaligned else Harness):
            line = {"case": case, "schedule": recipe.name, "options": dict(recipe.schedule.options), **figures}
            print(json.dumps(line), file=output, flush=True)
            if time.monotonic() > deadline:
                break


if __name__ == "__main__":
    main()
