"""The two public functions."""

import functools
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from depthwise.errors import ArgumentTypeError
from depthwise.jax.primitive import call_converted

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Compute `jax.lax.conv_general_dilated`, with this library's kernels if the convolution is depthwise.

    The arguments, the result's type and the errors are `jax.lax`'s. Sums are made in float32, or for float64 data in
    float64, whatever the `precision`.
    """
    geometry = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    groups = (feature_group_count, batch_group_count)
    options = _hashable((*geometry, *groups, precision, preferred_element_type, out_sharding))
    return _convolve(lhs, rhs, options, tuple(map(type, jax.tree.leaves(options))))


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        return _hashable(value.tolist())
    if isinstance(value, jax.lax.ConvDimensionNumbers):
        return value._make(map(_hashable, value))
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


# A repeated call outside `jit` finds its compiled program here, and is not traced again.
@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _convolve(lhs: jax.Array, rhs: jax.Array, options: tuple[Any, ...], types: tuple[type, ...]) -> jax.Array:
    """`types` is in the cache's key, since a stride of 1.0, which JAX refuses, equals one of 1."""
    return call_converted(jax.lax.conv_general_dilated, lhs, rhs, *options)


def convert(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Return a function that computes the same, with this library's kernels for each depthwise convolution in it.

    The function is traced at each call, as `jax.jit` would trace it, so it must be pure. Put `jax.jit` around the
    result to trace it only once. It must return its arrays in pytrees. Arguments, and the result's other leaves, may be
    any Python objects.
    """
    if not callable(function):
        raise ArgumentTypeError(f"function is {reprlib.repr(function)}; give a function or a callable model")

    @functools.wraps(function, updated=())
    def converted(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result: Result = call_converted(function, *args, **kwargs)
        return result

    return converted
