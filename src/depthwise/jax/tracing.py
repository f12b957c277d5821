"""Lowers a function of plain arrays, whatever mesh the program around it has."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir


def lower_without_mesh(function: Callable[..., jax.Array], context: Any, *operands: Any) -> Any:
    """Emit a function's operations with no shardings, where a mesh with explicit axes would give one to each."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        plain = [jax.core.ShapedArray(each.shape, each.dtype) for each in context.avals_in]
        return mlir.lower_fun(function, multiple_results=False)(context.replace(avals_in=plain), *operands)
