"""Compiles, checks and times a layer's candidates, and stores the fastest."""

from depthwise.tuner.search import tune
from depthwise.tuner.switch import autotune, tuning

__all__ = ["autotune", "tune", "tuning"]
