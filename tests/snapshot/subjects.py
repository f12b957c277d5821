"""Lists the kernels of the snapshot. Each is a name and a function that returns its figures and its IR."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
from layers import LAYERS, TARGETS, describe, seeded

import depthwise as dw
from depthwise.graph.lowering import LOWERINGS, dense
from depthwise.graph.lowering.tasks import Context
from depthwise.graph.passes import optimise
from depthwise.graph.passes.in_place import is_view
from depthwise.graph.passes.rewriting import is_depthwise
from depthwise.kernels import all_recipes
from depthwise.kernels.causal.frame import Causal, CausalSizes, Filter
from depthwise.kernels.causal.lines import CausalLines
from depthwise.kernels.causal.staged import CausalStaged
from depthwise.kernels.causal.update import Update, UpdateSizes
from depthwise.kernels.causal.walk import CausalWalk
from depthwise.kernels.common import partial_sums
from depthwise.kernels.common.compound import CompoundRecipe
from depthwise.kernels.gpu import strided_copy
from depthwise.kernels.network.cpu_pair import CpuPair
from depthwise.selection import heuristics

CPUS, GPUS = ("avx2", "vnni", "neon"), ("h100", "opencl", "mali", "gles")


def _can_run(target_name, spec):
    return not (
        (target_name == "gles" and (spec.dtype == "float64" or spec.access == "wide"))
        or (target_name in CPUS and spec.accumulate)
    )


@functools.cache
def _described(target_name, layer_name):
    return describe(LAYERS[layer_name], TARGETS[target_name][0])


def _launch(recipe, sizes):
    figures = {"schedule": repr(recipe.schedule), "work": recipe.work(sizes), "cost": float(f"{recipe.cost():.9g}")}
    if hasattr(recipe, "splits"):
        figures |= {"splits": recipe.splits(sizes), "partial_rows": recipe.partial_rows(recipe.splits(sizes))}
    return figures


def _default(target_name, layer_name):
    problem, sizes = _described(target_name, layer_name)
    return _launch(heuristics.choose(problem, TARGETS[target_name][0]), sizes), None


def _candidate(kind, target_name, layer_name, options):
    """Build the cheapest candidate that has these options, or for some layers a seeded one. None if there is none."""
    (problem, sizes), target = _described(target_name, layer_name), TARGETS[target_name][0]
    if kind.unsupported_reason(problem, target):
        return None
    offered = {each.schedule: each for each in kind.candidates(problem, target)}.values()
    wanted = (each for each in offered if all(getattr(each, option) == value for option, value in options.items()))
    if not (legal := [each for each in wanted if each.invalid_reason() is None]):
        return None
    draw = seeded(kind.name, target_name, layer_name)
    recipe = legal[draw // 3 % len(legal)] if draw % 3 == 0 else min(legal, key=lambda each: each.cost())
    return _launch(recipe, sizes) | {"candidates": len(legal)}, recipe.build()


def _schedules():
    for family, targets in (("cpu", CPUS), ("gpu", GPUS)):
        for target_name, (layer_name, spec) in itertools.product(targets, LAYERS.items()):
            if _can_run(target_name, spec):
                yield (
                    f"{family}/default/{target_name}/{layer_name}",
                    functools.partial(_default, target_name, layer_name),
                )
        for kind in all_recipes():
            folder, module = kind.__module__.split(".")[-2:]
            if folder not in (family, "portable") or issubclass(kind, CompoundRecipe):
                continue
            is_gradient = module.startswith("gradient")
            # Other schedules take the targets in turn, which keeps the whole snapshot quick.
            only_h100 = family == "gpu" and kind.name in ("banded", "interleaved", "stacked", "dots")
            for turn, (layer_name, spec) in enumerate(LAYERS.items(), seeded(kind.name)):
                if is_gradient != (spec.job == "weight_gradient"):
                    continue
                usable = [each for each in targets if _can_run(each, spec)] or [None]
                chosen = {usable[turn % len(usable)]} - {None}
                if kind.name in ("dots", "lines", "planes", "gather") or is_gradient:
                    chosen = set(usable) - {None}
                chosen |= {"h100"} if kind.name == "registers" else set()
                for target_name in ["h100"] if only_h100 else sorted(chosen):
                    name = f"{family}/{'gradient_' * is_gradient}{kind.name}/{target_name}/{layer_name}"
                    yield name, functools.partial(_candidate, kind, target_name, layer_name, {})
            if family == "gpu" and kind.name == "registers" and not is_gradient:
                yield from _images(kind)


def _images(kind):
    layer_names = ("nhwc-plain", "nhwc-bias-relu6", "nhwc-float16", "nhwc-half-sums", "nhwc-int8-relu-stride2")
    for layer_name, option in itertools.product(layer_names, ("input_image", "weight_image")):
        name = f"gpu/registers/mali/{layer_name}-{option}"
        yield name, functools.partial(_with_image, layer_name, option)


def _with_image(layer_name, option):
    problem, sizes = _described("mali", layer_name)
    recipe = heuristics.choose(problem, TARGETS["mali"][0], dw.Schedule("registers", **{option: 1}))
    return _launch(recipe, sizes), recipe.build()


_FILTERS = {
    "plain": Filter(4, "float32", "float32", None, False),
    "silu": Filter(3, "bfloat16", "float32", "float32", True),
}


def _causal(kind, target_name, filter_name, is_backward, is_channels_last, has_extras):
    target, filter, dim, length = TARGETS[target_name][0], _FILTERS[filter_name], 96, 300
    access, index = (1, "int64") if target_name in CPUS else (4, "int32")
    is_ragged = has_extras and not is_channels_last and access > 1
    id_type = "int32" if has_extras else None
    problem = Causal(filter, is_backward, is_channels_last, id_type, has_extras, access, is_ragged, index)
    recipe = kind.default(problem, target) if kind is CausalLines else kind.default(problem, target, dim)
    strides = (dim * length, dim if is_channels_last else length) * 3
    split = recipe.split(CausalSizes(4, dim, length, *strides, dim * filter.history, filter.history, 1))
    return split._asdict(), recipe.build()


def _update(target_name, filter_name, is_ring):
    filter, extra = _FILTERS[filter_name], "int32" if is_ring else None
    recipe = Update(
        TARGETS[target_name][0], filter, filter.dtype, 8 if is_ring else filter.history, not is_ring, extra, extra
    )
    return {"work": _work(recipe, (4, UpdateSizes(96, *[1] * 16)))}, recipe.build()


def _work(recipe, sizes):
    works = []
    recipe.lower(sizes, {"grad_w": None}, SimpleNamespace(launch=lambda recipe, work, *rest: works.append(work)))
    return works[0]


def _causal_kernels():
    kinds = ((CausalStaged, ("avx2", "neon", "h100"), (False, True)), (CausalLines, ("h100",), (False,)))
    for kind, targets, layouts in (*kinds, (CausalWalk, ("h100",), (True,))):
        for target_name, filter_name, is_backward, is_last in itertools.product(targets, _FILTERS, (0, 1), layouts):
            for has_extras in (False, True) if kind is not CausalStaged else (filter_name == "silu",):
                words = f"{filter_name}{'-backward' * is_backward}{'-last' * is_last}{'-ids-states' * has_extras}"
                arguments = kind, target_name, filter_name, bool(is_backward), is_last, has_extras
                yield f"causal/{kind.name}/{target_name}/{words}", functools.partial(_causal, *arguments)
    for target_name, filter_name, is_ring in itertools.product(("avx2", "h100"), _FILTERS, (False, True)):
        name = f"causal/update/{target_name}/{filter_name}{'-ring' * is_ring}"
        yield name, functools.partial(_update, target_name, filter_name, is_ring)


@functools.cache
def _network(dtype):
    """Return the nodes, by name, of a small network that needs every kind of kernel."""
    graph, rng, is_quantized = dw.Graph(), np.random.default_rng(0), dtype == "int8"
    scales = {"quantization": dw.Quantization(0.05, -3)} if is_quantized else {}

    def layer(name, x, shape, has_bias=True, operator="conv2d", **options):
        w = rng.integers(-100, 100, shape).astype(dtype)
        w = graph.constant(w, quantization=dw.Quantization(0.002, 0)) if is_quantized else w
        bias = np.ones(shape[-1], np.float32) if has_bias else None
        return graph.apply(operator, x, w, bias, name=name, **scales, **options)

    def apply(operator, *inputs, **options):
        return graph.apply(operator, *inputs, name=operator, **options)

    planes = graph.input((1, 3, 32, 32), dtype, **scales)
    x = graph.apply("transpose", planes, axes=(0, 2, 3, 1))
    x = layer("stem", x, (3, 3, 3, 32), stride=2, padding=1, activation="relu6")
    x = apply("add", layer("residual", x, (1, 1, 32, 32)), x, activation="relu", **scales)
    x = layer("dense", layer("pointwise", x, (1, 1, 32, 24), False), (3, 3, 24, 16), padding=1, activation="silu")
    x = apply("multiply", x, apply("mean", x, axes=(1, 2), keepdims=True, **scales), **scales)
    x = apply("average_pool", apply("max_pool", x, window=2, stride=2), window=3, padding=1)
    x = apply("concatenate", apply("resize", x, size=(10, 10)), apply("pad", x, pads=(0, 0, 1, 1, 1, 1, 0, 0)))
    x = apply("matmul", x, apply("transpose", x, axes=(0, 1, 3, 2)), **scales)
    x = layer("fully_connected", apply("flatten", x), (1000, 10), operator="fully_connected")
    graph.output(apply("softmax", x, **scales))
    graph.output(apply("arg_max", x))
    nodes = optimise(graph, [(1, 3, 32, 32)], None).nodes
    return {f"{index}-{node.operator}": node for index, node in enumerate(nodes) if not is_view(node)}


def _context(target_name):
    return Context(TARGETS[target_name][0], "tflite")


def _operation(operation, count):
    return {"work": operation.work(count), "cost": float(f"{operation.cycles(count):.9g}")}, operation.build()


def _node(target_name, node):
    """A node with several kernels is recorded by its last."""
    assert not is_depthwise(node)
    *_, task = LOWERINGS[node.operator](node, _context(target_name))
    return _operation(task[0], task[1])


def _pair(target_name, dtype):
    problem, sizes = _described(target_name, {"float32": "nhwc-bias-relu6", "int8": "nhwc-int8"}[dtype])
    target, schedule = TARGETS[target_name][0], dw.Schedule("dots" if dtype == "int8" else "channels")
    pointwise = dense.task(list(_network(dtype).values())[1], _context(target_name), 28)[0]
    return _operation(
        CpuPair(target, heuristics.choose(problem, target, schedule), sizes._replace(batch=1), pointwise, 2), 1
    )


def _network_kernels():
    for dtype, targets in (("float32", ("avx2", "h100", "mali")), ("float16", ("h100",)), ("int8", ("vnni", "opencl"))):
        for target_name, (name, node) in itertools.product(targets, _network(dtype).items()):
            yield f"network/{node.operator}/{target_name}/{dtype}-{name}", functools.partial(_node, target_name, node)
    for target_name, dtype in itertools.product(CPUS, ("float32", "int8")):
        yield f"network/pair/{target_name}/{dtype}", functools.partial(_pair, target_name, dtype)


def _partial_sums(target):
    recipe = partial_sums.PartialSums(target, "float16", "float32")
    return {"work": _work(recipe, (40, 288, 32))}, recipe.build()


def _helper_kernels():
    for name, (target, _) in TARGETS.items():
        yield f"common/partial_sums/{name}/float16", functools.partial(_partial_sums, target)
        if name in GPUS:
            yield f"common/copy/{name}/2-bytes", lambda target=target: ({}, strided_copy.StridedCopy(target, 2).build())


def subjects():
    """Yield names of the form family/schedule/target/problem, each with its function."""
    return itertools.chain(_schedules(), _causal_kernels(), _network_kernels(), _helper_kernels())
