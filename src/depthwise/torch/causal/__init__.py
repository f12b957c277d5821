"""Causal depthwise 1-D convolution, with the arguments of the `causal_conv1d` package."""

from depthwise.torch.causal.functions import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
