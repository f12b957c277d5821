"""Check and time real networks' depthwise layers, beside other libraries.

network = bench.load("suite", only=["k3"])
records = bench.run(network.layers, bench.Settings(layout="NCHW", threads=1))
bench.geometric_means(records)["speedup_over_fastest"]
"""

from depthwise.bench.layer import Layer, Network
from depthwise.bench.loading import load
from depthwise.bench.networks import NETWORKS
from depthwise.bench.records import Record, by_filter_size, geometric_means, worst_layer
from depthwise.bench.runner import resolve, run
from depthwise.bench.settings import Settings

__all__ = [
    "NETWORKS",
    "Layer",
    "Network",
    "Record",
    "Settings",
    "by_filter_size",
    "geometric_means",
    "load",
    "resolve",
    "run",
    "worst_layer",
]
