"""What a fork must wait for, and what its child must leave alone."""

import os
import threading
import weakref
from typing import Any, TypeVar

from depthwise.runtimes.native.cpython import immortal

_Owner = TypeVar("_Owner")

# A fork waits for whoever holds this, and with it a lock that the child would wait on for ever.
# There is only one, so no order of taking them can deadlock.
guard = threading.RLock()
_parents_own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def never_freed_in_children(owner: _Owner) -> _Owner:
    """Keep a driver's objects alive in a forked child, which would crash or rob its parent by releasing them."""
    _parents_own[id(owner)] = owner
    return owner


def _in_child() -> None:
    guard.release()
    immortal(list(_parents_own.values()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=guard.acquire, after_in_parent=guard.release, after_in_child=_in_child)
