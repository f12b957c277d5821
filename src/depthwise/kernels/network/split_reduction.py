"""GPU threads that share one long sum, so that a few outputs can still fill the device."""

from collections.abc import Callable

from depthwise.ir import GROUP, THREAD, Bool, Expr, Int, all_of, ceil_div, minimum
from depthwise.kernels.network.base import Writer, group_size
from depthwise.target import GpuTarget

_MOST_PARTS = 32
_THREADS_PER_UNIT = 512


def parts_for(target: GpuTarget, items: int, terms: int) -> int:
    """The threads for each item: doubled while the device has room and each keeps a few terms."""
    parts, most = 1, min(_MOST_PARTS, group_size(target))
    while parts < most and terms >= 4 * parts and (not fills(target, items * parts) or terms > 1024 * parts):
        parts *= 2
    return parts


def fills(target: GpuTarget, threads: int) -> bool:
    return threads >= target.units * _THREADS_PER_UNIT


def groups(target: GpuTarget, items: int, parts: int) -> int:
    return ceil_div(items, group_size(target) // parts)


class SplitReduction:
    """Each item has `parts` threads. Spare ones repeat the last item, since all must reach each barrier."""

    def __init__(self, k: Writer, items: Int, parts: int) -> None:
        self.k, self.parts, self.slots = k, parts, k.kernel.group_size // parts
        self.slot = k.let("slot", THREAD % self.slots)
        self.part: Int = k.let("part", THREAD // self.slots) if parts > 1 else 0
        own = k.let("own_item", GROUP * self.slots + self.slot)
        self.item = k.let("item", minimum(own, items - 1))
        self.is_active: Bool = k.let("is_active", own < items)
        self.is_first = all_of(self.is_active, self.part < 1)

    def total(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Every thread of an item gets the same result."""
        if self.parts == 1:
            return value
        k, lanes = self.k, value.type.lanes
        shares = k.allocate("shares", value.type.scalar, k.kernel.group_size * lanes, "shared")
        k.store(shares, THREAD * lanes, value)
        k.barrier()
        terms = [k.load("share", shares, (self.slot + part * self.slots) * lanes, lanes) for part in range(self.parts)]
        while len(terms) > 1:
            terms = [k.let("joined", combine(*pair)) for pair in zip(terms[::2], terms[1::2], strict=True)]
        return terms[0]
