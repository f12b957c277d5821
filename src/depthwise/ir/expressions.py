"""Defines pure expressions, which are folded as they are built.

A quantity known when the kernel is generated is a plain `int` or `bool`, and any other is an
`Expr`. Arithmetic takes both, so one schedule serves compiled-in and run-time sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, overload

from depthwise.ir.types import INT32, INT64, Scalar, Type


class Expr:
    """Stands for a value that is computed on the device. `//` and `%` are for non-negative integers only."""

    __slots__ = ("type",)
    type: Type

    def __add__(self, other: Operand) -> Expr:
        return _add(*_unify(self, other))

    def __radd__(self, other: float) -> Expr:
        return self + other

    def __sub__(self, other: Operand) -> Expr:
        a, b = _unify(self, other)
        if a.type.is_float:
            return Op("sub", a.type, a, b)
        (a_base, a_shift), (b_base, b_shift) = split_constant(a), split_constant(b)
        if b_base is None:
            return a + -b_shift
        return Op("sub", a.type, a_base or Const(0, a.type), b_base) + (a_shift - b_shift)

    def __rsub__(self, other: float) -> Expr:
        return _unify(self, other)[1] - self

    def __mul__(self, other: Operand) -> Expr:
        return _multiply(*_unify(self, other))

    def __rmul__(self, other: float) -> Expr:
        return self * other

    def __truediv__(self, other: Operand) -> Expr:
        return _binary("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return _binary("div", other, self)

    def __floordiv__(self, other: Int) -> Expr:
        return self if is_constant(other, 1) else _binary("quotient", self, other)

    def __rfloordiv__(self, other: int) -> Expr:
        return _binary("quotient", other, self)

    def __mod__(self, other: Int) -> Expr:
        return Const(0, self.type) if is_constant(other, 1) else _binary("remainder", self, other)

    def __rmod__(self, other: int) -> Expr:
        return _binary("remainder", other, self)

    def __neg__(self) -> Expr:
        return Op("neg", self.type, self) if self.type.is_float else 0 - self

    def __abs__(self) -> Expr:
        return Op("abs", self.type, self)

    def __lshift__(self, bits: Int) -> Expr:
        return _binary("shl", self, bits)

    def __rshift__(self, bits: Int) -> Expr:
        """Shift right, keeping the sign."""
        return _binary("shr", self, bits)

    def __and__(self, other: Int) -> Expr:
        return _binary("and", self, other)

    def __or__(self, other: Int) -> Expr:
        return _binary("or", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _compare("le", other, self)


Int: TypeAlias = int | Expr
Bool: TypeAlias = bool | Expr
Operand: TypeAlias = float | Expr


class Const(Expr):
    """Holds the same number in every lane."""

    __slots__ = ("value",)

    def __init__(self, value: float, type: Type) -> None:
        self.value = value
        self.type = type


class Name(Expr):
    """Refers to a parameter, a named value or a variable."""

    __slots__ = ("name",)

    def __init__(self, name: str, type: Type) -> None:
        self.name = name
        self.type = type


class Op(Expr):
    """Applies an operation to other expressions. `lanes` is the pattern of a shuffle."""

    __slots__ = ("lanes", "op", "operands")

    def __init__(self, op: str, type: Type, *operands: Expr, lanes: tuple[int, ...] = ()) -> None:
        self.op = op
        self.type = type
        self.operands = operands
        self.lanes = lanes


def is_constant(value: Operand, number: float) -> bool:
    if isinstance(value, Expr):
        return isinstance(value, Const) and value.value == number
    return value == number


def as_expr(value: Operand, like: Type = INT32) -> Expr:
    """Wrap a number in the given type, widened if it is an integer too large for that."""
    if isinstance(value, Expr):
        return value
    if like.scalar == "int32" and not -(2**31) <= value < 2**31:
        like = INT64.with_lanes(like.lanes)
    return Const(value, like)


def split_constant(value: Expr) -> tuple[Expr | None, int]:
    """Split an integer into its variable and constant parts. The constant becomes an address displacement."""
    if isinstance(value, Const):
        return None, int(value.value)
    if isinstance(value, Op) and value.op == "add" and isinstance(value.operands[1], Const):
        return value.operands[0], int(value.operands[1].value)
    return value, 0


def _unify(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    """Give two operands one type: numbers adapt, int32 widens, and scalars are broadcast."""
    left = as_expr(a, b.type if isinstance(b, Expr) else INT32)
    right = as_expr(b, left.type)
    if left.type == right.type:
        return left, right
    if {left.type.scalar, right.type.scalar} == {"int32", "int64"}:
        left, right = cast(left, "int64"), cast(right, "int64")
    if left.type.scalar != right.type.scalar:
        raise TypeError(f"cannot combine {left.type} with {right.type}")
    lanes = max(left.type.lanes, right.type.lanes)
    return broadcast(left, lanes), broadcast(right, lanes)


def _binary(op: str, a: Operand, b: Operand) -> Expr:
    left, right = _unify(a, b)
    return Op(op, left.type, left, right)


def _compare(op: str, a: Operand, b: Operand) -> Expr:
    left, right = _unify(a, b)
    return Op(op, left.type.with_scalar("bool"), left, right)


def _add(a: Expr, b: Expr) -> Expr:
    if a.type.is_float:
        return Op("add", a.type, a, b)
    (a_base, a_shift), (b_base, b_shift) = split_constant(a), split_constant(b)
    base = Op("add", a.type, a_base, b_base) if a_base and b_base else a_base or b_base
    shift = a_shift + b_shift
    if base is None:
        return as_expr(shift, a.type)
    return _binary("add", base, shift) if shift else base


def _multiply(a: Expr, b: Expr) -> Expr:
    if isinstance(a, Const):
        a, b = b, a
    if is_constant(b, 1):
        return a
    if a.type.is_float or not isinstance(b, Const):
        return Op("mul", a.type, a, b)
    base, shift = split_constant(a)
    if base is None or b.value == 0:
        return as_expr(shift * b.value, a.type)
    return Op("mul", a.type, base, b) + shift * b.value


def differs(a: Expr, b: Int) -> Expr:
    return _compare("ne", a, b)


def is_nan(value: Expr) -> Expr:
    return Op("isnan", value.type.with_scalar("bool"), value)


def all_of(*conditions: Bool) -> Bool:
    result: Bool = True
    for condition in conditions:
        if condition is False:
            return False
        if isinstance(condition, Expr):
            result = result & condition if isinstance(result, Expr) else condition
    return result


def within(index: Int, size: Int) -> Bool:
    """Test whether 0 <= index < size, in one unsigned comparison."""
    if isinstance(index, int):
        return index >= 0 and index < size
    return _compare("below", index, size)


def select(condition: Bool, if_true: Operand, if_false: Operand) -> Expr:
    a, b = _unify(if_true, if_false)
    if isinstance(condition, bool):
        return a if condition else b
    lanes = max(condition.type.lanes, a.type.lanes)
    return Op("select", a.type.with_lanes(lanes), condition, broadcast(a, lanes), broadcast(b, lanes))


@overload
def minimum(a: Expr, b: Operand) -> Expr: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Operand, b: Operand) -> Operand:
    """Return the smaller value. A NaN in `a` is kept."""
    return _binary("min", a, b) if isinstance(a, Expr) or isinstance(b, Expr) else min(a, b)


@overload
def maximum(a: Expr, b: Operand) -> Expr: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Operand, b: Operand) -> Operand:
    """Return the larger value. A NaN in `a` is kept."""
    return _binary("max", a, b) if isinstance(a, Expr) or isinstance(b, Expr) else max(a, b)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Int, b: Int) -> Int: ...
def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def _ternary(op: str, a: Expr, b: Operand, c: Operand) -> Expr:
    first, second = _unify(a, b)
    first, third = _unify(first, c)
    return Op(op, first.type, first, broadcast(second, first.type.lanes), third)


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    """Compute a·b + c with one rounding, whatever that costs."""
    return _ternary("fma", a, b, c)


def multiply_add(a: Expr, b: Operand, c: Operand) -> Expr:
    """Compute a·b + c, with one rounding where the device can fuse them."""
    return _ternary("mad", a, b, c) if a.type.is_float else a * b + c


def sqrt(value: Expr) -> Expr:
    return Op("sqrt", value.type, value)


def rough_exp2(value: Expr) -> Expr:
    """Use a GPU's own 2^value in float32. It is good to about 20 bits, and may flush subnormals to zero."""
    return Op("rough_exp2", value.type, value)


