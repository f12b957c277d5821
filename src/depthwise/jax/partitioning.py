"""Runs a call on each device's share of the batch and the channels, so that XLA need not gather them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from depthwise import dtypes
from depthwise.jax import handler
from depthwise.jax.calls import Call, Role
from depthwise.jax.tracing import lower_without_mesh
from depthwise.storage.fingerprint import FINGERPRINT


def partitioned_call(call: Call, platform: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """Emit a call in a program for several devices. Its kernels are compiled once XLA has settled the shardings."""

    # JAX takes only the result's type from this function.
    @custom_partitioning  # type: ignore[untyped-decorator]
    def whole(first: jax.Array, second: jax.Array, identity: jax.Array) -> jax.Array:
        return jnp.zeros(call.shape(call.roles[2]), first.dtype)

    multiplier = {"m": call.multiplier} if call.multiplier > 1 else {}
    whole.def_partition(functools.partial(_partition, call, platform), sharding_rule=_sharding_rule(call), **multiplier)
    # JAX's compilation cache cannot see into the callback, and would confuse layers that differ only in their padding.
    identity = np.array([handler.content_hash(f"{call} {FINGERPRINT}")], np.int64).view(np.uint8)
    return whole(first, second, identity)


def _sharding_rule(call: Call) -> str:
    """Tell XLA that only the batch and the channels are common to the arrays."""
    filters = "(c m)" if call.multiplier > 1 else "c"
    leading = {"x": "n c", "w": f"{filters} unit", "y": f"n {filters}"}
    first, second, result = (
        " ".join([leading[role], *(f"{role}{axis}" for axis in range(len(call.taps)))]) for role in call.roles
    )
    return f"{first}, {second}, identity -> {result}"


def _mesh_axes(mesh: Mesh, size: int, entries: Sequence[Any], taken: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the axes of the first of some entries of partition specs that cuts a size into equal parts."""
    for entry in entries:
        names = entry if isinstance(entry, tuple) else (entry,)
        axes = tuple(name for name in names if name is not None and name not in taken)
        if axes and size % math.prod(mesh.shape[name] for name in axes) == 0:
            return axes
    return ()


def _partition(call: Call, platform: str, mesh: Mesh, operands: Any, result: Any) -> tuple[Any, ...]:
    """Return the function that each device runs, and the shardings that it needs. Spatial axes are never cut."""
    x, w, y = (
        getattr((*operands[:2], result)[call.roles.index(role)].sharding, "spec", (None, None))
        for role in ("x", "w", "y")
    )
    batch_axes = _mesh_axes(mesh, call.batch, (x[0], y[0]))
    channel_axes = _mesh_axes(mesh, call.channels, (x[1], y[1], w[0]), batch_axes)
    is_summed = call.computes == "weight_gradient" and bool(batch_axes)
    local = call._replace(
        batch=call.batch // math.prod(mesh.shape[name] for name in batch_axes),
        channels=call.channels // math.prod(mesh.shape[name] for name in channel_axes),
        # The devices' sums are added up before they are rounded.
        result_dtype=dtypes.accumulator(call.dtype) if is_summed else call.dtype,
    )

    def on_each_device(first: jax.Array, second: jax.Array, identity: jax.Array) -> jax.Array:
        return _share_p.bind(first, second, call=local, platform=platform, summed_axes=batch_axes * is_summed)

    def sharding(role: Role) -> NamedSharding:
        axes = (channel_axes,) if role == "w" else (batch_axes, channel_axes)
        return NamedSharding(mesh, PartitionSpec(*(each or None for each in axes)))

    first, second, out = map(sharding, call.roles)
    return mesh, on_each_device, out, (first, second, NamedSharding(mesh, PartitionSpec()))


def _share_type(first: Any, second: Any, *, call: Call, **_: Any) -> Any:
    return first.update(shape=call.shape(call.roles[2]))


def _lower_share(context: Any, *operands: Any, call: Call, platform: str, summed_axes: tuple[str, ...]) -> Any:
    def share(first: jax.Array, second: jax.Array) -> jax.Array:
        return jax.lax.psum(handler.ffi_call(call, platform, first, second), summed_axes).astype(first.dtype)

    return lower_without_mesh(share, context, *operands)


# One device's share is a primitive, since JAX traces the callback's function under the program's mesh.
_share_p = Primitive("depthwise_conv_share")
_share_p.def_abstract_eval(_share_type)
mlir.register_lowering(_share_p, _lower_share)
