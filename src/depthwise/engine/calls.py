"""One call of a layer on any library's arrays: the fast path for a known signature, and the full checks otherwise."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from depthwise import arrays
from depthwise.arrays import QUICK_KINDS, QuickKind, Tensor, overlap
from depthwise.engine.dispatch import CachedCall, Dispatcher
from depthwise.engine.placement import Placement, check_place, choose_runtime
from depthwise.engine.runners import SHARED, Runners
from depthwise.errors import ArgumentError, ArgumentTypeError
from depthwise.problem.arguments import Layer, Spec
from depthwise.runtimes import Device, Runtime
from depthwise.runtimes.base import Runner


class Call(NamedTuple):
    """What a front end makes of its arguments, once it has validated them."""

    layer: Layer
    runtime: Runtime
    # These two go by the operands' names. The inputs are in the order of the arguments, and an absent one is None.
    inputs: Mapping[str, Tensor | None]
    results: Mapping[str, Spec]
    runners: Runners = SHARED


def convolution(layer: Layer, device: str | Device | None, x: Tensor, w: Tensor, bias: Tensor | None) -> Call:
    runtime = choose_runtime(x, device, layer.names.x)
    return Call(layer, runtime, {"x": x, "w": w, "bias": bias}, {"y": Spec(layer.out_shape, x.dtype)})


class Entry(NamedTuple):
    """A call that needs no copies, as it is cached under the shapes, strides, types and alignments of its arrays."""

    call: CachedCall
    results: int
    # For each input, the differences between out's address and its own at which their bytes may meet.
    overlap_ranges: Sequence[range]
    may_be_in_place: bool
    mark_written: Callable[[Any], None] | None


def _unique_signature(array: Any) -> tuple[Hashable, int]:
    # It equals no other, since the call may yet find that the class is a quick one, and be stored.
    return object(), 0


class _Signatures(dict[type, Callable[[Any], tuple[Hashable, int]]]):
    def __missing__(self, cls: type) -> Callable[[Any], tuple[Hashable, int]]:
        return self.setdefault(cls, QUICK_KINDS[cls].signature) if cls in QUICK_KINDS else _unique_signature


# For an argument's class, a function that gives an array's signature and its address.
SIGNATURES = _Signatures()


def key_of(options: Hashable, given: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """Return a call's key, and the addresses of the arrays that are not None."""
    key, addresses = [options], []
    for array in given:
        if array is None:
            key.append(None)
        else:
            signature, address = SIGNATURES[type(array)](array)
            key.append(signature)
            addresses.append(address)
    return tuple(key), addresses


def run(dispatcher: Dispatcher[Entry], describe: Callable[..., Call], options: tuple[Any, ...], *given: Any) -> Any:
    """Return the result, or a tuple of several. `given` holds the inputs and then `out`, which may be None.

    On a miss, `describe(options, *inputs)` validates the call.
    """
    # Unlike the options themselves, their text is hashable and tells 1 from 1.0 and True.
    key, addresses = key_of(options and repr(options), given)
    out = given[-1]
    if entry := dispatcher.get(key):
        if out is None:
            made = entry.call.launch(addresses)
            return made[0] if entry.results == 1 else tuple(made[: entry.results])
        if _is_apart(entry, addresses):
            if entry.mark_written:
                entry.mark_written(out)
            entry.call.launch(addresses)
            return out
    call = describe(options, *given[:-1])
    inputs = {name: tensor for name, tensor in call.inputs.items() if tensor}
    x = inputs["x"]
    for name, tensor in inputs.items():
        check_place(call.layer.names.of(name), tensor, call.runtime)
    if out is None:
        results = {name: x.kind.empty(x, *spec) for name, spec in call.results.items()}
    else:
        results = {"y": _checked_out(out, call, inputs)}
    runner = Placement(call.layer, call.runtime, inputs | results).run(call.runners)
    if runner and (entry := _entry(runner, call.layer, list(inputs.values()), list(results.values()), out is None)):
        dispatcher.add(key, entry)
    made = [x.kind.deliver(result, x) if out is None else out for result in results.values()]
    return made[0] if len(made) == 1 else tuple(made)


