"""The primitive that stands in for `jax.lax`'s convolution where that is depthwise, with its transformation rules.

It has the same parameters and types. Each rule is JAX's own, with the convolutions that it makes replaced in turn.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla

from depthwise.jax import handler, lowering, translation
from depthwise.jax.rewriting import Rewriter

_stock_p = lax.conv_general_dilated_p
depthwise_conv_p = Primitive("depthwise_conv")


def _replace(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive is not _stock_p:
        return eqn
    lhs, rhs, result = (each.aval for each in (*eqn.invars, *eqn.outvars))
    is_ours = translation.is_depthwise(lhs, rhs, result, eqn.params)
    return eqn.replace(primitive=depthwise_conv_p) if is_ours else eqn


_rewriter = Rewriter(_replace)


# A function is pickled by its name. The rewriter's bound method would bring its cache, which cannot be pickled.
def call_converted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with each depthwise convolution in it replaced."""
    return _rewriter.call(function, *args, **kwargs)


def _transpose_lhs(cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    is_weight_gradient = params["batch_group_count"] == lhs.aval.shape[params["dimension_numbers"].lhs_spec[0]] > 1
    if is_weight_gradient and cotangent.dtype == rhs.dtype:
        # JAX would use the images of `rhs` as filters. The layer whose weight gradient this is has smaller ones.
        cotangent, rhs, params = rhs, cotangent, _forward_params(lhs.aval, rhs, cotangent, params)
    transposed = jax.linear_transpose(lambda lhs: _stock_p.bind(lhs, rhs, **params), lhs.aval)
    return call_converted(transposed, cotangent)[0]


def _transpose_rhs(cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    transposed = jax.linear_transpose(lambda rhs: _stock_p.bind(lhs, rhs, **params), rhs.aval)
    return call_converted(transposed, cotangent)[0]


def _forward_params(x: Any, grad: Any, w: Any, params: Any) -> Any:
    """Return the parameters of the layer whose weight gradient is the convolution with these."""
    x_spec, grad_spec, w_spec = ((spec[1], spec[0], *spec[2:]) for spec in params["dimension_numbers"])
    stride, dilation, padding = params["rhs_dilation"], params["window_strides"], []
    for axis, (before, _) in enumerate(params["padding"]):
        last_read = (grad.shape[grad_spec[2 + axis]] - 1) * stride[axis]
        last_read += (w.shape[w_spec[2 + axis]] - 1) * dilation[axis] - before
        padding.append((before, last_read - (x.shape[x_spec[2 + axis]] - 1) * params["lhs_dilation"][axis]))
    return params | {
        "window_strides": stride,
        "rhs_dilation": dilation,
        "padding": tuple(padding),
        "dimension_numbers": lax.ConvDimensionNumbers(x_spec, w_spec, grad_spec),
        "feature_group_count": params["batch_group_count"],
        "batch_group_count": 1,
        "out_sharding": params["out_sharding"] and jax.typeof(grad).sharding,
    }


depthwise_conv_p.def_impl(functools.partial(xla.apply_primitive, depthwise_conv_p))
depthwise_conv_p.def_effectful_abstract_eval(_stock_p.abstract_eval)
ad.defbilinear(depthwise_conv_p, _transpose_lhs, _transpose_rhs)
batching.fancy_primitive_batchers[depthwise_conv_p] = functools.partial(
    call_converted, batching.fancy_primitive_batchers[_stock_p]
)
mlir.register_lowering(depthwise_conv_p, lowering.lower_to_xla)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(depthwise_conv_p, functools.partial(lowering.lower_to_kernels, _platform), _platform)
handler.register()
