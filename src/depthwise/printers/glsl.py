"""IR -> a GLSL ES 3.1 compute shader, with no extension.

GLSL has no pointers, so each is an integer that counts elements from the start of a named array of words. It has no
64-bit integers either: they wrap round at 32 bits, which is right for every offset that lies inside a binding.

The arrays that a kernel touches are bound in order from 0. The uniform `arguments` holds the launch's first group,
then the element at which each of those arrays starts in its binding, and then the kernel's integers.
"""

import re

import numpy as np

from depthwise.errors import ArgumentTypeError
from depthwise.ir import Const, Expr, Kernel, Op, Pointer, Type, ceil_div
from depthwise.ir import statements as st
from depthwise.ir.accesses import accesses
from depthwise.ir.expressions import split_constant
from depthwise.printers.clike import Dialect, Printer, _bare, _identifier
from depthwise.printers.glsl_helpers import HELPERS

_VECTORS = {"float": "vec", "int": "ivec", "uint": "uvec"}
# Formats words as each kind of part, and the reverse.
_FROM_WORDS = {"float": "uintBitsToFloat({words})", "int": "{type}({words})", "uint": "{words}"}
_TO_WORDS = {"float": "floatBitsToUint({value})", "int": "{type}({value})", "uint": "{value}"}

_DIALECT = Dialect(
    scalars={"bool": "bool", "int32": "int", "int64": "int", "uint32": "uint", "uint64": "uint", "float32": "float"},
    vector=lambda part, count: f"{_VECTORS[part]}{count}",
    make_vector="{type}({parts})",
    bitcasts={"int32": "floatBitsToInt", "float32": "intBitsToFloat"},
    spaces={"global": "buffer", "shared": "shared"},
    shared_array="shared {type} {name}[{count}];",
    signature="{bounds}\nvoid main()",
    bounds=lambda kernel: f"layout(local_size_x = {kernel.group_size}) in;",
    pointer_parameter="layout(std430, binding = {binding}) {access} buffer {name}_block {{ {type} {name}[]; }};",
    pointer_prologue="int {name} = arguments[{place}];",
    read_only_load="{}",
    global_offset="{}",
    join_halves=tuple(
        f"({low} | {high})"
        for high in ("({1} << 16)", "({1} & 0xffff0000u)")
        for low in ("({0} & 0xffffu)", "({0} >> 16)")
    ),
    group="group_index",
    thread="int(gl_LocalInvocationID.x)",
    barrier="memoryBarrierShared(); barrier();",
    helpers=HELPERS,
    cast="{0}({1})",
    constant="",
    loop_hint="",
)


def print_glsl(kernel: Kernel) -> str:
    return _GlslPrinter(kernel).function(kernel)


def _words(count: int) -> str:
    return "uint" if count == 1 else f"uvec{count}"


