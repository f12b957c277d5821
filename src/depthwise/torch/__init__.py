"""Depthwise convolution for PyTorch, with `torch.nn.functional`'s arguments."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError('depthwise.torch needs PyTorch; install it with: pip install "depthwise[torch]"') from error

from depthwise.torch.functional import conv1d, conv2d

__all__ = ["conv1d", "conv2d"]
