"""The short path: repeats a call that was already validated, on arrays that differ only in address."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from depthwise.arrays import QUICK_KINDS, QuickKind, Tensor
from depthwise.arrays.host import aligned_empty
from depthwise.problem.arguments import Layer, Shape
from depthwise.runtimes.base import NO_SHORTCUT, Job, Launch, Shortcut, Stream
from depthwise.selection import results

_REMEMBERED = 2048

ReplayT = TypeVar("ReplayT")


def quick_kind(x: Tensor, *others: Tensor) -> QuickKind | None:
    """x's library, if probing these arrays tells all that a repeated call must know."""
    if not isinstance(x.kind, QuickKind):
        return None
    for tensor in (x, *others):
        kind = QUICK_KINDS.get(type(tensor.array))
        if kind is None or tensor.stream != x.stream or kind.probe(tensor.array)[1] != tensor.address:
            return None
        if x.host is None and kind is not x.kind:  # two libraries' current streams may part later
            return None
    return x.kind


@dataclass(frozen=True, slots=True)
class Replay:
    launch: Launch
    # The same launch with its weights' addresses, if nothing else happens in it.
    job: Job | None
    kind: QuickKind
    out_shape: Shape
    is_elementwise: bool
    # For x, the weights and the bias: the distances to y at which their bytes may meet y's.
    danger: tuple[range, ...]
    # These are None where there is nothing to do, which saves a call.
    current_stream: Callable[[Any], Stream] | None
    mark_written: Callable[[Any], None] | None

    @staticmethod
    def of(
        launch: Launch, job: Job | None, layer: Layer, x: Tensor, y: Tensor, others: list[Tensor]
    ) -> "Replay | None":
        kind = quick_kind(x, y, *others)
        if kind is None:
            return None
        zones = [range(each.extent[0] - y.extent[1] + 1, each.extent[1] - y.extent[0]) for each in (x, *others)]
        danger = (*zones, range(0), range(0))[:3]
        # A 1-D problem leaves its length open, so only the shapes show padding at the far end.
        is_elementwise = layer.problem.is_elementwise and x.shape == y.shape and x.has_strides(y.strides)
        current_stream = kind.current_stream if x.host is None else None
        mark_written = y.kind.mark_written if isinstance(y.kind, QuickKind) and y.kind.is_watched else None
        return Replay(launch, job, kind, layer.out_shape, is_elementwise, danger, current_stream, mark_written)

    def run(self, x: Any, out: Any, x_at: int, w_at: int, bias_at: int, y_at: int) -> Any:
        """The result, or None if `out` lies so close to an input that the long path must look."""
        if out is None:
            out, y_at = self.kind.quick_empty(x, self.out_shape)
        else:
            x_zone, w_zone, bias_zone = self.danger
            if y_at - x_at in x_zone and not (self.is_elementwise and y_at == x_at):
                return None
            if w_zone and (y_at - w_at in w_zone or y_at - bias_at in bias_zone):
                return None
            if self.mark_written:
                self.mark_written(out)
        self.launch(self.current_stream and self.current_stream(x), x_at, w_at, bias_at, y_at)
        return out

    def in_native_code(self, x: Any, y: Any) -> Shortcut:
        """For calls like one that has just run on a plan's weights, if it gave a dense NumPy array."""
        if not (self.job and type(x) is type(y) is np.ndarray and y.flags.c_contiguous):
            return NO_SHORTCUT
        from depthwise.runtimes.native import shortcut

        shape, dtype = self.out_shape, x.dtype
        return shortcut.make(
            self.job, x, y, lambda: aligned_empty(shape, dtype)[0], self.danger[0], self.is_elementwise
        )


def _probe_other(array: Any) -> tuple[Hashable, int]:
    # Equal to no other key: the call may yet find that the class is a quick one, and be stored.
    return object(), 0


class _Probes(dict[type, Callable[[Any], tuple[Hashable, int]]]):
    def __missing__(self, cls: type) -> Callable[[Any], tuple[Hashable, int]]:
        return self.setdefault(cls, QUICK_KINDS[cls].probe) if cls in QUICK_KINDS else _probe_other


# For an argument's class: a function that gives what a replay depends on, and the address.
PROBES = _Probes({type(None): lambda _: (None, 0)})


_tables: list[dict[Hashable, Any]] = []


def table() -> dict[Hashable, Any]:
    """A place for calls' remembered launches, which is emptied when the choice of kernels may have changed."""
    _tables.append({})
    return _tables[-1]


def forget() -> None:
    for each in _tables:
        each.clear()


results.listeners.append(forget)


def remember(replays: dict[Hashable, ReplayT], key: Hashable, replay: ReplayT | None) -> None:
    if replay:
        if len(replays) >= _REMEMBERED:
            replays.clear()
        replays[key] = replay
