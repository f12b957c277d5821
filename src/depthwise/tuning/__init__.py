"""Compiles, checks and times a layer's candidates, and stores the fastest."""

from depthwise.tuning.search import tune
from depthwise.tuning.switch import autotune, tuning

__all__ = ["autotune", "tune", "tuning"]
