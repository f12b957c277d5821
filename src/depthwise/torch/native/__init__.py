"""Repeats a PyTorch call in native code, once Python has prepared a call with the same signature."""

from depthwise.torch.native.calls import Calls, Prepared
from depthwise.torch.native.operators import register

__all__ = ["Calls", "Prepared", "register"]
