"""Runs the causal kernels on real tensors, unseen by autograd. A launch is remembered by how its tensors lie."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from depthwise import runtimes
from depthwise.arrays.pytorch_storage import holds, resolved, span
from depthwise.engine import causal
from depthwise.errors import ArgumentError
from depthwise.kernels.causal.frame import Filter
from depthwise.kernels.causal.update import Update, UpdateSizes
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.base import Launch, Stream
from depthwise.torch import streams
from depthwise.torch.causal import arguments
from depthwise.torch.causal.arguments import FLOATS, INTEGERS
from depthwise.torch.launches import remember

_remembered: dict[Hashable, Any] = {}


class _Plan(NamedTuple):
    strides: tuple[int, ...]  # the result's
    stream: Callable[[], Stream]
    launch: Launch
    partials: int
    add_partials: Launch | None


class _UpdatePlan(NamedTuple):
    strides: tuple[int, ...]
    stream: Callable[[], Stream]
    launch: Launch
    spans: tuple[int, ...]  # of each tensor, in the order of the arguments


def _runtime(x: Tensor) -> runtimes.Runtime:
    if not (x.is_cuda or x.is_cpu) or (x.is_cuda and torch.version.hip):
        raise ArgumentError(f"x is on {x.device}; move it to the CPU or an NVIDIA GPU")
    return runtimes.get(f"cuda:{x.get_device()}" if x.is_cuda else "cpu")


def _filter(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Filter:
    bias_dtype = None if bias is None else FLOATS[bias.dtype]
    return Filter(weight.shape[1], FLOATS[x.dtype], FLOATS[weight.dtype], bias_dtype, silu)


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

    __slots__ = ("addresses", "bias", "ids", "initial", "inner", "key", "silu", "weight", "x")

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, initial: Tensor | None, silu: bool
    ) -> None:
        self.inner = 1 if is_channels_last(x) else 2
        self.x = x = _walkable(x, x, self.inner)
        self.weight = weight = _parameter(weight, x)
        self.bias = bias = None if bias is None else _parameter(bias, x)
        self.ids = ids = None if ids is None else _dense(ids)
        self.initial = initial = None if initial is None else _as(initial, x.dtype).resolve_neg()
        self.silu, address = silu, x.data_ptr()
        self.addresses = (
            address,
            weight.data_ptr(),
            address if bias is None else bias.data_ptr(),
            address if ids is None else ids.data_ptr(),
            address if initial is None or not initial.numel() else initial.data_ptr(),
        )
        self.key = (
            (x.shape, x.stride(), x.dtype, x.device, address % FULL_ALIGNMENT, self.inner),
            (weight.shape, weight.dtype, bias is None or bias.dtype, silu),
            (ids is None or ids.dtype, initial is None or initial.stride()),
        )

    def plan(self, strides: tuple[int, ...], dy: Tensor | None) -> _Plan:
        x, runtime, filter = self.x, _runtime(self.x), _filter(self.x, self.weight, self.bias, self.silu)
        views = [causal.View(x.stride(), x.data_ptr()), causal.View(strides, 0)]
        views += [] if dy is None else [causal.View(dy.stride(), dy.data_ptr())]
        initial = None if self.initial is None else self.initial.stride()
        id_type = None if self.ids is None else INTEGERS[self.ids.dtype]
        launch, parts = causal.bind(runtime, filter, x.shape, self.inner == 1, views, id_type, initial)
        add_partials = None if dy is None else causal.bind_totals(runtime, filter, x.shape[1], parts)
        return _Plan(strides, streams.source(x.device), launch, parts * x.shape[1] * (filter.width + 1), add_partials)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, initial: Tensor | None, silu: bool
) -> Tensor:
    if not x.numel():
        return new_result(x)
    inputs = _Inputs(x, weight, bias, ids, initial, silu)
    plan = _remembered.get(inputs.key) or remember(_remembered, inputs.key, inputs.plan(result_strides(x), None))
    y = x.new_empty_strided(x.shape, plan.strides)
    plan.launch(plan.stream(), *inputs.addresses, y.data_ptr())
    return y


def backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, initial: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight, the bias (even if there is none) and the initial states, in x's type."""
    (batch, dim, _), width, like_bias = x.shape, weight.shape[1], weight if bias is None else bias
    dinitial = None if initial is None else x.new_empty((batch, dim, width - 1))
    if not x.numel():
        dinitial = None if dinitial is None else dinitial.zero_()
        return new_result(x), weight.new_zeros(weight.shape), like_bias.new_zeros(dim), dinitial
    inputs = _Inputs(x, weight, bias, ids, initial, silu)
    dy = _walkable(_as(dy, x.dtype), x, inputs.inner)
    dy_at = dy.data_ptr()
    key = (inputs.key, dy.stride(), dy_at % FULL_ALIGNMENT)
    plan = _remembered.get(key) or remember(_remembered, key, inputs.plan(result_strides(x), dy))
    dx, dweight = x.new_empty_strided(x.shape, plan.strides), inputs.weight.new_empty((dim, width))
    dbias = (inputs.weight if inputs.bias is None else inputs.bias).new_empty(dim)
    partials = x.new_empty(plan.partials, dtype=torch.float64 if x.dtype is torch.float64 else torch.float32)
    stream, out, sums = plan.stream(), dx.data_ptr(), partials.data_ptr()
    states = out if dinitial is None else dinitial.data_ptr() or out
    plan.launch(stream, *inputs.addresses, out, dy_at, states, sums)
    assert plan.add_partials
    plan.add_partials(stream, sums, dweight.data_ptr(), dbias.data_ptr())
    return dx, _as(dweight, weight.dtype), _as(dbias, like_bias.dtype), dinitial


