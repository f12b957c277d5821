"""Lowers a function of plain arrays, whatever mesh and settings the program around it has."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir


def lower_without_mesh(function: Callable[..., jax.Array], context: Any, *operands: Any) -> Any:
    """Emit a function's operations with no shardings, where a mesh with explicit axes would give one to each."""
    # The types are settled. `jax.enable_x64` may have ended since, and never held on the threads of XLA's compiler.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.enable_x64(True):
        plain = [jax.core.ShapedArray(each.shape, each.dtype) for each in context.avals_in]
        return mlir.lower_fun(function, multiple_results=False)(context.replace(avals_in=plain), *operands)
