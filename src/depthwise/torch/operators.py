"""The operators in `torch.ops.depthwise`, with their fake and vmap rules. `autograd` adds their derivatives.

They take batched tensors. The result's shape and memory format are arguments, so no compiler's choice of the inputs'
strides can make the fake result differ from the real one.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from depthwise.torch import flops, launches, layers, native
from depthwise.torch.geometry import Geometry, WeightForm, strides_of

_GEOMETRY = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool channels_last, bool may_round_weights"
_CONVOLUTION = f"(Tensor input, Tensor weight, Tensor? bias, SymInt[] shape, {_GEOMETRY}) -> Tensor"
# With no `bias_dtype`, the second result is empty.
_WEIGHT_GRADIENT = (
    "(Tensor input, Tensor grad, SymInt[] shape, SymInt[] strides, ScalarType dtype, ScalarType? bias_dtype, "
    f"{_GEOMETRY}) -> (Tensor, Tensor)"
)
# Inductor then lays an input out in the format that was traced, and no launch has to copy it.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)

LIBRARY = torch.library.Library("depthwise", "FRAGMENT")  # type: ignore[no-untyped-call]


def _tuples(values: Sequence[Any]) -> list[Any]:
    return [tuple(value) if isinstance(value, list) else value for value in values]


def geometry_of(settings: Sequence[Any]) -> Geometry:
    """The geometry at the end of an operator's arguments."""
    return Geometry(*_tuples(settings[-len(Geometry._fields) :]))


def form_of(settings: Sequence[Any]) -> WeightForm:
    """The form that follows `weight_gradient`'s tensors."""
    return WeightForm(*_tuples(settings[: len(WeightForm._fields)]))


def _is_concrete(*arguments: Any) -> bool:
    lists = [each.shape if isinstance(each, torch.Tensor) else each for each in arguments]
    return all(isinstance(size, int) for each in lists if isinstance(each, list | tuple) for size in each)


def _fake_convolve(is_transposed: bool, x: Any, w: Any, bias: Any, shape: list[int], *settings: Any) -> Any:
    geometry = geometry_of(settings)
    if _is_concrete(x, w, bias, shape, *settings):  # symbolic sizes are checked when the kernel runs
        layers.convolution(is_transposed, x, w, bias, tuple(shape), geometry)
    return x.new_empty_strided(shape, strides_of(shape, geometry.channels_last))


def _fake_correlate(x: Any, grad: Any, *settings: Any) -> tuple[torch.Tensor, torch.Tensor]:
    form = form_of(settings)
    if _is_concrete(x, grad, *settings):
        layers.weight_gradient(x, grad, form, geometry_of(settings))
    grad_w = x.new_empty_strided(form.shape, form.strides, dtype=form.dtype)
    return grad_w, grad_w.new_empty(0 if form.bias_dtype is None else form.shape[0], dtype=form.bias_dtype)


def _folded(tensor: Any, mapped: int | None, count: int, axis: int) -> Any:
    """The tensor with its mapped axis merged into `axis`, outermost."""
    if tensor is None:
        return None
    stacked = tensor.expand(count, *tensor.shape) if mapped is None else tensor.movedim(mapped, 0)
    return stacked.movedim(0, axis).flatten(axis, axis + 1)


def _map_convolve(
    is_transposed: bool, info: Any, mapped: Any, x: Any, w: Any, bias: Any, shape: list[int], *settings: Any
) -> tuple[torch.Tensor, int]:
    # Samples that share their weights are more images, and those that do not are more channels.
    count, axis = info.batch_size, int(mapped[1] is not None or mapped[2] is not None)
    if axis:
        w, bias = _folded(w, mapped[1], count, 0), _folded(bias, mapped[2], count, 0)
    whole = [size * count if index == axis else size for index, size in enumerate(shape)]
    y = CONVOLUTIONS[is_transposed](_folded(x, mapped[0], count, axis), w, bias, whole, *settings)
    return y.unflatten(axis, (count, shape[axis])), axis


def _map_correlate(info: Any, mapped: Any, x: Any, grad: Any, *settings: Any) -> tuple[Any, Any]:
    count, form = info.batch_size, form_of(settings)
    shape = (count * form.shape[0], *form.shape[1:])
    whole = form._replace(shape=shape, strides=strides_of(shape, False))
    x, grad = _folded(x, mapped[0], count, 1), _folded(grad, mapped[1], count, 1)
    results = WEIGHT_GRADIENT(x, grad, *whole, *geometry_of(settings))
    return tuple(each.unflatten(0, (count, each.shape[0] // count)) for each in results), (0, 0)


def _define(name: str, schema: str, calls: native.Calls, rules: Sequence[Any], *leading: bool) -> Any:
    fake, mapped = (functools.partial(rule, *leading) for rule in rules)
    torch.library.define(f"depthwise::{name}", schema, lib=LIBRARY, tags=_TAGS)
    operator = getattr(torch.ops.depthwise, name).default
    native.register(operator, calls)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    torch.library.register_vmap(operator, mapped, lib=LIBRARY)
    return operator


_RULES = (_fake_convolve, _map_convolve)
# Indexed by whether it is transposed. The transposed one is also the other's input gradient.
CONVOLUTIONS = (
    _define("convolution", _CONVOLUTION, launches.CONVOLUTIONS[False], _RULES, False),
    _define("transposed_convolution", _CONVOLUTION, launches.CONVOLUTIONS[True], _RULES, True),
)
WEIGHT_GRADIENT = _define(
    "weight_gradient", _WEIGHT_GRADIENT, launches.WEIGHT_GRADIENT, (_fake_correlate, _map_correlate)
)
flops.register()
