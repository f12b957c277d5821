"""Recipes of one layer that claim the same order of summation give the same bits, size-generic or not."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import trials
from cases import Case
from direct_calls import Call, with_run_time_sizes
from sampling import on_devices

from depthwise import runtimes
from depthwise.kernels.common.sum_order import SumOrder
from depthwise.selection import heuristics


def classes(call, target):
    """Sort a call's candidates by their order, and within it by their schedule and by whether they are generic."""
    found = defaultdict(lambda: defaultdict(list))
    for problem in dict.fromkeys([call.problem, with_run_time_sizes(call.problem)]):
        for recipe in heuristics.candidates(problem, target):
            found[recipe.sum_order(call.sizes)][recipe.name, problem].append(recipe)
    return found


@on_devices("seed", {seed: seed for seed in range(160)}, cpu=5, opencl=0, cuda=24, simulated=3)
def test_equal_orders_give_equal_bits(device, seed):
    rng, target = random.Random(seed), runtimes.get(device).target
    job = (*trials.JOBS[:3], "forward")[seed % 4]
    alike = []
    while not alike:
        case = trials.random_case(rng, rng.choice(["plain"] * 5 + ["long_filter"]), job)
        # Rounding to 16 bits would hide most differences.
        call = Call(replace(case, dtype=rng.choice(["float32", "float32", case.dtype])), job, seed=seed)
        for kinds in classes(call, target).values():
            recipes = [recipe for each in kinds.values() for recipe in rng.sample(each, min(len(each), 2))]
            alike += [recipes] * (len(recipes) > 1)
    for first, *others in alike:
        bits = call.run(first, device)["y"].tobytes()
        for recipe in others:
            assert call.run(recipe, device)["y"].tobytes() == bits, f"{recipe.schedule} and {first.schedule} on {case}"


def test_different_orders_are_told_apart():
    call = Call(Case(layout="NCHW"))
    found = classes(call, runtimes.get("cpu").target)
    by_rows, by_columns = (
        call.run(next(iter(found[order].values()))[0], "cpu")["y"]
        for order in (SumOrder.ROW_BY_ROW, SumOrder.COLUMN_BY_COLUMN)
    )
    assert np.allclose(by_rows, by_columns, atol=1e-5) and (by_rows != by_columns).any()


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("job", ["forward", "input_gradient"])
def test_a_common_layer_can_be_specialised_without_changing_its_bits(device, layout, job):
    size = 56 if (device, layout) == ("cpu", "NCHW") else 28  # the next test has its small planes
    call = Call(Case((size, size), 32, stride=(2, 2), layout=layout), job)
    problems = (with_run_time_sizes(call.problem), call.problem)
    generic, specialised = (heuristics.choose(problem, trials.TARGETS[device]) for problem in problems)
    assert generic.sum_order(call.sizes) == specialised.sum_order(call.sizes)


def test_small_planes_have_a_kernel_of_their_own_with_the_generic_ones_bits():
    call, target = Call(Case((28, 28), 32, stride=(2, 2), layout="NCHW"), "forward"), trials.TARGETS["cpu"]
    generic = heuristics.choose(with_run_time_sizes(call.problem), target)
    orders = {each.sum_order(call.sizes) for each in heuristics.candidates(call.problem, target)}
    assert generic.sum_order(call.sizes) in orders


def test_no_order_is_claimed_where_the_compiler_or_tensor_cores_choose_it():
    call = Call(Case(dtype="float16"))
    on_gles = heuristics.candidates(call.problem, replace(trials.TARGETS["gles"], rearranges_arithmetic=True))
    on_tensor_cores = trials.offered(call.problem, trials.HOPPER, "banded")
    for recipes in (on_gles, on_tensor_cores):
        assert len({recipe.sum_order(call.sizes) for recipe in recipes}) == len(recipes) > 1
