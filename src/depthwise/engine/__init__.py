"""Turns a validated call into an `Executable`, runs it on the caller's arrays, and caches it for the next call."""
