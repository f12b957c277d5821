"""Keeps a fork from happening while another thread holds a lock that the child would wait on for ever."""

import os
import threading

# A fork waits for whoever holds this. There is only one, so no order of taking them can deadlock.
guard = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=guard.acquire, after_in_parent=guard.release, after_in_child=guard.release)
