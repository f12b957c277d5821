"""Runs the kernels on real tensors, unseen by autograd. A call like an earlier one allocates and launches at once."""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch

from depthwise import arrays
from depthwise.arrays import Tensor
from depthwise.arrays.pytorch_storage import has_memory, refuse_freed
from depthwise.engine.calls import Call
from depthwise.engine.gradient_calls import GradientCall, GradientLaunch
from depthwise.engine.replay import table
from depthwise.problem.layer import FULL_ALIGNMENT
from depthwise.runtimes.base import Launch
from depthwise.torch import layers, memory, streams
from depthwise.torch.geometry import Geometry, Sizes, WeightForm, are_readable, dense, is_walkable, strides_of

_REMEMBERED = 4096
_Value = TypeVar("_Value")


def remember(known: dict[Hashable, _Value], key: Hashable, value: _Value) -> _Value:
    if len(known) >= _REMEMBERED:
        known.clear()
    known[key] = value
    return value


def facts(tensor: torch.Tensor) -> Hashable:
    """All that a bound launch assumes of a tensor, apart from its having memory, which each call must check."""
    at = tensor.data_ptr()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg(), at and at % FULL_ALIGNMENT + 1


def _view(image: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return image.detach().movedim(1, -1) if channels_last else image.detach()


def _inspect(tensor: torch.Tensor, name: str) -> Tensor:
    return arrays.inspect(tensor.detach(), name)


class Convolution:
    """A convolution, plain or transposed, for tensors with the same `facts` as these."""

    def __init__(
        self,
        is_transposed: bool,
        x: torch.Tensor,
        w: torch.Tensor,
        bias: torch.Tensor | None,
        shape: Sizes,
        geometry: Geometry,
    ) -> None:
        self.layer = layers.convolution(is_transposed, x, w, bias, shape, geometry)
        self.shape, self.strides = tuple(shape), strides_of(shape, geometry.channels_last)
        self.channels_last, self.dtype = geometry.channels_last, x.dtype
        self.stream, self.empty = streams.source(x.device), memory.allocator(x.device)
        self.copies_x, self.copies_w = not is_walkable(x, self.channels_last), not are_readable(w)
        self.launch: Launch | None = None

    def allocate(self) -> torch.Tensor:
        try:
            return self.empty(self.shape, self.strides, self.dtype)
        except RuntimeError as error:
            if "memory" not in str(error) and "alloc" not in str(error):
                raise
            raise memory.OutOfMemoryError(f"there is no memory for a result of shape {self.shape}: {error}") from error

    def run(
        self, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, y: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A given `y` is one from `allocate`."""
        # Copied here, and not by `Call`, they leave a launch that can be repeated.
        if self.copies_x:
            x = dense(x, self.channels_last)
        if self.copies_w:
            w = w.contiguous()
        if y is None:
            y = self.allocate()
        if launch := self.launch:
            w_at = w.data_ptr()
            launch(self.stream(), x.data_ptr(), w_at, w_at if bias is None else bias.data_ptr(), y.data_ptr())
            return y
        data = _inspect(_view(x, self.channels_last), "input")
        call = Call(self.layer, data.runtime, data)
        call.stream = self.stream()
        weights = (_inspect(w, "weight"), None if bias is None else _inspect(bias, "bias"))
        if replay := call.run(_view(y, self.channels_last), weights)[1]:
            self.launch = replay.launch
        return y


class WeightGradient:
    """The gradients of the weights and bias, for tensors with the same `facts` as these."""

    def __init__(self, x: torch.Tensor, grad: torch.Tensor, form: WeightForm, geometry: Geometry) -> None:
        self.layer, self.form = layers.weight_gradient(x, grad, form, geometry), form
        self.channels_last = geometry.channels_last
        self.stream, self.empty = streams.source(x.device), memory.allocator(x.device)
        self.copies_x, self.copies_grad = (not is_walkable(each, self.channels_last) for each in (x, grad))
        self.sum_dtype = torch.promote_types(x.dtype, torch.float32)
        self.sums_in_x = x.numel() * x.itemsize // self.sum_dtype.itemsize
        self.bound: GradientLaunch | None = None

    def run(
        self, x: torch.Tensor, grad: torch.Tensor, spare: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`spare` is a new tensor of x's size and type, which may be overwritten."""
        if self.copies_x:
            x = dense(x, self.channels_last)
        if self.copies_grad:
            grad = dense(grad, self.channels_last)
        shape, strides, dtype, bias_dtype = self.form
        grad_w = self.empty(shape, strides, dtype)
        grad_bias = None if bias_dtype is None else self.empty(shape[:1], (1,), bias_dtype)
        if self.bound:
            launch, count = self.bound
            if spare is None or count > self.sums_in_x:
                spare = self.empty((count,), (1,), self.sum_dtype) if count else grad_w
            w_at = grad_w.data_ptr()
            bias_at = w_at if grad_bias is None else grad_bias.data_ptr()
            launch(self.stream(), x.data_ptr(), grad.data_ptr(), spare.data_ptr(), w_at, bias_at)
            return grad_w, grad_bias
        data = _inspect(_view(x, self.channels_last), "input")
        call = GradientCall(self.layer, data.runtime, data)
        call.stream = self.stream()
        results = (_inspect(grad_w, "weight"), None if grad_bias is None else _inspect(grad_bias, "bias"))
        bound = call.run(_inspect(_view(grad, self.channels_last), "grad"), *results)
        if not (x.is_neg() or grad.is_neg()):  # `inspect` has negated a copy
            self.bound = bound
        return grad_w, grad_bias


_known: dict[Hashable, Any] = table()


def convolution(
    is_transposed: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, shape: Sizes, geometry: Geometry
) -> torch.Tensor:
    if not (has_memory(x) and has_memory(w) and has_memory(bias)):
        refuse_freed(input=x, weight=w, bias=bias)
    key = (is_transposed, shape, geometry, facts(x), facts(w), bias is None or facts(bias))
    known: Convolution | None = _known.get(key)
    if known is None:
        known = remember(_known, key, Convolution(is_transposed, x, w, bias, shape, geometry))
    return known.run(x, w, bias)


def weight_gradient(
    x: torch.Tensor, grad: torch.Tensor, form: WeightForm, geometry: Geometry
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not (has_memory(x) and has_memory(grad)):
        refuse_freed(input=x, grad=grad)
    key = (form, geometry, facts(x), facts(grad))
    known: WeightGradient | None = _known.get(key)
    if known is None:
        known = remember(_known, key, WeightGradient(x, grad, form, geometry))
    return known.run(x, grad)
