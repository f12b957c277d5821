"""Find the layers that a user names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from depthwise.bench import models
from depthwise.bench.layer import Network
from depthwise.bench.networks import NETWORKS
from depthwise.errors import ArgumentError


def load(what: str | Path, only: Sequence[str] = ()) -> Network:
    """A built-in network or a model file; with `only`, its layers whose names contain any of those texts."""
    if isinstance(what, str) and what in NETWORKS:
        network = Network(NETWORKS[what])
    elif Path(what).suffix:
        network = models.read(Path(what))
    else:
        files = " or ".join(models.READERS)
        raise ArgumentError(f"network is {str(what)!r}; give a {files} file, or one of {', '.join(NETWORKS)}")
    names = [layer.name for layer in network.layers]
    for text in only:
        if not any(text in name for name in names):
            raise ArgumentError(f"no layer's name contains {text!r}; {what} has {', '.join(names)}")
    chosen = tuple(layer for layer in network.layers if not only or any(text in layer.name for text in only))
    return replace(network, layers=chosen)
