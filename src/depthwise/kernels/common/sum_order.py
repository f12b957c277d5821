"""Names the orders in which schedules add the terms of an output. Kernels that share one give the same bits.

Every sum starts from the bias, and takes one multiply-add for each tap. Some kernels skip the taps over the padding and
others add a zero for them. That changes nothing but the sign of a zero sum, as long as the weights are finite.
"""

from collections.abc import Hashable
from enum import Enum, auto
from typing import Any

from depthwise.kernels.recipe import TunableRecipe
from depthwise.target import GpuTarget


class SumOrder(Enum):
    # The taps row by row, and at each tap the channels that are summed together. Most schedules use this order.
    ROW_BY_ROW = auto()
    # Each of the channels that are summed together has its own sum, row by row, and those are added at the end.
    CHANNELS_APART = auto()
    # One channel after another, and each channel's taps column by column.
    COLUMN_BY_COLUMN = auto()
    # Integer sums are exact, so their order does not matter.
    EXACT = auto()


def written_in(order: SumOrder | None, recipe: TunableRecipe[Any]) -> Hashable:
    """Return the `sum_order` of a recipe whose IR adds in this order, or in one of its own if that is None."""
    if recipe.problem.scaling:
        return SumOrder.EXACT
    is_rearranged = isinstance(recipe.target, GpuTarget) and recipe.target.rearranges_arithmetic
    return recipe if order is None or is_rearranged else order
