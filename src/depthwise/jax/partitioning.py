"""Runs a call on each device's share of the batch and the channels, so that XLA need not gather them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh

from depthwise import dtypes
from depthwise.jax import handler, shares
from depthwise.jax.calls import Call, Role
from depthwise.jax.shares import Cut
from depthwise.jax.tracing import lower_without_mesh
from depthwise.problem.arguments import Shape
from depthwise.storage.fingerprint import FINGERPRINT

Devices = tuple[Any, ...]
# The one axis of the mesh on which the shares run.
_DEVICES = "devices"


def partitioned_call(devices: Devices, call: Call, platform: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """Emit a call in a program for several devices. Its kernels are compiled once XLA has settled the shardings."""

    # JAX takes only the result's type from this function.
    @custom_partitioning  # type: ignore[untyped-decorator]
    def whole(first: jax.Array, second: jax.Array, identity: jax.Array) -> jax.Array:
        return jnp.zeros(call.shape(call.roles[2]), first.dtype)

    multiplier = {"m": call.multiplier} if call.multiplier > 1 else {}
    whole.def_partition(
        functools.partial(_partition, call, platform, devices),
        functools.partial(_infer, call, devices),
        decode_shardings=False,
        sharding_rule=_sharding_rule(call),
        **multiplier,
    )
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


def _cuts(call: Call, devices: Devices, arrays: Sequence[Any]) -> tuple[Cut, Cut]:
    """Choose how to cut the batch and the channels, given the arrays' shardings. Spatial axes are never cut."""
    x, w, y = (arrays[call.roles.index(role)] for role in ("x", "w", "y"))
    batch = shares.first_usable((shares.cut_of(each, 0, devices) for each in (x, y)), call.batch, shares.uncut(devices))
    offered = (shares.cut_of(each, axis, devices) for each, axis in ((x, 1), (y, 1), (w, 0)))
    return batch, shares.first_usable(offered, call.channels, batch)


def _sharding(call: Call, role: Role, cuts: tuple[Cut, Cut], devices: Devices) -> Any:
    return shares.sharding(cuts[1:] if role == "w" else cuts, 2 + len(call.taps), devices)


def _infer(call: Call, devices: Devices, _: Mesh, operands: Any, result: Any) -> Any:
    """Return the result's sharding to GSPMD, the older partitioner, which does not read `_sharding_rule`."""
    return _sharding(call, call.roles[2], _cuts(call, devices, (*operands[:2], None)), devices)


def _partition(call: Call, platform: str, devices: Devices, _: Mesh, operands: Any, result: Any) -> tuple[Any, ...]:
    """Return the function that each device runs, and the shardings that it needs."""
    batch, channels = cuts = _cuts(call, devices, (*operands[:2], result))
    is_summed = call.computes == "weight_gradient" and batch.parts > 1
    local = call._replace(
        batch=call.batch // batch.parts,
        channels=call.channels // channels.parts,
        # The devices' sums are added up before they are rounded.
        result_dtype=dtypes.accumulator(call.dtype) if is_summed else call.dtype,
    )
    # The devices of a group hold the same channels, and between them the whole batch.
    rows = shares.device_grid(cuts).reshape(batch.parts, -1)
    groups = tuple(map(tuple, rows.T.tolist())) if is_summed else ()

    def on_each_device(first: jax.Array, second: jax.Array, identity: jax.Array) -> jax.Array:
        return _share_p.bind(first, second, call=local, platform=platform, groups=groups)

    first, second, out = (_sharding(call, role, cuts, devices) for role in call.roles)
    return Mesh(devices, (_DEVICES,)), on_each_device, out, (first, second, shares.sharding((), 1, devices))


def _share_type(first: Any, second: Any, *, call: Call, **_: Any) -> Any:
    return first.update(shape=call.shape(call.roles[2]))


def _lower_share(context: Any, *operands: Any, call: Call, platform: str, groups: tuple[Shape, ...]) -> Any:
    def share(first: jax.Array, second: jax.Array) -> jax.Array:
        result = handler.ffi_call(call, platform, first, second)
        return jax.lax.psum(result, _DEVICES, axis_index_groups=groups).astype(first.dtype) if groups else result

    return lower_without_mesh(share, context, *operands)


# One device's share is a primitive, since JAX traces the callback's function under the program's mesh.
_share_p = Primitive("depthwise_conv_share")
_share_p.def_abstract_eval(_share_type)
mlir.register_lowering(_share_p, _lower_share)