def _wrapped(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _plus(text: str, number: int) -> str:
    return f"{text} {'-' if number < 0 else '+'} {abs(number)}" if number else text


class _GlslPrinter(Printer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(_DIALECT)
        self.accesses = accesses(kernel)
        self.declarations: list[str] = []

    def function(self, kernel: Kernel) -> str:
        dialect, buffers = self.dialect, self.accesses.parameters
        for binding, pointer in enumerate(buffers):
            if Type(pointer.scalar).itemsize > 4:
                raise ArgumentTypeError("OpenGL ES has no 64-bit types; convert the array to float32")
            name, words = self.array(pointer)
            access = "restrict" if pointer.writable else "restrict readonly"
            spelling = {"binding": binding, "access": access, "type": _words(words), "name": name}
            self.declarations.append(dialect.pointer_parameter.format(**spelling))
        names = [dialect.group, *(_identifier(each.name) for each in buffers)]
        names += [_identifier(each.name) for each in kernel.integers]
        self.declarations.append(f"uniform int arguments[{len(names)}];")
        for place, name in enumerate(names):
            self.line(dialect.pointer_prologue.format(name=name, place=place))
        self.line(f"{dialect.group} += int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x);")
        self.block(kernel.body)
        signature = dialect.signature.format(bounds=dialect.bounds(kernel))
        text = "\n".join([*self.declarations, signature + " {", *self.lines, "}\n"])
        for name, definition in reversed(list(dialect.helpers.items())):
            if re.search(rf"\b{name}\(", text):
                text = f"{definition}\n{text}"
        # Some compilers refuse other characters, even in a comment.
        comment = kernel.comment.replace("×", "x").encode("ascii", "replace").decode()
        head = ["#version 310 es", *(f"// {line}" for line in comment.splitlines())]
        return "\n".join([*head, "precision highp float;", "precision highp int;", text])

    def constant(self, value: Const) -> str:
        kind = self.part_type(value.type)
        if kind == "int":
            number = _wrapped(int(value.value))
            return "(-2147483647 - 1)" if number == -(2**31) else f"({number})" if number < 0 else str(number)
        if kind == "uint" and (value.type.itemsize == 2 or not value.value):
            return f"{int(value.value) % 65536 * 0x10001}u"
        if kind == "float":
            with np.errstate(over="ignore"):
                rounded = np.float32(value.value)
            if not np.isfinite(rounded):
                return f"uintBitsToFloat(0x{int(rounded.view(np.uint32)):08x}u)"
        return super().constant(value)

    def arithmetic(self, op: Op, operands: list[str]) -> str:
        a, b, kind = operands[0], operands[-1], op.operands[0].type
        match op.op:
            case "and" | "or" if kind.scalar == "bool":
                return f"({a} {'&&' if op.op == 'and' else '||'} {b})"
            case "mad" if not kind.is_half:
                return f"({a} * {operands[1]} + {b})"
            case "fma":
                return f"split_fma({', '.join(map(_bare, operands))})"
            case "abs":
                return f"abs({_bare(a)})"
            case "isnan":
                return f"is_nan({_bare(a)})"
            case "sub" if kind.is_float:  # it may take back what a multiply-add has just added, to see its rounding
                return f"settled(settled({_bare(a)}) - {b})"
            case "add" | "mul" | "div" if kind.is_float:
                return f"settled{super().arithmetic(op, operands)}"
        return super().arithmetic(op, operands)

    def array(self, pointer: Pointer) -> tuple[str, int]:
        """The array that a pointer is in, and the words in each entry: as many as its narrowest access has."""
        array = self.accesses.arrays[pointer]
        return f"{array.name}_words", max(1, self.accesses.narrowest[array] // 4)

    def place(self, pointer: Pointer, index: Expr) -> tuple[str, int]:
        """An element's number in its array, as a variable and a constant part."""
        base, shift = split_constant(index)
        return _identifier(pointer.name) + (f" + {self.part(base)}" if base else ""), _wrapped(shift)

    def entries(self, pointer: Pointer, index: Expr, type: Type, mask: str | None = None) -> list[str]:
        """The entries that an access covers. Constants stay outside the shift, to become displacements."""
        (name, words), (start, shift) = self.array(pointer), self.place(pointer, index)
        elements = 4 * words // type.itemsize
        first, rest = divmod(shift, elements)
        start = f"(({_plus(start, rest)}) >> {elements.bit_length() - 1})" if elements > 1 else start
        places = (_plus(start, first + each) for each in range(ceil_div(type.nbytes, 4 * words)))
        return [f"{name}[({place}) & {mask}]" if mask else f"{name}[{place}]" for place in places]

    def first_bit(self, pointer: Pointer, index: Expr, type: Type) -> str:
        """Where in its word a value of less than a word begins."""
        (start, shift), elements = self.place(pointer, index), 4 // type.itemsize
        return f"((({_plus(start, shift % elements)}) & {elements - 1}) * {8 * type.itemsize})"

    def statement(self, statement: st.Statement) -> None:
        match statement:
            case st.Offset(pointer, base, index):
                if self.accesses.arrays[base] in self.accesses.narrowest:
                    self.line(f"int {_identifier(pointer.name)} = {_plus(*self.place(base, index))};")
            case st.Store():
                self.store(statement)
            case st.Barrier() if self.depth > 1:
                raise NotImplementedError("GLSL ES 3.1 allows no barrier inside a loop or a branch")
            case _:
                super().statement(statement)

    def allocate(self, pointer: Pointer, count: int) -> None:
        if pointer in self.accesses.narrowest:
            name, words = self.array(pointer)
            entries = ceil_div(count * Type(pointer.scalar).itemsize, 4 * words)
            self.declarations.append(self.dialect.shared_array.format(type=_words(words), name=name, count=entries))
            self.line(f"const int {_identifier(pointer.name)} = 0;")

    def load(self, load: st.Load) -> None:
        type, name = load.target.type, _identifier(load.target.name)
        self.vectors.add(load.target)
        # A branch would keep a load from starting early. So one that is not wanted reads entry 0, and is masked.
        if load.guard:
            self.line(f"int mask_of_{name} = -int({_bare(self.part(load.guard))});")
        entries = self.entries(load.pointer, load.index, type, f"mask_of_{name}" if load.guard else None)
        words = entries[0] if len(entries) == 1 else f"{_words(type.nbytes // 4)}({', '.join(entries)})"
        words = f"({words} & uint(mask_of_{name}))" if load.guard else words
        if type.nbytes < 4:
            words = f"{words} >> {self.first_bit(load.pointer, load.index, type)}"
        read = _FROM_WORDS[self.part_type(type)].format(type=self.whole_type(type), words=words)
        self.line(f"{self.whole_type(type)} {name} = {read};")

    def store(self, store: st.Store) -> None:
        type, words = store.value.type, self.array(store.pointer)[1]
        entries = self.entries(store.pointer, store.index, type)
        kind = _words(ceil_div(type.nbytes, 4))
        value = _TO_WORDS[self.part_type(type)].format(type=kind, value=self.whole(store.value))
        if type.nbytes < 4:
            # Other threads own the rest of the word.
            mask, first = f"0x{256**type.nbytes - 1:x}u", self.first_bit(store.pointer, store.index, type)
            steps = [
                f"uint new_bits = ({value}) & {mask};",
                f"atomicAnd({entries[0]}, ~({mask} << {first}));",
                f"atomicOr({entries[0]}, new_bits << {first});",
            ]
        elif len(entries) > 1:
            steps = [f"{kind} new_bits = {value};"]
            steps += [f"{entry} = new_bits.{'xyzw'[i * words : (i + 1) * words]};" for i, entry in enumerate(entries)]
        else:
            steps = [f"{entries[0]} = {value};"]
        self.guarded(store.guard, steps[0] if len(steps) == 1 else f"{{ {' '.join(steps)} }}")
