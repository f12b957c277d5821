"""Prepares the causal kernels for real tensors, unseen by autograd. The calls take the operators' arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from depthwise.arrays.pytorch_storage import resolved, span
from depthwise.engine import lower
from depthwise.executable import Buffer
from depthwise.kernels.causal.frame import Filter
from depthwise.kernels.causal.update import Update, UpdateSizes
from depthwise.kernels.recipe import Recipe
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes import Runtime
from depthwise.selection import causal
from depthwise.torch import memory
from depthwise.torch.causal import arguments, composite
from depthwise.torch.causal.arguments import FLOATS, INTEGERS
from depthwise.torch.geometry import strides_of
from depthwise.torch.memory import Form, Launch
from depthwise.torch.native import Calls, Prepared


def _launch(
    recipe: Recipe[Any], sizes: Any, runtime: Runtime, inputs: dict[str, Tensor | None], results: dict[str, Form]
) -> Launch:
    """The inputs are the call's first arguments, in order."""
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    buffers = [
        Buffer(name, "output" if name == "state" else "input", span(each), math.gcd(FULL_ALIGNMENT, each.data_ptr()))
        for name, each in given.items()
    ]
    for name, form in results.items():
        if form.is_written:
            buffers.append(Buffer(name, "output", math.prod(form.shape) * form.dtype.itemsize, FULL_ALIGNMENT))
    runner = runtime.prepare(lower.single(recipe, sizes, buffers, runtime), {})
    indices = [index for index, name in enumerate(inputs) if name in given]
    return Launch(runner, given["x"].device, indices, list(results.values()))


def _filter(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, dilation: int) -> Filter:
    bias_dtype = None if bias is None else FLOATS[bias.dtype]
    return Filter(weight.shape[1], FLOATS[x.dtype], FLOATS[weight.dtype], bias_dtype, silu, dilation)


def is_channels_last(x: Tensor) -> bool:
    (_, dim, length), (_, by_channel, by_step) = x.shape, x.stride()
    if dim == 1 or length == 1:
        return bool(dim != 1 and by_channel == 1)
    return bool(by_channel != 0 and by_channel < by_step)


def result_strides(x: Tensor) -> tuple[int, ...]:
    """Dense, with the axes in x's order. The batch may be the middle one, as Mamba's projection leaves it."""
    if x.ndim == 2:
        return (max(x.shape[1], 1), 1)
    batch, dim, length = (torch.sym_max(size, 1) for size in x.shape)  # type: ignore[no-untyped-call]
    last = is_channels_last(x)
    outer, inner = (length, dim) if last else (dim, length)
    if batch > 1 and outer > 1 and x.stride(0) != 0 and x.stride(0) < x.stride(2 if last else 1):
        by_image, by_outer = inner, batch * inner
    else:
        by_image, by_outer = outer * inner, inner
    return (by_image, 1, by_outer) if last else (by_image, by_outer, 1)


def new_result(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, result_strides(x))


