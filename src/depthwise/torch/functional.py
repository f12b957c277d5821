"""Depthwise convolutions with `torch.nn.functional`'s arguments."""

from typing import Any

import torch

from depthwise.torch.front import Options, convolve


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.conv2d` with one group for each channel, which is the default here.

    input: (N, C, H, W) or (C, H, W); the result keeps its memory format. weight: (C·M, 1, KH, KW).
    """
    return convolve(input, weight, bias, Options(False, 2, stride, padding, dilation, groups))


def conv1d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.conv1d` with one group for each channel, which is the default here.

    input: (N, C, L) or (C, L); if its channels are innermost in memory, so are the result's. weight: (C·M, 1, K).
    """
    return convolve(input, weight, bias, Options(False, 1, stride, padding, dilation, groups))


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int | None = None,
) -> torch.Tensor:
    """As `torch.nn.functional.conv3d` with one group for each channel, which is the default here.

    input: (N, C, D, H, W) or (C, D, H, W); the result keeps its memory format. weight: (C·M, 1, KD, KH, KW).
    """
    return convolve(input, weight, bias, Options(False, 3, stride, padding, dilation, groups))


def conv_transpose2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int | None = None,
    dilation: Any = 1,
) -> torch.Tensor:
    """As `torch.nn.functional.conv_transpose2d` with one group for each input channel, which is the default here.

    weight: (C, M, KH, KW). With M = 1, `groups` may instead be any divisor of C, and is then the result's channels.
    """
    return convolve(input, weight, bias, Options(True, 2, stride, padding, dilation, groups, output_padding))


def conv_transpose1d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int | None = None,
    dilation: Any = 1,
) -> torch.Tensor:
    """As `torch.nn.functional.conv_transpose1d` with one group for each input channel, which is the default here.

    weight: (C, M, K). With M = 1, `groups` may instead be any divisor of C, and is then the result's channels.
    """
    return convolve(input, weight, bias, Options(True, 1, stride, padding, dilation, groups, output_padding))


def conv_transpose3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int | None = None,
    dilation: Any = 1,
) -> torch.Tensor:
    """As `torch.nn.functional.conv_transpose3d` with one group for each input channel, which is the default here.

    weight: (C, M, KD, KH, KW). With M = 1, `groups` may be any divisor of C, and is then the result's channels.
    """
    return convolve(input, weight, bias, Options(True, 3, stride, padding, dilation, groups, output_padding))
