"""Reads a window of a line that begins at any alignment, by loading the aligned vectors around it and shifting them."""

from depthwise.ir import Const, Expr, Pointer, Type, all_of, as_expr, ceil_div, lane, pack, select, within
from depthwise.kernels.common.accessors import Coord, Input

LONGEST_WINDOW = 112


def read_window(
    tensor: Input, pointer: Pointer, start: Coord, length: int, width: int, is_aligned: bool = False
) -> list[Expr]:
    """Return `length` values of a line from `start` on, with zeros outside the line, using loads of `width`.

    `pointer` is to the beginning of the line's image.
    """
    k, channel, ix = tensor.k, start.channels.first, start.column
    source, size = k.let("source", as_expr(channel * tensor.width + ix)), tensor.channels * tensor.width
    skew = as_expr(0) if is_aligned else k.let("skew", source & (width - 1))
    base, count = k.let("base", source - skew), ceil_div(length + (0 if is_aligned else width - 1), width)
    x, stored = k.offset("window", pointer, base), Type(pointer.scalar, width)
    vectors = [k.variable(f"vector{number}", Const(0, stored)) for number in range(count)]
    with k.when(all_of(base >= 0, base + count * width <= size)):
        for number, vector in enumerate(vectors):
            k.assign(vector, k.load("in", x, number * width, width))
    with k.otherwise():  # at either end of the image, where whole vectors would overrun it
        for number, vector in enumerate(vectors):
            places = [number * width + offset for offset in range(width)]
            k.assign(vector, pack([k.load("in", x, place, 1, within(base + place, size)) for place in places]))

    # The shift is made a power of two at a time, on whole 32-bit words while it can be.
    per_word = min(width, max(1, 4 // stored.itemsize))
    words = [
        pack([lane(vector, start + i) for i in range(per_word)])
        for vector in vectors
        for start in range(0, width, per_word)
    ]
    distance = 0 if is_aligned else width // 2
    while distance >= per_word:
        moves = k.let(f"moves_{distance}", (skew & distance) > 0)
        words = [
            k.let("word", select(moves, far, near))
            for near, far in zip(words, words[distance // per_word :], strict=False)
        ]
        distance //= 2
    values = [tensor.widen("value", lane(word, index)) for word in words for index in range(per_word)]
    while distance:
        moves = k.let(f"moves_{distance}", (skew & distance) > 0)
        values = [
            k.let("value", select(moves, far, near)) for near, far in zip(values, values[distance:], strict=False)
        ]
        distance //= 2
    values = [
        k.widen("value", tensor.transform(value, start.moved(0, place), within(ix + place, tensor.width)))
        for place, value in enumerate(values[:length])
    ]
    window = [k.variable(f"in_x{place}", value) for place, value in enumerate(values)]
    with k.when((as_expr(ix) < 0) | (as_expr(ix) + length > tensor.width)):
        for place, value in enumerate(window):
            k.assign(value, select(within(ix + place, tensor.width), value, 0.0))
    return list(window)