def _facts(tensor: Tensor | None) -> Hashable:
    return tensor is None or (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg())


def _plan_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    silu: bool,
) -> _UpdatePlan:
    batch, dim, length = (*x.shape, 1)[:3]
    strides = result_strides(x)
    problem = Update(
        _filter(x, weight, bias, silu),
        FLOATS[state.dtype],
        state.shape[2],
        length == 1,
        None if positions is None else INTEGERS[positions.dtype],
        None if indices is None else INTEGERS[indices.dtype],
    )
    steps = [*(*x.stride(), 0)[:3], *state.stride(), *(*strides, 0)[:3], *weight.stride()]
    steps += [0 if vector is None else vector.stride(0) for vector in (bias, positions, indices)]
    launch = causal.bind_update(_runtime(x), problem, batch, UpdateSizes(dim, length, state.shape[0], *steps))
    spans = tuple(map(span, (x, state, weight, bias, positions, indices)))
    return _UpdatePlan(strides, streams.source(x.device), launch, spans)


def update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    indices: Tensor | None,
    silu: bool,
) -> Tensor:
    """One launch. The arguments are checked only when they lie a new way."""
    try:
        key = (_facts(x), _facts(state), _facts(weight), _facts(bias), _facts(positions), _facts(indices), silu)
    except RuntimeError:  # a tensor has no strides, which the check explains
        key = None
    plan: _UpdatePlan | None = _remembered.get(key)
    tensors = (x, state, weight, bias, positions, indices)
    if plan is None or not all(map(holds, tensors, plan.spans)):
        arguments.check_update(*tensors)
        if not x.numel():
            return new_result(x)
        named = zip(arguments.UPDATE_NAMES, tensors, strict=True)
        plain: list[Any] = [None if tensor is None else resolved(tensor, name) for name, tensor in named]
        if any(map(operator.is_not, plain, tensors)):
            y = update(*plain, silu=silu)  # type: ignore[misc]
            if plain[1] is not state:
                state.detach().copy_(plain[1])
            return y
        plan = remember(_remembered, key, _plan_update(*tensors, silu))
    if indices is not None and indices.is_cpu:  # reading a GPU's would wait for it
        arguments.check_distinct(indices.tolist(), state.shape[0])
    address, kept, x_bytes, state_bytes = x.data_ptr(), state.data_ptr(), plan.spans[0], plan.spans[1]
    if address < kept + state_bytes and kept < address + x_bytes:  # x might change before it is read
        return update(x.clone(), state, weight, bias, positions, indices, silu)
    addresses = (
        address,
        weight.data_ptr(),
        address if bias is None else bias.data_ptr(),
        kept if state_bytes else address,
        address if positions is None else positions.data_ptr(),
        address if indices is None else indices.data_ptr(),
    )
    y = x.new_empty_strided(x.shape, plan.strides)
    plan.launch(plan.stream(), *addresses, y.data_ptr())
    return y
