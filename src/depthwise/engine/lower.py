"""Turns recipes into an `Executable`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from depthwise.dtypes import ITEMSIZE, accumulator
from depthwise.engine import compile, split
from depthwise.engine.constants import Weights
from depthwise.executable import Buffer, Executable, ExecutableBuilder, ProgramSpec, Ref, Role
from depthwise.kernels import GradientRecipe, Sizes, TunableRecipe
from depthwise.kernels.common.fused import fusion_of
from depthwise.kernels.common.partial_sums import PartialSums
from depthwise.kernels.portable.separate_ops import lower_steps
from depthwise.kernels.recipe import Recipe
from depthwise.runtimes import Runtime, forks
from depthwise.selection.separate import Separate
from depthwise.target import Target


def build(
    fill: Callable[[ExecutableBuilder], object],
    runtime: Runtime,
    compiled: Mapping[Recipe[Any], ProgramSpec] | None = None,
) -> Executable:
    """Compile what `fill` adds to a builder. `compiled` holds programs that are to stay out of the cache."""

    def attempt(target: Target) -> Executable:
        into = ExecutableBuilder(target)
        with forks.guard:
            fill(into)
        with compile.side_by_side(into.recipes, runtime):
            return into.finish(lambda recipe: (compiled or {}).get(recipe) or compile.program(recipe, runtime))

    return compile.within_group_limit(attempt, runtime.target)


def single(recipe: Recipe[Any], sizes: Any, buffers: Sequence[Buffer], runtime: Runtime) -> Executable:
    """Return the executable of one recipe, whose arrays are these buffers."""
    return build(lambda into: recipe.lower(sizes, {each.name: into.buffer(each) for each in buffers}, into), runtime)


class Stage(NamedTuple):
    """One of the layers that an executable runs in turn."""

    recipe: TunableRecipe[Any]
    sizes: Sizes
    # The buffer for each operand that does not go by its own name.
    renamed: Mapping[str, str] = {}
    # A dense result of a later stage, which until then may serve as scratch memory.
    spare: str | None = None


def layers(stages: Sequence[Stage], names: Sequence[str], weights: Weights | None, into: ExecutableBuilder) -> None:
    """Append layers whose arrays the caller gives in the order of `names`, apart from any weights of their own."""
    buffers = {}
    for recipe, sizes, renamed, _ in stages:
        for operand in recipe.problem.operands:
            name, access = renamed.get(operand.name, operand.name), recipe.problem.access
            alignment = access.alignment if operand.is_image else access.weight_alignment
            role: Role = "output" if operand.is_written else "input"
            buffers[name] = Buffer(name, role, split.span_bytes(operand, recipe.problem, sizes), alignment)
    refs = {name: into.buffer(buffers[name]) for name in names}
    for recipe, sizes, renamed, spare in stages:
        own = {name: into.constant(name, data) for name, data in weights.arranged(recipe).items()} if weights else {}
        arrays = refs | own | {operand: refs[name] for operand, name in renamed.items()}
        with into.lending(refs[spare] if spare else None):
            layer(recipe, sizes, arrays, into)


def layer(recipe: TunableRecipe[Any], sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
    """Append one layer, in as many chunks as the device's limits need."""
    if isinstance(recipe, Separate):
        _separately(recipe, sizes, arrays, into)
        return
    if recipe.problem.is_compound:
        recipe.lower(sizes, arrays, into)
        return
    chunks = list(split.chunks(recipe, sizes, arrays, into.target)) if sizes.batch else []
    if isinstance(recipe, GradientRecipe):
        _weight_gradient(recipe, chunks, arrays, into)
    else:
        for chunk in chunks:
            _chunk(*chunk, into)


def _separately(recipe: Separate, sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
    """Append the parts of a problem with several results, and the pass that does the step which they leave out."""
    problem, norm_pass = recipe.problem, recipe.norm_pass
    if norm_pass and problem.grad_prologue:
        step = norm_pass.staged_step(sizes)
        with into.scratch(sizes.batch * step * problem.itemsize) as staged:
            norm_pass.lower(sizes, {**arrays, "staged": staged}, into)
            layer(recipe.parts[0], sizes._replace(y_image=step), {**arrays, "grad_y": staged}, into)
        return
    if problem.task == "statistics":
        layer(recipe.parts[0], sizes, arrays, into)
    else:
        is_dense = sizes.x_image == problem.channels * sizes.pixels and not problem.access.x_pitch
        is_spare = is_dense and problem.access.alignment >= ITEMSIZE[accumulator(problem.dtype)]
        with into.lending(arrays["grad_x"] if is_spare else None):
            layer(recipe.parts[0], sizes, arrays, into)
        layer(recipe.parts[1], sizes.transposed(), {**arrays, "x": arrays["grad_y"], "y": arrays["grad_x"]}, into)
    if norm_pass:
        norm_pass.lower(sizes, arrays, into)


def _chunk(recipe: TunableRecipe[Any], sizes: Sizes, arrays: Mapping[str, Ref], into: ExecutableBuilder) -> None:
    """Append a recipe's launches, and around them those of the fused operations that its kernel has no room for."""
    problem, fusion = recipe.problem, fusion_of(recipe.problem, recipe.target)
    x_bytes = split.span_bytes(problem.operands[0], problem, sizes)
    with into.scratch(x_bytes) if fusion.before else nullcontext(arrays["x"]) as x:
        lower_steps(fusion.before, "input", problem, sizes, {**arrays, "source": arrays["x"], "result": x}, into)
        recipe.lower(sizes, {**arrays, "x": x}, into)
    if fusion.after:
        in_place = dict.fromkeys(("source", "result"), arrays["y"])
        lower_steps(fusion.after, "output", problem, sizes, {**arrays, **in_place}, into)


def _weight_gradient(
    recipe: GradientRecipe[Any], chunks: Sequence[split.Chunk], arrays: Mapping[str, Ref], into: ExecutableBuilder
) -> None:
    """Each chunk writes rows of partial sums, and a last launch adds them. An empty batch has none, and gives zeros."""
    problem = recipe.problem
    rows = [each.partial_rows(each.splits(sizes)) for each, sizes, _ in chunks]  # type: ignore[attr-defined]
    weights, biases = problem.filters * problem.taps, problem.filters * bool(problem.bias_dtype)
    row_bytes = (weights + biases) * ITEMSIZE[accumulator(problem.dtype)]
    is_final = rows == [1] and recipe.writes_gradients
    split.check_size("the gradient's scratch", sum(rows) * row_bytes, into.target)
    with nullcontext(arrays["grad_w"]) if is_final else into.scratch(sum(rows) * row_bytes) as partial:
        for index, (each, sizes, own) in enumerate(chunks):
            _chunk(each, sizes, {**own, "partial": partial.advanced(sum(rows[:index]) * row_bytes)}, into)
        if not is_final:
            adder = PartialSums(into.target, problem.weight_dtype, problem.bias_dtype)
            adder.lower((sum(rows), weights, biases), {**arrays, "partial": partial}, into)
