"""Keeps a compiler from fusing a reduction with the arithmetic on its results.

Triton 3.6 may fail on a reduction kernel that stores one value and then another that was computed from it, such as a
norm's scale and shift: its pass that removes layout conversions uses the first before it is defined. Behind this
barrier a reduction stores only its own results, and the arithmetic is a small kernel that has one layout.
"""

import torch
from torch import Tensor

from depthwise.torch.operators import LIBRARY

# It is `torch.cat` under a name that Inductor does not see through. `compiler.inductor` makes it cost no copy.
LIBRARY.define("barrier(Tensor[] vectors) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
LIBRARY.impl("barrier", torch.cat, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
BARRIER = torch.ops.depthwise.barrier.default


def stored(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return two vectors of one length as they are read back from memory. Only the first is sure to be aligned."""
    first, second = BARRIER([first, second]).view(2, -1)
    return first, second
