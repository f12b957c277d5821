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
from sweep_cases import NETWORKS, Case, folded

from depthwise import dtypes, runtimes
from depthwise.arrays.host import aligned_empty
from depthwise.engine import prepared, programs
from depthwise.printers import print_kernel
from depthwise.selection import heuristics

ROTATED_BYTES = 200e6


def sample(case, target, options):
    """The model's favourites, each schedule's favourites, and a random few of the plausible rest."""
    ranked = sorted(heuristics.candidates(case.problem, target), key=lambda recipe: recipe.cost())
    plausible = [recipe for recipe in ranked if recipe.cost() < options.within * ranked[0].cost()]
    chosen = ranked[: options.best]
    for name in {recipe.name for recipe in plausible}:
        chosen += [recipe for recipe in plausible if recipe.name == name][: options.each]
    rest = [recipe for recipe in plausible if recipe not in chosen]
    chosen += random.Random(f"{case}{options.seed}").sample(rest, min(options.random, len(rest)))
    return [(case, recipe) for recipe in dict.fromkeys(chosen)]


def compile_for_cuda(capability, job):
    from depthwise.runtimes.cuda import nvrtc

    recipe = job[1]
    kernel = recipe.build()
    return job, nvrtc.compile_source(print_kernel(kernel, "cuda", recipe.target), capability), replace(kernel, body=[])


def bind(runtime, recipe, program, sizes, allocate):
    """A function of (stream, x, w, y) that runs the recipe. A weight gradient writes w."""
    if recipe.problem.computes == "output":
        launch = program.bind(recipe.work(sizes), sizes, 0)
        if recipe.problem.scaling:
            weights = prepared.place(folded(recipe.problem), runtime).for_recipe(recipe)
            return lambda stream, x, w, y: launch(stream, x, *weights.addresses, y)
        return lambda stream, x, w, y: launch(stream, x, w, w, y)
    launch, count = programs.WeightGradient(runtime, recipe, "", program, 0).bind(sizes)
    scratch = allocate(8 * count + 8)
    return lambda stream, x, w, y: launch(stream, x, y, scratch[1], w, w)


def sweep_cuda(runtime, pool, jobs):
    import torch
    from cuda.bindings import driver as cu

    def randn(*shape, dtype):
        return (torch.randn(shape, device="cuda") * (1 if dtype.is_floating_point else 40)).to(dtype)

    def allocate(nbytes):
        return (scratch := torch.empty(nbytes, dtype=torch.uint8, device="cuda")), scratch.data_ptr()

    compiled = pool.imap(partial(compile_for_cuda, runtime.capability), jobs)
    for case, results in groupby(compiled, key=lambda result: result[0][0]):
        problem, sizes, dtype = case.problem, case.sizes, getattr(torch, case.dtype)
        copies = int(np.ceil(ROTATED_BYTES / (case.batch * (sizes.x_image + sizes.y_image) * problem.itemsize)))
        x = randn(min(copies, 24), case.batch * sizes.x_image, dtype=dtype)
        y = randn(len(x), case.batch * sizes.y_image, dtype=dtype)
        w = randn(problem.taps * problem.filters, dtype=dtype) / problem.taps**0.5
        result, expected = w if problem.computes == "weight_gradient" else y[0], None
        for (_, recipe), image, kernel in results:
            program = runtime.load(image, kernel)
            launch = bind(runtime, recipe, program, sizes, allocate)
            calls = [partial(launch, 0, a.data_ptr(), w.data_ptr(), b.data_ptr()) for a, b in zip(x, y, strict=True)]
            result.fill_(float("nan") if dtype.is_floating_point else 0)
            calls[0]()
            expected = result.float().clone() if expected is None else expected
            registers = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
            yield (
                case,
                recipe,
                {
                    "difference": float((result - expected).abs().max() / expected.abs().max()),
                    "us": 1e6 * runtime.time(calls * max(1, 8 // len(calls))),
                    "registers": cu.cuFuncGetAttribute(registers, program.function)[1],
                },
            )


def sweep_cpu(runtime, jobs):
    for case, group in groupby(jobs, key=lambda job: job[0]):
        problem, sizes, arrays = case.problem, case.sizes, []
        for count in (case.batch * sizes.x_image, problem.taps * problem.filters, case.batch * sizes.y_image):
            arrays.append(aligned_empty((count,), dtypes.NUMPY[case.dtype]))
            arrays[-1][0][:] = np.random.default_rng(0).standard_normal(count, np.float32)
        (_, x), (_, w), (_, y) = arrays
        launches, times = {}, {}
        for _, recipe in group:
            program = programs.compile_kernel(recipe.build(), runtime)[1]
            launch = bind(runtime, recipe, program, sizes, lambda nbytes: aligned_empty((nbytes,), np.dtype("u1")))
            launches[recipe] = partial(launch, None, x, w, y)
        # Interleaved, so that a noisy moment does not fall on one candidate.
        for _, (recipe, launch) in product(range(10), launches.items()):
            deadline = time.perf_counter() + 0.001
            while (start := time.perf_counter()) < deadline:
                launch()
                times.setdefault(recipe, []).append(time.perf_counter() - start)
        yield from ((case, recipe, {"us": 1e6 * np.median(seconds)}) for recipe, seconds in times.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("output")
    parser.add_argument("networks", nargs="+")
    parser.add_argument("--layer", nargs="+", default=[""], help="parts of the names to keep")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--layout", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--role", nargs="+", choices=["forward", "input", "weights", "generic"], default=["forward"])
    parser.add_argument("--batch", type=int, help="default: 64 on a GPU, else 1")
    parser.add_argument("--weight-order", choices=["taps", "channels"], help="default: the layout's own")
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
        results = sweep_cuda(runtime, pool, jobs) if options.device == "cuda" else sweep_cpu(runtime, jobs)
        for case, recipe, figures in results:
            line = {"case": case, "schedule": recipe.name, "options": dict(recipe.schedule.options), **figures}
            print(json.dumps(line), file=output, flush=True)
            if time.monotonic() > deadline:
                break


if __name__ == "__main__":
    main()