def new_states(x: Tensor, history: int) -> Tensor:
    batch, dim, _ = x.shape
    if is_channels_last(x):
        return x.new_empty_strided((batch, dim, history), (dim * history, 1, dim))
    return x.new_empty((batch, dim, history))


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` is slow to find that it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.data_ptr() % FULL_ALIGNMENT and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _parameter(tensor: Tensor, x: Tensor) -> Tensor:
    """Dense, and in a type whose gradient is summed as x is: float64 exactly if x is."""
    if (tensor.dtype is torch.float64) != (x.dtype is torch.float64):
        tensor = tensor.to(x.dtype if x.dtype is torch.float64 else torch.float32)
    return _dense(tensor)


def _walkable(tensor: Tensor, x: Tensor, inner: int) -> Tensor:
    """The tensor, or a copy in the result's format if kernels cannot read it as it lies."""
    if (tensor.stride(inner) == 1 or tensor.shape[inner] == 1) and not tensor.is_neg():
        return tensor
    return new_result(x).copy_(tensor)


def _readable(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, initial: Tensor | None, dy: Tensor | None = None
) -> list[Any]:
    """Return these tensors as the kernels take them. One that needs no copy is returned itself."""
    inner = 1 if is_channels_last(x) else 2
    return [
        _walkable(x, x, inner),
        _parameter(weight, x),
        None if bias is None else _parameter(bias, x),
        None if ids is None else _dense(ids),
        None if initial is None else _as(initial, x.dtype).resolve_neg(),
        None if dy is None else _walkable(_as(dy, x.dtype), x, inner),
    ]


def _pass(given: Tensor, readable: Sequence[Any], silu: bool, dilation: int) -> Launch:
    """Return the forward pass, or with a `dy` the backward pass. The result follows the strides of the `given` x."""
    x, weight, bias, ids, initial, dy = readable
    runtime, filter = memory.runtime_of(x.device, "x"), _filter(x, weight, bias, silu, dilation)
    out, absent = Form(tuple(x.shape), result_strides(given), x.dtype), memory.absent(x.dtype)
    views = [causal.View(x.stride(), x.data_ptr()), causal.View(out.strides, 0)]
    inputs, results = {"x": x, "w": weight, "bias": bias, "ids": ids, "initial": initial}, {"y": out, "final": absent}
    if dy is not None:
        views.append(causal.View(dy.stride(), dy.data_ptr()))
        dim, states = x.shape[1], (*x.shape[:2], filter.history)
        inputs = {"dy": dy, "dfinal": None, **inputs}
        results = {
            "dx": out,
            "grad_w": Form((dim, filter.width), (filter.width, 1), weight.dtype),
            "grad_bias": Form((dim,), (1,), (weight if bias is None else bias).dtype),
            "dinitial": absent if initial is None else Form(states, strides_of(states, False), x.dtype),
        }
    strides, id_type = None if initial is None else initial.stride(), None if ids is None else INTEGERS[ids.dtype]
    recipe, sizes = causal.for_views(runtime.target, filter, x.shape, is_channels_last(given), views, id_type, strides)
    return _launch(recipe, sizes, runtime, inputs, results)


def _describe_forward(*given: Any) -> Prepared:
    x, weight, bias, ids, initial, silu, wants_final, dilation = given
    arguments.check_convolution(x, weight, bias, ids, initial, dilation)
    arguments.check_storage(x, weight, bias, ids, initial)
    launch, history = None, arguments.history_of(weight, dilation)
    if x.numel():
        launch = _pass(x, readable := _readable(*given[:5]), silu, dilation)
        if not wants_final and all(map(operator.is_, readable, given[:5])):
            return launch

    def forward(x: Tensor, weight: Tensor, bias: Any, ids: Any, initial: Any, *_: Any) -> tuple[Tensor, Tensor]:
        y, final = launch(*_readable(x, weight, bias, ids, initial)) if launch else (new_result(x), x.new_empty(0))
        if wants_final:
            final = new_states(x, history).copy_(composite.final_states(x, ids, initial, history))
        return y, final

    return forward


def _add_final_states_part(dfinal: Tensor, dx: Tensor, dinitial: Tensor | None) -> None:
    """The final states are x's last steps, after what a short x leaves of the initial states."""
    length, history = dx.shape[2], dfinal.shape[2]
    from_x = min(length, history)
    dx[..., length - from_x :].add_(dfinal[..., history - from_x :])
    if dinitial is not None and from_x < history:
        dinitial[..., length:].add_(dfinal[..., : history - length])


def _describe_backward(*given: Any) -> Prepared:
    """The results are the gradients of x, the weight, the bias (even if there is none) and any initial states."""
    dy, dfinal, x, weight, bias, ids, initial, silu, dilation = given
    arguments.check_convolution(x, weight, bias, ids, initial, dilation)
    arguments.check_storage(x, weight, bias, ids, initial)
    arguments.check_gradients(dy, dfinal, x, weight, dilation)
    launch, tensors = None, (x, weight, bias, ids, initial, dy)
    if x.numel():
        launch = _pass(x, readable := _readable(*tensors), silu, dilation)
        if dfinal is None and all(map(operator.is_, readable, tensors)):
            return launch

    def backward(dy: Tensor, dfinal: Any, x: Tensor, weight: Tensor, bias: Any, ids: Any, initial: Any, *_: Any) -> Any:
        like_bias = weight if bias is None else bias
        if launch:
            *inputs, dy = _readable(x, weight, bias, ids, initial, dy)
            dx, dweight, dbias, dinitial = launch(dy, None, *inputs)
        else:
            dx, dweight, dbias = new_result(x), weight.new_zeros(weight.shape), like_bias.new_zeros(x.shape[1])
            dinitial = x.new_zeros(0 if initial is None else initial.shape)
        if dfinal is not None:
            _add_final_states_part(composite.keep_last_sequence(dfinal, ids), dx, None if initial is None else dinitial)
        return dx, _as(dweight, weight.dtype), _as(dbias, like_bias.dtype), dinitial

    return backward


def _update_launch(*given: Any) -> Launch:
    x, state, weight, bias, positions, indices, silu, dilation = given
    batch, dim, length = (*x.shape, 1)[:3]
    strides, runtime = result_strides(x), memory.runtime_of(x.device, "x")
    recipe = Update(
        runtime.target,
        _filter(x, weight, bias, silu, dilation),
        FLOATS[state.dtype],
        state.shape[2],
        length == 1,
        None if positions is None else INTEGERS[positions.dtype],
        None if indices is None else INTEGERS[indices.dtype],
    )
    steps = [*(*x.stride(), 0)[:3], *state.stride(), *(*strides, 0)[:3], *weight.stride()]
    steps += [0 if vector is None else vector.stride(0) for vector in (bias, positions, indices)]
    inputs = {"x": x, "state": state, "w": weight, "bias": bias, "positions": positions, "indices": indices}
    sizes, y = (batch, UpdateSizes(dim, length, state.shape[0], *steps)), Form(tuple(x.shape), strides, x.dtype)
    launch = _launch(recipe, sizes, runtime, inputs, {"y": y})

    def from_copy(x: Tensor, *rest: Any) -> Any:
        return update(x.clone(), *rest[:5], silu, dilation)

    # If x lies within the state, it might change before it is read.
    launch.hazard = memory.Hazard(0, 1, range(1 - span(x), span(state)), from_copy)
    return launch


def _resolved(tensors: Sequence[Any]) -> list[Any]:
    named = zip(arguments.UPDATE_NAMES, tensors, strict=True)
    return [None if tensor is None else resolved(tensor, name) for name, tensor in named]


def _update_resolved(*given: Any) -> Any:
    plain = _resolved(given[:6])
    y = update(*plain, *given[6:])
    if plain[1] is not given[1]:
        given[1].detach().copy_(plain[1])
    return y


def _describe_update(*given: Any) -> Prepared:
    x, state, weight, bias, positions, indices, _, dilation = given
    arguments.check_update(x, state, weight, bias, positions, indices, dilation)
    if not x.numel():
        return lambda x, *_: new_result(x)
    if any(map(operator.is_not, _resolved(given[:6]), given)):
        return _update_resolved
    launch = _update_launch(*given)
    if indices is None or not indices.is_cpu:  # reading a GPU's would wait for it
        return launch

    def checked(*given: Any) -> Any:
        arguments.check_distinct(given[5].tolist(), given[1].shape[0])
        return launch(*given)

    return checked


FORWARD, BACKWARD, UPDATE = Calls(_describe_forward), Calls(_describe_backward), Calls(_describe_update)
forward, update = FORWARD.function(), UPDATE.function()
# It gives None for a call that needs the operator.
backward = BACKWARD.function(otherwise=lambda *_: None)
