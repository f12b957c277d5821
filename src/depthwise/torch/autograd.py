"""The operators, differentiable to any order: in reverse mode, in forward mode and under `torch.func`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from depthwise.torch import derivatives, operators
from depthwise.torch.geometry import Geometry, Signature, Sizes, WeightForm
from depthwise.torch.modes import is_transformed


@dataclass(frozen=True)
class _Arguments:
    """Hides the arguments that are no tensors from `torch.func`, which would flatten their tuples."""

    values: tuple[Any, ...]


def convolution(
    is_transposed: bool, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, shape: Sizes, geometry: Geometry
) -> torch.Tensor:
    y: torch.Tensor
    if is_transformed():
        apply: Callable[..., torch.Tensor] = _Convolution.apply
        if torch.compiler.is_dynamo_compiling():  # it would trace `forward` alone, and lose the other rules
            apply = torch.compiler.disable(apply)  # type: ignore[no-untyped-call]
        y = apply(x, w, bias, _Arguments((is_transposed, shape, geometry)))
    else:
        y = operators.CONVOLUTIONS[int(is_transposed)](x, w, bias, shape, *geometry)
    return y


def weight_gradient(
    x: torch.Tensor, grad: torch.Tensor, form: WeightForm, geometry: Geometry
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if is_transformed():
        grad_w, grad_bias = _WeightGradient.apply(x, grad, _Arguments((form, geometry)))  # type: ignore[no-untyped-call]
    else:
        grad_w, grad_bias = operators.WEIGHT_GRADIENT(x, grad, *form, *geometry)
    return grad_w, None if form.bias_dtype is None else grad_bias


OPERATIONS = derivatives.Operations(convolution, weight_gradient)


class _Convolution(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, rest: _Arguments) -> Any:
        is_transposed, shape, geometry = rest.values
        return operators.CONVOLUTIONS[int(is_transposed)](x, w, bias, shape, *geometry)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, w, bias, rest = inputs
        is_transposed, shape, geometry = rest.values
        ctx.call = Signature(is_transposed, tuple(x.shape), shape, WeightForm.of(w, bias), geometry)
        ctx.save_for_backward(x, w)
        ctx.save_for_forward(x, w)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, w), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return *derivatives.gradients(OPERATIONS, ctx.call, x, w, grad, wanted), *[None] * (len(wanted) - 3)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        (x, w), (dx, dw, dbias, _), call = ctx.saved_tensors, tangents, ctx.call
        first = convolution(call.is_transposed, dx, w, dbias, call.y_shape, call.geometry)
        return first + convolution(call.is_transposed, x, dw, None, call.y_shape, call.geometry)


class _WeightGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, grad: torch.Tensor, rest: _Arguments) -> Any:
        form, geometry = rest.values
        return operators.WEIGHT_GRADIENT(x, grad, *form, *geometry)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, grad, rest = inputs
        ctx.form, ctx.geometry = rest.values
        ctx.save_for_backward(x, grad)
        ctx.save_for_forward(x, grad)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[torch.Tensor | None, ...]:
        (x, grad), (w, bias), wanted = ctx.saved_tensors, cotangents, ctx.needs_input_grad
        bias = None if ctx.form.bias_dtype is None else bias
        return (
            convolution(True, grad, w, None, tuple(x.shape), ctx.geometry) if wanted[0] else None,
            convolution(False, x, w, bias, tuple(grad.shape), ctx.geometry) if wanted[1] else None,
            *[None] * (len(wanted) - 2),
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[torch.Tensor, torch.Tensor]:
        (x, grad), (dx, dgrad, _) = ctx.saved_tensors, tangents
        first, dbias = weight_gradient(x, dgrad, ctx.form, ctx.geometry)
        second = weight_gradient(dx, grad, ctx.form._replace(bias_dtype=None), ctx.geometry)[0]
        return first + second, first.new_empty(0) if dbias is None else dbias


def _save_convolution(is_transposed: bool, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, w, bias, shape, *settings = inputs
    geometry = operators.geometry_of(settings)
    ctx.call = Signature(is_transposed, tuple(x.shape), tuple(shape), WeightForm.of(w, bias), geometry)
    ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None)


def _save_weight_gradient(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, grad, *settings = inputs
    ctx.form, ctx.geometry = operators.form_of(settings), operators.geometry_of(settings)
    ctx.save_for_backward(x, grad)


for _operator, _backward, _save in (
    (operators.CONVOLUTIONS[False], _Convolution.backward, functools.partial(_save_convolution, False)),
    (operators.CONVOLUTIONS[True], _Convolution.backward, functools.partial(_save_convolution, True)),
    (operators.WEIGHT_GRADIENT, _WeightGradient.backward, _save_weight_gradient),
):
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=operators.LIBRARY)
