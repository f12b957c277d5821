"""IR -> LLVM assembly, already in SSA form so that no optimisation pass is needed before code generation.

The function is `void name(i64 work_begin, i64 work_end, ptr arguments)`, where `arguments` holds
the kernel's pointers and then its integers, eight bytes each.
"""

from collections.abc import Iterator

from depthwise.ir import WORK_BEGIN, WORK_END, ZERO_LANE, Const, Expr, Kernel, Name, Op, Pointer, Type, halves
from depthwise.ir import expressions as ex
from depthwise.ir import statements as st
from depthwise.printers.llvm_integers import Intrinsic, lower_integers
from depthwise.printers.llvm_types import SCALARS, spell, spell_constant, spell_vector, suffix
from depthwise.target import CpuTarget

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "lt": "fcmp olt", "le": "fcmp ole"}
_INTEGER_OPS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "quotient": "udiv",
    "remainder": "urem",
    "shl": "shl",
    "shr": "ashr",
    "and": "and",
    "or": "or",
    "lt": "icmp slt",
    "le": "icmp sle",
    "ne": "icmp ne",
    "below": "icmp ult",
}
_STACK_ARRAY_BYTES = 12288
_INTRINSICS = {"fma": "fma", "mad": "fmuladd", "sqrt": "sqrt", "abs": "fabs"}


def _assigned(body: list[st.Statement]) -> Iterator[Name]:
    for statement in body:
        if isinstance(statement, st.Assign):
            yield statement.target
        elif isinstance(statement, st.Loop):
            yield from _assigned(statement.body)
        elif isinstance(statement, st.Branch):
            yield from _assigned(statement.body + statement.otherwise)


