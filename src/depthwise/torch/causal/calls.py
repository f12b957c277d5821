"""Runs the causal kernels on real tensors, unseen by autograd. A call is cached by how its tensors lie."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from depthwise.arrays.pytorch_storage import holds, resolved, span
from depthwise.engine import lower
from depthwise.engine.dispatch import CachedCall, Dispatcher
from depthwise.executable import Buffer
from depthwise.kernels.causal.frame import Filter
from depthwise.kernels.causal.update import Update, UpdateSizes
from depthwise.kernels.recipe import Recipe
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes import Runtime
from depthwise.selection import causal
from depthwise.torch import memory
from depthwise.torch.causal import arguments
from depthwise.torch.causal.arguments import FLOATS, INTEGERS
from depthwise.torch.geometry import strides_of
from depthwise.torch.memory import Form

_passes = Dispatcher[CachedCall](4096, follows_tuning=False)
# Beside each update are the bytes that its tensors span, in the order of the arguments.
_updates = Dispatcher[tuple[CachedCall, tuple[int, ...]]](4096, follows_tuning=False)


def _cached_call(
    recipe: Recipe[Any], sizes: Any, runtime: Runtime, inputs: dict[str, Tensor | None], results: dict[str, Form]
) -> CachedCall:
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    buffers = [
        Buffer(name, "output" if name == "state" else "input", span(each), math.gcd(FULL_ALIGNMENT, each.data_ptr()))
        for name, each in given.items()
    ]
    for name, form in results.items():
        buffers.append(Buffer(name, "output", math.prod(form.shape) * form.dtype.itemsize, FULL_ALIGNMENT))
    runner = runtime.prepare(lower.single(recipe, sizes, buffers, runtime), {})
    return memory.cached_call(runner, given["x"].device, results.values())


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


class _Inputs:
    """The arguments of a forward or backward pass, as the kernels take them. They are checked, and have memory."""

    __slots__ = ("bias", "dilation", "given", "ids", "initial", "inner", "key", "silu", "weight", "x")

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor | None,
        initial: Tensor | None,
        silu: bool,
        dilation: int,
    ) -> None:
        self.inner = 1 if is_channels_last(x) else 2
        # The result follows the strides of x as it was given.
        self.given, self.x = x, _walkable(x, x, self.inner)
        self.weight = weight = _parameter(weight, x)
        self.bias = bias = None if bias is None else _parameter(bias, x)
        self.ids = ids = None if ids is None else _dense(ids)
        self.initial = initial = None if initial is None else _as(initial, x.dtype).resolve_neg()
        self.silu, self.dilation, address = silu, dilation, self.x.data_ptr()
        self.key = (
            (x.shape, x.stride(), x.dtype, x.device, address % FULL_ALIGNMENT, self.inner),
            (weight.shape, weight.dtype, bias is None or bias.dtype, silu, dilation),
            (ids is None or ids.dtype, initial is None or initial.stride()),
        )

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.weight, self.bias, self.ids, self.initial

    def describe(self, dy: Tensor | None) -> CachedCall:
        """Return the forward pass, or with `dy` the backward pass."""
        x, runtime, filter = (
            self.x,
            memory.runtime_of(self.x.device, "x"),
            _filter(self.x, self.weight, self.bias, self.silu, self.dilation),
        )
        out = Form(tuple(x.shape), result_strides(self.given), x.dtype)
        views = [causal.View(x.stride(), x.data_ptr()), causal.View(out.strides, 0)]
        inputs, results = dict(zip(("x", "w", "bias", "ids", "initial"), self.tensors, strict=True)), {"y": out}
        if dy is not None:
            views.append(causal.View(dy.stride(), dy.data_ptr()))
            (batch, dim, _), like_bias = x.shape, self.weight if self.bias is None else self.bias
            inputs["dy"] = dy
            results = {
                "dx": out,
                "grad_w": Form((dim, filter.width), (filter.width, 1), self.weight.dtype),
                "grad_bias": Form((dim,), (1,), like_bias.dtype),
            }
            if self.initial is not None:
                shape = (batch, dim, filter.history)
                results["dinitial"] = Form(shape, strides_of(shape, False), x.dtype)
        initial = None if self.initial is None else self.initial.stride()
        id_type = None if self.ids is None else INTEGERS[self.ids.dtype]
        recipe, sizes = causal.for_views(runtime.target, filter, x.shape, self.inner == 1, views, id_type, initial)
        return _cached_call(recipe, sizes, runtime, inputs, results)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dilation: int,
) -> Tensor:
    if not x.numel():
        return new_result(x)
    inputs = _Inputs(x, weight, bias, ids, initial, silu, dilation)
    return memory.launch(_passes.find(inputs.key, inputs.describe, None), inputs.tensors)[0]


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ids: Tensor | None,
    initial: Tensor | None,
    silu: bool,
    dilation: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight, the bias (even if there is none) and the initial states, in x's type."""
    (batch, dim, _), like_bias = x.shape, weight if bias is None else bias
    if not x.numel():
        dinitial = None if initial is None else x.new_zeros((batch, dim, arguments.history_of(weight, dilation)))
        return new_result(x), weight.new_zeros(weight.shape), like_bias.new_zeros(dim), dinitial
    inputs = _Inputs(x, weight, bias, ids, initial, silu, dilation)
    dy = _walkable(_as(dy, x.dtype), x, inputs.inner)
    call = _passes.find((inputs.key, dy.stride(), dy.data_ptr() % FULL_ALIGNMENT), inputs.describe, dy)
    dx, dweight, dbias, *rest = memory.launch(call, (*inputs.tensors, dy))
    return dx, _as(dweight, weight.dtype), _as(dbias, like_bias.dtype), None if initial is None else rest[0]


def _signature(tensor: Tensor | None) -> Hashable:
    return tensor is None or (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg())


def _describe_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    silu: bool,
    dilation: int,
) -> tuple[CachedCall, tuple[int, ...]]:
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
    return _cached_call(recipe, sizes, runtime, inputs, {"y": y}), tuple(map(span, inputs.values()))


def update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    silu: bool,
    dilation: int,
) -> Tensor:
    """One launch. The arguments are checked only when they lie a new way."""
    try:
        key = (
            _signature(x),
            _signature(state),
            _signature(weight),
            _signature(bias),
            _signature(positions),
            _signature(indices),
            silu,
            dilation,
        )
    except RuntimeError:  # a tensor has no strides, which the check explains
        key = None
    call, spans = _updates.get(key) or (None, ())
    tensors = (x, state, weight, bias, positions, indices)
    if call is None or not all(map(holds, tensors, spans)):
        arguments.check_update(*tensors, dilation)
        if not x.numel():
            return new_result(x)
        named = zip(arguments.UPDATE_NAMES, tensors, strict=True)
        plain: list[Any] = [None if tensor is None else resolved(tensor, name) for name, tensor in named]
        if any(map(operator.is_not, plain, tensors)):
            y = update(*plain, silu=silu, dilation=dilation)  # type: ignore[misc]
            if plain[1] is not state:
                state.detach().copy_(plain[1])
            return y
        call, spans = _updates.add(key, _describe_update(*tensors, silu, dilation))
    if indices is not None and indices.is_cpu:  # reading a GPU's would wait for it
        arguments.check_distinct(indices.tolist(), state.shape[0])
    address, kept, x_bytes, state_bytes = x.data_ptr(), state.data_ptr(), spans[0], spans[1]
    if address < kept + state_bytes and kept < address + x_bytes:  # x might change before it is read
        return update(x.clone(), state, weight, bias, positions, indices, silu, dilation)
    return memory.launch(call, tensors)[0]
