"""Turns the primitive into calls of the kernels when JAX compiles a program, or else into XLA's own convolution."""

import functools
from typing import Any

import jax
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir

from depthwise.jax import handler, partitioning, translation
from depthwise.jax.calls import Call
from depthwise.jax.tracing import lower_without_mesh


def lower_to_xla(context: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    return mlir.lower_fun(jax.lax.conv_general_dilated_p.bind, multiple_results=False)(context, lhs, rhs, **params)


def _devices(platform: str) -> partitioning.Devices:
    """A program may be lowered for a platform that this machine lacks."""
    try:
        return tuple(jax.devices(platform))
    except RuntimeError:
        return ()


def lower_to_kernels(platform: str, context: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    module, [result] = context.module_context, context.avals_out
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        # Within `shard_map`, a call can run only if it sees one device's arrays.
        count = 1
        can_run = all(name in axes.manual_axes or size == 1 for name, size in axes.mesh.shape.items())
    else:
        count, can_run = axes.num_devices, True
    # An exported program must run where this library is not installed.
    if module.lowering_parameters.for_export or not can_run or len(devices := _devices(platform)[:count]) < count:
        return lower_to_xla(context, lhs, rhs, **params)
    emit: Any = handler.ffi_call
    inner = context
    if count > 1:
        # `custom_partitioning` needs devices, though only to number them. A primitive that asked JAX for the program's
        # own would forbid it a second mesh, or an abstract one.
        inner = context.replace(module_context=module.replace(axis_context=mlir.ShardingContext(count, devices)))
        emit = functools.partial(partitioning.partitioned_call, devices)

    def run(call: Call, first: jax.Array, second: jax.Array) -> jax.Array:
        return emit(call, platform, first, second)

    def convolve(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return translation.convolve(run, lhs, rhs, result, params)

    [out] = lower_without_mesh(convolve, inner, lhs, rhs)
    return [lower_with_sharding_in_types(context, out, result)]
