"""Depthwise convolution for PyTorch: `torch.nn.functional`'s functions, and `convert` for whole models."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("depthwise.torch needs PyTorch; install it with: pip install torch") from error

from depthwise.torch.causal import causal_conv1d_fn, causal_conv1d_update
from depthwise.torch.compile_reports import CompileEntry, CompileReport, compile_report
from depthwise.torch.conversion import CountedEntry, Entry, Report, convert, report, revert
from depthwise.torch.functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from depthwise.torch.fused.functional import fused_conv

__all__ = [
    "CompileEntry",
    "CompileReport",
    "CountedEntry",
    "Entry",
    "Report",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "compile_report",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "fused_conv",
    "report",
    "revert",
]