def _is_apart(entry: Entry, addresses: list[int]) -> bool:
    """Say whether `out` is clear of every input. If it may not be, the caller does the exact check."""
    y = addresses[-1]
    for index, overlap_range in enumerate(entry.overlap_ranges):
        if y - addresses[index] in overlap_range and (index or y != addresses[0] or not entry.may_be_in_place):
            return False
    return True


def _checked_out(out: Any, call: Call, inputs: Mapping[str, Tensor]) -> Tensor:
    y, layer, x = arrays.inspect(out, "out"), call.layer, inputs["x"]
    check_place("out", y, call.runtime)
    if y.shape != layer.out_shape:
        raise ArgumentError(f"out has shape {y.shape}; the result's is {layer.out_shape}")
    if y.dtype != x.dtype:
        raise ArgumentTypeError(f"out has type {y.dtype}; it must have {layer.names.x}'s, {x.dtype}")
    if not y.writable:
        raise ArgumentError("out is read-only, immutable or requires a gradient; give a writable array, or omit out")
    if overlap.may_overlap_itself(y):
        raise ArgumentError(f"out has strides {y.strides}, so its elements overlap; give each its own memory")
    if overlap.overlaps(x, y) and not (layer.problem.is_elementwise and overlap.is_same_view(x, y)):
        raise ArgumentError(
            f"out overlaps {layer.names.x}; that works only as out={layer.names.x} with a 1×1 filter, multiplier 1, "
            "stride 1 and no padding. Give a separate array, or omit out"
        )
    for name, tensor in inputs.items():
        if name != "x" and overlap.overlaps(tensor, y):
            raise ArgumentError(f"out overlaps {name}; give a separate array, or omit out")
    return y


def _entry(runner: Runner, layer: Layer, inputs: list[Tensor], results: list[Tensor], allocates: bool) -> Entry | None:
    """Return a call's entry, or None if its arrays' signatures do not tell all that a repeated call must know."""
    x, y, kind = inputs[0], results[0], inputs[0].kind
    if not isinstance(kind, QuickKind) or not x.size:
        return None
    for tensor in (*inputs, *results):
        own = QUICK_KINDS.get(type(tensor.array))
        if own is None or tensor.stream != x.stream or own.signature(tensor.array)[1] != tensor.address:
            return None
        if x.host is None and own is not kind:  # two libraries' current streams may part later
            return None
    makers = [kind.maker(x, each.shape, each.dtype) for each in results if allocates]
    if runner.workspace_bytes:
        makers.append(kind.maker(x, (runner.workspace_bytes,), "uint8", is_temporary=True))
    return Entry(
        CachedCall(runner, kind.stream_source(x), makers, kind.address_of),
        len(results),
        [range(each.extent[0] - y.extent[1] + 1, each.extent[1] - y.extent[0]) for each in inputs],
        # A 1-D problem leaves its length open, so only the shapes show padding at the far end.
        layer.problem.is_elementwise and x.shape == y.shape and x.has_strides(y.strides),
        y.kind.mark_written if isinstance(y.kind, QuickKind) and y.kind.is_watched else None,
    )


def in_native_code(dispatcher: Dispatcher[Entry], x: Any, out: Any, y: Any) -> Callable[[Any, Any], Any] | None:
    """Return a native function of (x, out) for a plan's calls like the one that has just given y, if there is one."""
    entry = dispatcher.get(key_of((), (x, out))[0])
    if not (entry and type(x) is type(y) is np.ndarray and y.flags.c_contiguous):
        return None
    if entry.call.runner.native is None or entry.call.runner.workspace_bytes:
        return None
    from depthwise.runtimes.native import numpy_entry

    tensor = arrays.inspect(y, "out")
    new_y = QUICK_KINDS[np.ndarray].maker(tensor, tensor.shape, tensor.dtype)
    return numpy_entry.make(entry.call.runner.native, x, y, new_y, entry.overlap_ranges[0], entry.may_be_in_place)
