"""IR -> a C-like language, whose spellings a `Dialect` supplies.

GPUs compute on scalars, so a vector is printed as its parts, and only loads and stores use vector
types. A part is one lane, or one 32-bit word of narrower lanes, which begin at its low end; what they leave is junk.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from depthwise.ir import Const, Expr, Kernel, Name, Op, Pointer, Scalar, Type, shared_size
from depthwise.ir import statements as st
from depthwise.ir.expressions import split_constant
from depthwise.printers.clike_integers import join_bytes

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "lt": "<",
    "le": "<=",
    "ne": "!=",
}
_UNSIGNED_INFIX = {"quotient": "/", "remainder": "%", "below": "<", "shl": "<<"}
_FUNCTIONS = {"fma": "fma", "mad": "fma", "sqrt": "sqrt", "abs": "fabs", "multiply_high": "multiply_high"}
# Names that schedules like, and that one of the languages has taken.
_RESERVED = {"local", "global", "half", "step", "select", "min", "max", "kernel", "image", "result", "vector", "copy"}
_RESERVED |= {"in", "out", "input", "output", "flat", "filter", "sample", "shared", "buffer", "active", "common"}
_RESERVED |= {"round", "length", "patch", "partition", "fixed", "smooth", "arguments", "settled"}


@dataclass(frozen=True)
class Dialect:
    scalars: Mapping[str, str]  # with "uint32" and "uint64" too
    vector: Callable[[str, int], str]  # the type of several parts, from one part's
    make_vector: str  # formats a type and its comma-separated parts
    bitcasts: Mapping[str, str]  # the function that reinterprets bits as each scalar
    spaces: Mapping[str, str]  # the qualifier of a pointer into each space
    shared_array: str  # formats a type, name and count, and an offset in the group's memory
    signature: str  # formats a name, parameters and bounds
    bounds: Callable[[Kernel], str]  # states the group size, and any budget of registers
    pointer_parameter: str  # formats a type and a name
    pointer_prologue: str  # the same, at the top of the body
    read_only_load: str  # formats the address of something that the kernel never writes
    global_offset: str  # formats the address that a new global pointer is given
    join_halves: tuple[str, ...]  # format two words into one of their low or high halves: ll, hl, lh, hh
    group: str
    thread: str
    barrier: str
    # Definitions, each printed only if its name is used; later ones may use earlier ones.
    helpers: Mapping[str, str]
    cast: str = "(({0}){1})"  # formats a type and a value
    constant: str = "const "  # begins the declaration of a value that is computed once
    loop_hint: str = "#pragma unroll 1"
    entry: str = ""  # the first statement of every kernel


def print_clike(kernel: Kernel, dialect: Dialect) -> str:
    return Printer(dialect).function(kernel)


def _is_packed(type: Type) -> bool:
    return type.itemsize < 4 and type.scalar != "bool"


def _parts(type: Type) -> int:
    return -(-type.nbytes // 4) if _is_packed(type) else type.lanes


def _identifier(name: str) -> str:
    return f"{name}_" if name in _RESERVED else name


def _bare(text: str) -> str:
    """An expression without its outermost parentheses."""
    depth = 0
    for character in text[:-1]:
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text
    return text[1:-1] if text.startswith("(") else text


class Printer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.lines: list[str] = []
        self.depth = 1
        self.shared_bytes = 0
        # Values that were loaded whole, and so are variables of a vector type.
        self.vectors: set[Name] = set()

    def function(self, kernel: Kernel) -> str:
        dialect = self.dialect
        parameters = []
        if dialect.entry:
            self.line(dialect.entry)
        for pointer in kernel.pointers:
            spelling = {"type": self.pointee(pointer), "name": _identifier(pointer.name)}
            parameters.append(dialect.pointer_parameter.format(**spelling))
            if dialect.pointer_prologue:
                self.line(dialect.pointer_prologue.format(**spelling))
        parameters += [f"{dialect.scalars['int64']} {_identifier(integer.name)}" for integer in kernel.integers]
        parameters += [f"__read_only image2d_t {texture.name}" for texture in kernel.textures]
        self.fuses = kernel.fuses
        self.block(kernel.body)
        signature = dialect.signature.format(
            name=kernel.name,
            parameters="\n    " + ",\n    ".join(parameters),
            bounds=dialect.bounds(kernel),
        )
        text = "\n".join([signature + " {", *self.lines, "}\n"])
        for name, definition in reversed(list(dialect.helpers.items())):
            if not name or re.search(rf"\b{name}\b", text):
                text = f"{definition}\n{text}"
        return "".join(f"// {line}\n" for line in kernel.comment.splitlines()) + text

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def part_type(self, type: Type) -> str:
        return self.dialect.scalars["uint32" if _is_packed(type) else type.scalar]

    def cast(self, type: Type, text: str) -> str:
        return self.dialect.cast.format(self.part_type(type), text)

    def whole_type(self, type: Type) -> str:
        part, count = self.part_type(type), _parts(type)
        return part if count == 1 else self.dialect.vector(part, count)

    def pointee(self, pointer: Pointer, type: Type | None = None) -> str:
        qualifiers = self.dialect.spaces[pointer.space] + ("" if pointer.writable else "const ")
        if type and type.nbytes == 2:
            return qualifiers + self.dialect.scalars["int16"]
        return qualifiers + (self.whole_type(type) if type else self.dialect.scalars[pointer.scalar])

    def constant(self, value: Const) -> str:
        scalar = value.type.scalar
        if scalar == "bool":
            return "true" if value.value else "false"
        if value.type.itemsize == 1 and value.value:
            return f"0x{int(value.value) % 256 * 0x01010101:08x}u"
        if not value.type.is_float or value.type.is_half:
            return f"({int(value.value)})" if value.value < 0 else str(int(value.value))
        with np.errstate(over="ignore"):
            rounded = np.dtype(scalar).type(value.value)
        suffix = "f" if scalar == "float32" else ""
        text = f"(1.0{suffix} / 0.0{suffix})" if math.isinf(rounded) else f"{abs(rounded)!s}{suffix}"
        return f"(-{text})" if rounded < 0 else text

    def part(self, value: Expr, index: int = 0) -> str:
        if isinstance(value, Const):
            text = self.constant(value)
            return self.cast(value.type, text) if value.type.scalar == "int64" else text
        if isinstance(value, Name):
            if _parts(value.type) == 1:
                return _identifier(value.name)
            return f"{_identifier(value.name)}.{'xyzw'[index]}" if value in self.vectors else f"{value.name}_{index}"
        assert isinstance(value, Op)
        match value.op:
            case "group":
                return self.dialect.group
            case "thread":
                return self.dialect.thread
            case "cast":
                return self.convert(value.operands[0], value.type, index)
            case "bitcast":
                source = value.operands[0]
                if _is_packed(source.type) or _is_packed(value.type):
                    return self.cast(value.type, self.part(source, index))
                return f"{self.dialect.bitcasts[value.type.scalar]}({_bare(self.part(source, index))})"
            case "saturate":
                lanes = [min(4 * index + each, value.type.lanes - 1) for each in range(4)]
                return (
                    f"saturate_{value.type.scalar}({', '.join(_bare(self.part(value.operands[0], i)) for i in lanes)})"
                )
            case "dot":
                return self.dot(*value.operands)
            case "shuffle" | "pack":
                return self.gather(value, index)
        return self.arithmetic(value, [self.part(each, index if each.type.lanes > 1 else 0) for each in value.operands])

    def arithmetic(self, op: Op, operands: list[str]) -> str:
        a, b, kind = operands[0], operands[-1], op.operands[0].type
        if op.op in _INFIX:
            return f"({a} {_INFIX[op.op]} {b})"
        if op.op in _UNSIGNED_INFIX:
            unsigned, cast = self.dialect.scalars[f"u{kind.scalar}"], self.dialect.cast.format
            text = f"({cast(unsigned, a)} {_UNSIGNED_INFIX[op.op]} {cast(unsigned, b)})"
            return text if op.op == "below" else self.cast(op.type, text)
        if op.op == "mad" and kind.is_half:
            return f"multiply_add_halves({', '.join(map(_bare, operands))})"
        if op.op == "mad" and not self.fuses:
            return f"({a} * {operands[1]} + {b})"
        if op.op in _FUNCTIONS:
            return f"{_FUNCTIONS[op.op]}({', '.join(map(_bare, operands))})"
        match op.op:
            case "neg":
                return f"(-{a})"
            case "rough_exp2" | "rough_reciprocal":
                return f"{op.op}({_bare(a)})"
            case "isnan":
                return f"({a} != {a})"
            case "select":
                return f"({a} ? {operands[1]} : {b})"
            case "min" | "max":
                name = f"{op.op}_{kind.scalar}" if kind.is_float else op.op
                return f"{name}({_bare(a)}, {_bare(b)})"
        raise NotImplementedError(f"the C-like printer has no operation {op.op!r}")

    def dot(self, a: Expr, b: Expr, total: Expr) -> str:
        if b.type.itemsize == 1:
            return f"dot_{a.type.scalar}({_bare(self.part(a))}, {_bare(self.part(b))}, {_bare(self.part(total))})"
        text = _bare(self.part(total))
        for index, side in enumerate(("low", "high")[: _parts(b.type)]):
            text = f"dot_{side}_{a.type.scalar}({_bare(self.part(a))}, {_bare(self.part(b, index))}, {text})"
        return text

    def gather(self, op: Op, index: int) -> str:
        def source(lane: int) -> tuple[Expr, int]:
            value: Expr = op
            while isinstance(value, Op) and value.op in ("pack", "shuffle"):
                value, lane = (
                    (value.operands[lane], 0) if value.op == "pack" else (value.operands[0], value.lanes[lane])
                )
            return value, lane

        if not _is_packed(op.type):
            return self.part(*source(index))
        if op.type.itemsize == 1:
            lanes = map(source, range(4 * index, min(4 * index + 4, op.type.lanes)))
            return join_bytes([(self.part(value, lane // 4), lane % 4) for value, lane in lanes])
        low, low_lane = source(2 * index)
        low_word = self.part(low, low_lane // 2)
        if op.type.lanes == 1:
            return f"({low_word} >> 16)" if low_lane % 2 else low_word
        high, high_lane = source(2 * index + 1)
        high_word, sides = self.part(high, high_lane // 2), low_lane % 2 + 2 * (high_lane % 2)
        if low_word == high_word and sides == 2:
            return low_word
        return self.dialect.join_halves[sides].format(low_word, high_word)

    def convert(self, value: Expr, wanted: Type, index: int) -> str:
        if value.type.is_half:
            side = "high" if index % 2 else "low"
            return f"widen_{side}_{value.type.scalar}({_bare(self.part(value, index // 2))})"
        if wanted.is_half and wanted.lanes == 1:
            return f"narrow_{wanted.scalar}({_bare(self.part(value))}, 0.0f)"
        if wanted.is_half:
            low, high = (_bare(self.part(value, 2 * index + side)) for side in (0, 1))
            return f"narrow_{wanted.scalar}({low}, {high})"
        if _is_packed(value.type):
            word, lane = divmod(index * value.type.itemsize, 4)
            return f"widen_{value.type.scalar}({self.part(value, word)}{f' >> {8 * lane}' if lane else ''})"
        if wanted.itemsize == 1:
            lanes = range(4 * index, min(4 * index + 4, wanted.lanes))
            return join_bytes([(self.cast(wanted, self.part(value, lane)), 0) for lane in lanes])
        return self.cast(wanted, self.part(value, index))

    def whole(self, value: Expr) -> str:
        parts = [_bare(self.part(value, index)) for index in range(_parts(value.type))]
        if len(parts) == 1:
            return parts[0]
        return self.dialect.make_vector.format(type=self.whole_type(value.type), parts=", ".join(parts))

    def address(self, pointer: Pointer, index: Expr, type: Type | None = None) -> str:
        base, shift = split_constant(index)
        terms = [_identifier(pointer.name), *([self.part(base)] if base else []), *([str(shift)] if shift else [])]
        text = " + ".join(terms)
        return text if type is None or type.lanes == 1 else f"({self.pointee(pointer, type)}*)({text})"

    def guarded(self, guard: Expr | None, text: str) -> None:
        self.line(f"if ({_bare(self.part(guard))}) {text}" if guard else text)

    def block(self, body: list[st.Statement]) -> None:
        for statement in body:
            self.statement(statement)

    def nested(self, head: str, body: list[st.Statement]) -> None:
        self.line(head + " {")
        self.depth += 1
        self.block(body)
        self.depth -= 1
        self.line("}")

    def statement(self, statement: st.Statement) -> None:
        match statement:
            case st.Let(target, value) | st.Assign(target, value):
                prefix = ""
                if isinstance(statement, st.Let):
                    prefix = f"{'' if statement.mutable else self.dialect.constant}{self.part_type(target.type)} "
                for index in range(_parts(target.type)):
                    self.line(f"{prefix}{self.part(target, index)} = {_bare(self.part(value, index))};")
            case st.Allocate(pointer, count):
                self.allocate(pointer, count)
            case st.Offset(pointer, base, index):
                address = self.address(base, index)
                address = self.dialect.global_offset.format(address) if base.space == "global" else address
                self.line(f"{self.pointee(pointer)}* const {_identifier(pointer.name)} = {address};")
            case st.Load():
                self.load(statement)
            case st.LoadTexel(target, texture, column, row):
                self.vectors.add(target)
                place = f"{texture.name}, {_bare(self.part(column))}, {_bare(self.part(row))}"
                name = "float" if target.type.scalar == "float32" else f"bytes{target.type.itemsize}"
                self.line(f"const {self.whole_type(target.type)} {target.name} = texel_{name}({place});")
            case st.Store(pointer, index, value, guard):
                self.guarded(guard, f"*({self.address(pointer, index, value.type)}) = {self.whole(value)};")
            case st.AsyncCopy(destination, to, source, start, lanes, guard):
                size, condition = lanes * Type(source.scalar).itemsize, self.part(guard) if guard else "true"
                self.line(
                    f"copy_async_{size}({self.address(destination, to)}, {self.address(source, start)}, {condition});"
                )
            case st.Barrier(whole_group):
                self.line(self.dialect.barrier if whole_group else "__syncwarp();")
            case st.LoadMatrices(target, pointer, index, is_transposed):
                self.vectors.add(target)
                form = "transposed" if is_transposed else "matrices"
                call = f"load_{form}_{target.type.lanes}({self.address(pointer, index)})"
                self.line(f"const {self.whole_type(target.type)} {target.name} = {call};")
            case st.MatrixProduct(total, a, b, scalar):
                operands = [self.part(total, index) for index in range(4)] + [self.part(each) for each in (*a, *b)]
                self.line(f"matrix_product_{8 * len(b)}_{scalar}({', '.join(operands)});")
            case st.Loop(counter, start, stop, step, body):
                name, kind = self.part(counter), self.part_type(counter.type)
                if self.dialect.loop_hint:
                    self.line(self.dialect.loop_hint)
                self.nested(
                    f"for ({kind} {name} = {_bare(self.part(start))}; {name} < {self.part(stop)}; {name} += {step})",
                    body,
                )
            case st.Branch(condition, body, otherwise):
                self.nested(f"if ({_bare(self.part(condition))})", body)
                if otherwise:
                    self.nested("else", otherwise)
            case _:
                raise NotImplementedError(f"a GPU kernel cannot hold {type(statement).__name__}")

    def allocate(self, pointer: Pointer, count: int) -> None:
        scalar: Scalar = pointer.scalar
        spelling = {"type": self.dialect.scalars[scalar], "name": _identifier(pointer.name), "count": count}
        self.line(self.dialect.shared_array.format(**spelling, offset=self.shared_bytes))
        self.shared_bytes += shared_size(count * Type(scalar).itemsize)

    def load(self, load: st.Load) -> None:
        target, pointer = load.target, load.pointer
        self.vectors.add(target)
        address = self.address(pointer, load.index, target.type)
        read = f"*({address})" if pointer.writable else self.dialect.read_only_load.format(address)
        declaration = f"{self.whole_type(target.type)} {_identifier(target.name)}"
        if load.guard:
            self.line(f"{declaration} = {self.whole(Const(0, target.type))};")
            self.guarded(load.guard, f"{_identifier(target.name)} = {read};")
        else:
            self.line(f"const {declaration} = {read};")