def rough_reciprocal(value: Expr) -> Expr:
    """Use a GPU's own 1/value, which is as accurate as `rough_exp2`."""
    return Op("rough_reciprocal", value.type, value)


def multiply_high(a: Expr, b: Operand) -> Expr:
    """Return the upper 32 bits of the product of two int32 values."""
    return _binary("multiply_high", a, b)


def dot(a: Expr, b: Expr, total: Expr) -> Expr:
    """Add to each int32 lane the products of one, two or four adjacent lanes of narrower integers."""
    return Op("dot", total.type, a, b, total)


def saturate(value: Expr, scalar: Scalar) -> Expr:
    """Convert int32 values to the nearest values of an 8-bit type."""
    return Op("saturate", value.type.with_scalar(scalar), value)


def cast(value: Expr, scalar: Scalar) -> Expr:
    """Convert to a float type, rounding to nearest even, or between integer types, which wraps round."""
    if value.type.scalar == scalar:
        return value
    wanted = value.type.with_scalar(scalar)
    if wanted.is_float:
        return Const(0, wanted) if is_constant(value, 0) else Op("cast", wanted, value)
    base, shift = split_constant(value)
    if base is None:
        return Const(shift, wanted)
    return (
        Op("cast", wanted, value) if min(wanted.itemsize, value.type.itemsize) < 4 else Op("cast", wanted, base) + shift
    )


