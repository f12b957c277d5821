"""Turns the primitive into calls of the kernels when JAX compiles a program, or else into XLA's own convolution."""

from typing import Any

import jax
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir

from depthwise.jax import handler, partitioning, translation
from depthwise.jax.calls import Call
from depthwise.jax.tracing import lower_without_mesh


def lower_to_xla(context: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    return mlir.lower_fun(jax.lax.conv_general_dilated_p.bind, multiple_results=False)(context, lhs, rhs, **params)


def lower_to_kernels(platform: str, context: Any, lhs: Any, rhs: Any, **params: Any) -> Any:
    module, [result] = context.module_context, context.avals_out
    devices = module.axis_context
    if isinstance(devices, mlir.SPMDAxisContext):
        # Within `shard_map`, a call can run only if it sees one device's arrays.
        is_local = can_run = set(devices.manual_axes) == set(devices.mesh.axis_names)
    else:
        is_local = devices.num_devices == 1
        can_run = is_local or devices.abstract_mesh is not None
    # An exported program must run where this library is not installed.
    if module.lowering_parameters.for_export or not can_run:
        return lower_to_xla(context, lhs, rhs, **params)
    emit = handler.ffi_call if is_local else partitioning.partitioned_call

    def run(call: Call, first: jax.Array, second: jax.Array) -> jax.Array:
        return emit(call, platform, first, second)

    def convolve(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return translation.convolve(run, lhs, rhs, result, params)

    [out] = lower_without_mesh(convolve, context, lhs, rhs)
    return [lower_with_sharding_in_types(context, out, result)]
