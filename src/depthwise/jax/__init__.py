"""Depthwise convolution for JAX: `jax.lax`'s function, and `convert` for any function that calls it."""

try:
    import jax  # noqa: F401
except ImportError as error:
    raise ImportError("depthwise.jax needs JAX; install it with: pip install jax") from error

from depthwise.jax.functions import conv_general_dilated, convert

__all__ = ["conv_general_dilated", "convert"]