def bitcast(value: Expr, scalar: Scalar) -> Expr:
    """Reinterpret a value's bits as the number of lanes of `scalar` that they fill."""
    return Op("bitcast", Type(scalar, value.type.nbytes // Type(scalar).itemsize), value)


def broadcast(value: Expr, lanes: int) -> Expr:
    if value.type.lanes == lanes:
        return value
    if value.type.lanes != 1:
        raise TypeError(f"cannot broadcast {value.type} to {lanes} lanes")
    if isinstance(value, Const):
        return Const(value.value, value.type.with_lanes(lanes))
    return shuffle(value, [0] * lanes)


ZERO_LANE = -1


def shuffle(value: Expr, lanes: Sequence[int]) -> Expr:
    """Take the given lanes of a vector, in that order. `ZERO_LANE` gives a zero."""
    if list(lanes) == list(range(value.type.lanes)):
        return value
    return Op("shuffle", value.type.with_lanes(len(lanes)), value, lanes=tuple(lanes))


def mix(a: Expr, b: Expr, lanes: Sequence[int]) -> Expr:
    """Take the given lanes of two vectors of one type, where b's are numbered after a's. Only CPUs have this."""
    return Op("mix", a.type.with_lanes(len(lanes)), a, b, lanes=tuple(lanes))


def lane(value: Expr, index: int) -> Expr:
    return shuffle(value, [index])


def resize(value: Expr, lanes: int) -> Expr:
    """Take the first `lanes` lanes, followed by zeros if the vector has fewer."""
    return shuffle(value, [i if i < value.type.lanes else ZERO_LANE for i in range(lanes)])


def pack(scalars: Sequence[Expr]) -> Expr:
    """Make a vector of scalars."""
    return scalars[0] if len(scalars) == 1 else Op("pack", scalars[0].type.with_lanes(len(scalars)), *scalars)


def iota(lanes: int, step: int = 1) -> Expr:
    """Return the vector 0, step, 2·step and so on."""
    like = as_expr(step * lanes).type
    return pack([Const(index * step, like) for index in range(lanes)])


# Where a GPU thread is: groups and their threads are both numbered along one axis.
GROUP = Op("group", INT32)
THREAD = Op("thread", INT32)