class Printer:
    # The letter by which inline assembly asks for a vector register.
    vector_register = "v"

    def __init__(self, target: CpuTarget) -> None:
        self.target = target
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.registers: dict[Name | Pointer, str] = {WORK_BEGIN: "%work_begin", WORK_END: "%work_end"}
        # Shared subexpressions of the statement being printed.
        self.seen: dict[Expr, str] = {}
        self.heap_blocks: list[str] = []
        self.hint = "t"
        self.count = 0
        self.label = "entry"

    def function(self, kernel: Kernel) -> str:
        parameters: list[Pointer | Name] = [*kernel.pointers, *kernel.integers]
        for position, parameter in enumerate(parameters):
            self.hint = parameter.name
            slot = self.emit(f"getelementptr i64, ptr %arguments, i64 {position}")
            kind = "ptr" if isinstance(parameter, Pointer) else "i64"
            self.registers[parameter] = self.emit(f"load {kind}, ptr {slot}, align 1")
        self.block(kernel.body)
        bits = self.target.vector_bytes * 8
        return "\n".join(
            [
                *(f"; {line}" for line in kernel.comment.splitlines()),
                f"define void @{kernel.name}(i64 %work_begin, i64 %work_end, ptr %arguments) #0 {{",
                "entry:",
                *self.lines,
                *(f"  call void @free(ptr {block})" for block in self.heap_blocks),
                "  ret void\n}",
                *self.declarations,
                f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" '
                f'"prefer-vector-width"="{bits}" "probe-stack"="inline-asm" }}\n',
            ]
        )

    def fresh(self, name: str) -> str:
        self.count += 1
        return f"{name}.{self.count}"

    def emit(self, instruction: str) -> str:
        register = "%" + self.fresh(self.hint)
        self.lines.append(f"  {register} = {instruction}")
        return register

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def call(self, result: str, intrinsic: str, *arguments: tuple[str, str]) -> str:
        self.declarations[f"declare {result} @llvm.{intrinsic}({', '.join(t for t, _ in arguments)})"] = None
        text = f"call {result} @llvm.{intrinsic}({', '.join(f'{t} {v}' for t, v in arguments)})"
        if result != "void":
            return self.emit(text)
        self.lines.append(f"  {text}")
        return ""

    def typed(self, value: Expr) -> str:
        return f"{spell(value.type)} {self.value(value)}"

    def value(self, value: Expr) -> str:
        if isinstance(value, Name):
            return self.registers[value]
        if isinstance(value, Const):
            return spell_constant(value)
        assert isinstance(value, Op)
        if value not in self.seen:
            self.seen[value] = self.operation(value)
        return self.seen[value]

    def operation(self, op: Op) -> str:
        first, result = op.operands[0], spell(op.type)
        if binary := (_FLOAT_OPS if first.type.is_float else _INTEGER_OPS).get(op.op):
            binary = binary.replace("icmp s", "icmp u") if first.type.scalar == "uint8" else binary
            return self.emit(f"{binary} {self.typed(first)}, {self.value(op.operands[1])}")
        if intrinsic := _INTRINSICS.get(op.op):
            arguments = [(result, self.value(operand)) for operand in op.operands]
            return self.call(result, f"{intrinsic}.{suffix(op.type)}", *arguments)
        match op.op:
            case "pinned":
                return self.emit(f'call {result} asm sideeffect "", "={self.vector_register},0"({self.typed(first)})')
            case "multiply_high" | "dot" | "saturate":
                return self.value(lower_integers(op, self.target))
            case "intrinsic":
                assert isinstance(op, Intrinsic)
                return self.call(result, op.name, *((spell(each.type), self.value(each)) for each in op.operands))
            case "neg":
                return self.emit(f"fneg {self.typed(first)}")
            case "isnan":
                return self.emit(f"fcmp uno {self.typed(first)}, {self.value(first)}")
            case "min" | "max":
                a, b = op.operands
                return self.value(ex.select(b < a if op.op == "min" else b > a, b, a))
            case "select":
                return self.emit(f"select {', '.join(map(self.typed, op.operands))}")
            case "bitcast":
                return self.emit(f"bitcast {self.typed(first)} to {result}")
            case "cast":
                return self.convert(first, op.type)
            case "shuffle":
                return self.shuffle(first, op)
            case "mix":
                pattern = f"<{op.type.lanes} x i32> {spell_vector('i32', list(map(str, op.lanes)))}"
                return self.emit(f"shufflevector {self.typed(first)}, {self.typed(op.operands[1])}, {pattern}")
            case "pack":
                vector = "poison"
                for index, item in enumerate(op.operands):
                    vector = self.emit(f"insertelement {result} {vector}, {self.typed(item)}, i32 {index}")
                return vector
        raise NotImplementedError(f"the LLVM printer has no operation {op.op!r}")

    def convert(self, value: Expr, wanted: Type) -> str:
        source = value.type
        if "float16" in (source.scalar, wanted.scalar) and self.target.converts_float16:
            half = spell(wanted, "half")
            if source.is_half:
                bits = self.emit(f"bitcast {self.typed(value)} to {half}")
                widened = self.emit(f"fpext {half} {bits} to {spell(wanted)}")
                # For x86, LLVM 22 moves an interleaving of two such vectors before their conversion, and loses lanes.
                return widened if wanted.lanes == 1 else self.opaque(widened, wanted)
            rounded = self.emit(f"fptrunc {self.typed(value)} to {half}")
            return self.emit(f"bitcast {half} {rounded} to {spell(wanted)}")
        if source.is_half:
            widen = halves.widen_float16 if source.scalar == "float16" else halves.widen_bfloat16
            return self.value(widen(value))
        if wanted.is_half:
            narrow = halves.float16_bits if wanted.scalar == "float16" else halves.bfloat16_bits
            return self.value(ex.cast(narrow(value), "int16"))
        if not source.is_float and (wanted.is_float or wanted.itemsize == source.itemsize):
            return self.emit(f"sitofp {self.typed(value)} to {spell(wanted)}") if wanted.is_float else self.value(value)
        extend = "zext" if source.scalar == "uint8" else "sext"
        grow, shrink = ("fpext", "fptrunc") if wanted.is_float else (extend, "trunc")
        instruction = grow if wanted.itemsize > source.itemsize else shrink
        return self.emit(f"{instruction} {self.typed(value)} to {spell(wanted)}")

    def opaque(self, value: str, type: Type) -> str:
        """The same floats, of whose origin the optimiser knows nothing. It costs no instruction."""
        return self.call(spell(type), f"arithmetic.fence.{suffix(type)}", (spell(type), value))

    def shuffle(self, source: Expr, op: Op) -> str:
        if op.type.lanes == 1:
            return self.emit(f"extractelement {self.typed(source)}, i32 {op.lanes[0]}")
        lanes, vector = self.as_vector(source, op.type)
        spelled = f"<{lanes} x {SCALARS[source.type.scalar]}>"
        pattern = spell_vector("i32", [str(lanes if index == ZERO_LANE else index) for index in op.lanes])
        return self.emit(
            f"shufflevector {spelled} {vector}, {spelled} zeroinitializer, <{op.type.lanes} x i32> {pattern}"
        )

    def as_vector(self, source: Expr, result: Type) -> tuple[int, str]:
        """Return the lanes and the register of a shuffle's source, which may be a scalar."""
        if source.type.lanes > 1:
            return source.type.lanes, self.value(source)
        typed = self.typed(source)
        return 1, self.emit(f"insertelement <1 x {spell(source.type)}> poison, {typed}, i32 0")

    def address(self, pointer: Pointer, index: Expr) -> str:
        address = self.registers[pointer]
        base, shift = ex.split_constant(index)
        element = SCALARS[pointer.scalar]
        if base:
            address = self.emit(f"getelementptr {element}, ptr {address}, {self.typed(base)}")
        return self.emit(f"getelementptr {element}, ptr {address}, i64 {shift}") if shift else address

    def block(self, body: list[st.Statement]) -> None:
        for statement in body:
            self.seen.clear()
            self.hint = statement.target.name if hasattr(statement, "target") else "t"
            self.statement(statement)

    def statement(self, statement: st.Statement) -> None:
        match statement:
            case st.Let(target, value) | st.Assign(target, value):
                self.registers[target] = self.value(value)
            case st.Allocate(pointer, count):
                self.registers[pointer] = self.allocate(count * Type(pointer.scalar).itemsize)
            case st.Offset(pointer, base, index):
                self.registers[pointer] = self.address(base, index)
            case st.Load():
                self.registers[statement.target] = self.load(statement)
            case st.Store():
                self.store(statement)
            case st.Prefetch(pointer, index):
                address = ("ptr", self.address(pointer, index))
                self.call("void", "prefetch.p0", address, ("i32", "0"), ("i32", "3"), ("i32", "1"))
            case st.Loop():
                self.loop(statement)
            case st.Branch():
                self.branch(statement)
            case _:
                raise NotImplementedError(f"a CPU kernel cannot hold {type(statement).__name__}")

    def allocate(self, nbytes: int) -> str:
        """Threads' stacks may be small, so a large array goes there only if the heap has no room."""
        if nbytes <= _STACK_ARRAY_BYTES:
            return self.emit(f"alloca [{nbytes} x i8], align 64")
        self.declarations |= dict.fromkeys(["declare ptr @malloc(i64)", "declare void @free(ptr)"])
        block = self.emit(f"call ptr @malloc(i64 {nbytes + 64})")
        self.heap_blocks.append(block)
        has_failed = self.emit(f"icmp eq ptr {block}, null")
        spare = self.emit(f"alloca i8, i64 {self.emit(f'select i1 {has_failed}, i64 {nbytes + 64}, i64 0')}")
        start = self.emit(f"select i1 {has_failed}, ptr {spare}, ptr {block}")
        beyond = self.emit(f"getelementptr i8, ptr {start}, i64 63")
        return self.call("ptr", "ptrmask.p0.i64", ("ptr", beyond), ("i64", "-64"))

    def padded(self, type: Type, is_cheap: bool) -> int:
        """The lanes of the one masked access that replaces several narrow ones, if that pays."""
        pieces = type.lanes.bit_count()
        return 1 << type.lanes.bit_length() if is_cheap and pieces > 1 and type.itemsize >= 4 else type.lanes

    def load(self, load: st.Load) -> str:
        type, guard = load.target.type, load.guard
        address, spelled = self.address(load.pointer, load.index), spell(type)
        alignment, zeros = ("i32", str(type.itemsize)), (spelled, "zeroinitializer")
        if load.stride != 1 and type.lanes > 1:
            offsets = self.typed(ex.iota(type.lanes, load.stride))
            each = self.emit(f"getelementptr {SCALARS[type.scalar]}, ptr {address}, {offsets}")
            mask = ex.broadcast(guard or Const(True, Type("bool")), type.lanes)
            name = f"masked.gather.{suffix(type)}.v{type.lanes}p0"
            lanes_on = (spell(mask.type), self.value(mask))
            return self.call(spelled, name, (f"<{type.lanes} x ptr>", each), alignment, lanes_on, zeros)
        if guard and guard.type.lanes > 1:
            lanes_on = (spell(guard.type), self.value(guard))
            loaded = self.call(spelled, f"masked.load.{suffix(type)}.p0", ("ptr", address), alignment, lanes_on, zeros)
            # With AVX-512, LLVM 22 folds the load into arithmetic under the same mask, and may unfold it without one.
            return self.opaque(loaded, type) if type.is_float and not type.is_half else loaded
        if guard:
            # Choosing between two addresses costs one conditional move, and no branch.
            self.declarations["@zeros = private constant [1024 x i8] zeroinitializer, align 64"] = None
            address = self.emit(f"select {self.typed(guard)}, ptr {address}, ptr @zeros")
        return self.load_whole(load, address)

    def load_whole(self, load: st.Load, address: str) -> str:
        type = load.target.type
        lanes, spelled, alignment = (
            self.padded(type, self.target.masked_loads),
            spell(type),
            ("i32", str(type.itemsize)),
        )
        if lanes == type.lanes:
            return self.emit(f"load {spelled}, ptr {address}, align {type.itemsize}")
        whole = Name("whole", type.with_lanes(lanes))
        self.registers[whole] = self.call(
            spell(whole.type),
            f"masked.load.{suffix(whole.type)}.p0",
            ("ptr", address),
            alignment,
            (f"<{lanes} x i1>", spell_vector("i1", [str(int(i < type.lanes)) for i in range(lanes)])),
            (spell(whole.type), "zeroinitializer"),
        )
        return self.value(ex.resize(whole, type.lanes))

    def store(self, store: st.Store) -> None:
        value, guard = store.value, store.guard
        if guard and guard.type.lanes == 1:
            self.branch(st.Branch(guard, [st.Store(store.pointer, store.index, value, None)]))
            return
        lanes = self.padded(value.type, self.target.masked_stores)
        if not guard and lanes != value.type.lanes:
            guard, value = ex.iota(lanes) < value.type.lanes, ex.resize(value, lanes)
        address, type = self.address(store.pointer, store.index), value.type
        if guard:
            data, mask = (spell(type), self.value(value)), (spell(guard.type), self.value(guard))
            if type.itemsize <= 2:
                # LLVM 22 turns a narrowing store, under a mask known to have one lane, into a store twice as wide.
                mask = (mask[0], self.hidden(guard))
            alignment = ("i32", str(type.itemsize))
            self.call("void", f"masked.store.{suffix(type)}.p0", data, ("ptr", address), alignment, mask)
        else:
            self.lines.append(f"  store {self.typed(value)}, ptr {address}, align {type.itemsize}")

    def hidden(self, mask: Expr) -> str:
        """The same mask, of which the optimiser knows nothing."""
        bits = f"i{mask.type.lanes}"
        word = self.emit(f"zext {bits} {self.emit(f'bitcast {self.typed(mask)} to {bits}')} to i64")
        word = self.emit(f'call i64 asm "", "=r,0"(i64 {word})')
        return self.emit(f"bitcast {bits} {self.emit(f'trunc i64 {word} to {bits}')} to {spell(mask.type)}")

    def carried(self, body: list[st.Statement]) -> list[Name]:
        """The variables from outside a block that it changes."""
        return [name for name in dict.fromkeys(_assigned(body)) if name in self.registers]

    def merge(self, names: list[Name], arms: list[tuple[str, dict[Name, str]]]) -> None:
        for name in names:
            self.hint = name.name
            sources = ", ".join(f"[{values[name]}, %{label}]" for label, values in arms)
            self.registers[name] = self.emit(f"phi {spell(name.type)} {sources}")

    def arm(self, names: list[Name]) -> tuple[str, dict[Name, str]]:
        return self.label, {name: self.registers[name] for name in names}

    def loop(self, loop: st.Loop) -> None:
        counter, names = loop.counter, self.carried(loop.body)
        head, after = self.fresh(f"loop_{counter.name}"), self.fresh(f"after_{counter.name}")
        self.registers[counter], stop = self.value(loop.start), self.value(loop.stop)
        repeat = f"br {{}}, label %{head}, label %{after}"
        self.lines.append("  " + repeat.format(self.typed(loop.start < loop.stop)))
        entry = self.arm([counter, *names])
        self.begin(head)
        phis = {name: "%" + self.fresh(name.name) for name in [counter, *names]}
        self.registers.update(phis)  # type: ignore[arg-type]
        position = len(self.lines)
        self.block(loop.body)
        self.hint, spelled = counter.name, spell(counter.type)
        self.registers[counter] = self.emit(f"add nsw {spelled} {phis[counter]}, {loop.step}")
        more = self.emit(f"icmp slt {spelled} {self.registers[counter]}, {stop}")
        self.lines.append("  " + repeat.format(f"i1 {more}"))
        latch = self.arm([counter, *names])
        self.lines[position:position] = [
            f"  {phi} = phi {spell(name.type)} [{entry[1][name]}, %{entry[0]}], [{latch[1][name]}, %{latch[0]}]"
            for name, phi in phis.items()
        ]
        self.begin(after)
        self.merge(names, [entry, latch])

    def branch(self, branch: st.Branch) -> None:
        names = self.carried(branch.body + branch.otherwise)
        then, otherwise, after = self.fresh("then"), self.fresh("otherwise"), self.fresh("after")
        self.lines.append(f"  br {self.typed(branch.condition)}, label %{then}, label %{otherwise}")
        before, arms = self.arm(names)[1], []
        for label, body in ((then, branch.body), (otherwise, branch.otherwise)):
            self.registers.update(before)  # type: ignore[arg-type]
            self.begin(label)
            self.block(body)
            self.lines.append(f"  br label %{after}")
            arms.append(self.arm(names))
        self.begin(after)
        self.merge(names, arms)
