"""Replaces equations in the jaxpr of a function, and in all the jaxprs that are nested in it."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

# These parameters hold custom derivative rules, which give their jaxpr only when it is first needed.
_LAZY_JAXPRS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "fun_jaxpr_thunk", "transpose_thunk")
# It marks the place of an array among a function's results.
_ARRAY = object()


class Rewriter:
    """Applies `replace` to every equation. It must return one with the same types, or else the equation itself."""

    def __init__(self, replace: Callable[[JaxprEqn], JaxprEqn]) -> None:
        self._replace = replace
        # JAX finds compiled programs by the identity of their jaxprs, so each is rewritten once. None means unchanged.
        self._rewritten = WeakKeyDictionary[Any, Any]()

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function with its equations replaced. Arguments and results that are no JAX arrays pass as they are."""
        leaves: list[Any] = []
        structures = []

        def arrays_of_result() -> list[jax.Array]:
            flat, structure = jax.tree.flatten(function(*args, **kwargs))
            leaves.extend(_ARRAY if isinstance(leaf, jax.Array) else leaf for leaf in flat)
            structures.append(structure)
            return [leaf for leaf in flat if isinstance(leaf, jax.Array)]

        closed = jax.make_jaxpr(arrays_of_result)()
        # A constant result comes back as a Python or NumPy value.
        arrays = map(jax.numpy.asarray, jax.core.eval_jaxpr(self._equations(closed.jaxpr), closed.consts))
        return structures[0].unflatten([next(arrays) if leaf is _ARRAY else leaf for leaf in leaves])

    def _equations(self, jaxpr: Jaxpr) -> Jaxpr:
        eqns = [self._equation(eqn) for eqn in jaxpr.eqns]
        return jaxpr if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)) else jaxpr.replace(eqns=eqns)

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        # A Pallas kernel's jaxpr goes to another compiler.
        if eqn.primitive.name == "pallas_call":
            return eqn
        params = {name: self._nested(value) for name, value in eqn.params.items()}
        params |= {name: self._lazy(params[name]) for name in _LAZY_JAXPRS if name in params}
        if isinstance(backward := params.get("bwd"), linear_util.WrappedFun):
            rule = functools.partial(self.call, backward.call_wrapped)
            params["bwd"] = linear_util.wrap_init(rule, debug_info=backward.debug_info)
        if eqn.primitive.name == "custom_vmap_call":
            params["rule"] = functools.partial(self.call, params["rule"])
        is_same = all(params[name] is value for name, value in eqn.params.items())
        return self._replace(eqn if is_same else eqn.replace(params=params))

    def _nested(self, value: Any) -> Any:
        if isinstance(value, tuple):
            items = [self._nested(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", tuple)(items)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if value not in self._rewritten:
            if isinstance(value, Jaxpr):
                new = self._equations(value)
            else:
                inner = self._nested(value.jaxpr)
                new = value if inner is value.jaxpr else value.replace(jaxpr=inner)
            self._rewritten[value] = None if new is value else new
        return self._rewritten[value] or value

    def _lazy(self, thunk: Any) -> Any:
        is_wrapped = isinstance(thunk, linear_util.WrappedFun)

        def rewritten(*args: Any) -> tuple[Any, ...]:
            jaxpr, *rest = (thunk.call_wrapped if is_wrapped else thunk)(*args)
            return self._nested(jaxpr), *rest

        return linear_util.wrap_init(rewritten, debug_info=thunk.debug_info) if is_wrapped else rewritten
