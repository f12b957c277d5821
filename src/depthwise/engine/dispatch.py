"""The cache of calls, in which every front end finds what an earlier call with the same signature prepared."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from depthwise.runtimes.base import Runner, Stream
from depthwise.selection import results

Entry = TypeVar("Entry")


class Dispatcher(Generic[Entry]):
    """Maps the signatures of calls to their entries. When it is full, the oldest entry makes room.

    One that `follows_tuning` is emptied whenever the choice of kernels may have changed, and must live at a module's
    top level. Plans and models keep the kernels that they were made with, so theirs do not follow.
    """

    def __init__(self, capacity: int = 2048, *, follows_tuning: bool = True) -> None:
        self.entries, self._capacity = OrderedDict[Hashable, Entry](), capacity
        self.get = self.entries.get
        if follows_tuning:
            followers.append(self.entries.clear)

    def find(self, key: Hashable, describe: Callable[..., Entry], *arguments: Any) -> Entry:
        """Return the entry for a signature. Only on a miss is `describe` called, to validate the call and make one."""
        entry = self.get(key)
        return self.add(key, describe(*arguments)) if entry is None else entry

    def add(self, key: Hashable, entry: Entry) -> Entry:
        if len(self.entries) >= self._capacity:
            with suppress(KeyError):  # another thread has emptied it
                self.entries.popitem(last=False)
        self.entries[key] = entry
        return entry


# Each empties one cache.
followers: list[Callable[[], None]] = []


def forget() -> None:
    """Make the next call of each signature choose its kernels again."""
    for clear in followers:
        clear()


results.listeners.append(forget)


class CachedCall(NamedTuple):
    """Everything that a call needs apart from its inputs' addresses."""

    runner: Runner
    stream: Callable[[], Stream]
    # Each allocates one result with the caller's own library. The last one gives the workspace, if there is one.
    makers: Sequence[Callable[[], Any]]
    address_of: Callable[[Any], int]

    def launch(self, addresses: list[int]) -> list[Any]:
        """Allocate the results, queue the kernels, and return what was allocated."""
        runner, stream, makers, address_of = self
        made = []
        for make in makers:
            made.append(array := make())
            addresses.append(address_of(array))
        runner.run(stream(), *addresses)
        return made
