"""What the LLVM printer does otherwise for Arm, where LLVM left to itself would spill or miss an instruction."""

import numpy as np

from depthwise.ir import Const, Expr, Name, Op, Type, ceil_div
from depthwise.ir import expressions as ex
from depthwise.ir import statements as st
from depthwise.printers.llvm import Printer
from depthwise.printers.llvm_integers import Intrinsic, lower_neon
from depthwise.printers.llvm_types import spell, suffix
from depthwise.target import CpuTarget

# The registers that are loaded between fences. An in-order core gets twice as many, since its loads must start early.
_LOADS_PER_FENCE = 4


class ArmPrinter(Printer):
    vector_register = "w"

    def __init__(self, target: CpuTarget) -> None:
        super().__init__(target)
        # The addresses of the values that were loaded from read-only arrays.
        self.constant_sources: dict[Expr, str] = {}
        # The sums that have changed since the last fence, and the registers loaded since then.
        self.unfenced: dict[Name, None] = {}
        self.loads = 0

    def begin(self, label: str) -> None:
        super().begin(label)
        self.unfenced.clear()

    def operation(self, op: Op) -> str:
        if op.op.startswith("neon."):
            return self.value(lower_neon(op))
        bound = op.operands[-1]
        if op.op in ("min", "max") and op.type.is_float and isinstance(bound, Const) and not np.isnan(bound.value):
            # One instruction, which also keeps a NaN. Only a zero's sign can differ from a comparison's choice.
            return self.value(Intrinsic(f"{op.op}imum.{suffix(op.type)}", op.type, *op.operands))
        return super().operation(op)

    def opaque(self, value: str, type: Type) -> str:
        """Hide nothing, since the faults that this avoids are in LLVM's code for x86."""
        return value

    def as_vector(self, source: Expr, result: Type) -> tuple[int, str]:
        if source.type.lanes > 1 or source.type.scalar not in ("int16", "int32") or result.nbytes % 8:
            return super().as_vector(source, result)
        # Once it is known only as a register's lane, a product takes it from there, and needs no copy in each lane.
        lanes = 16 // source.type.itemsize
        spelled = spell(source.type.with_lanes(lanes))
        vector = self.emit(f"insertelement {spelled} poison, {self.typed(source)}, i32 0")
        return lanes, self.emit(f'call {spelled} asm "", "=w,0"({spelled} {vector}) memory(none)')

    def statement(self, statement: st.Statement) -> None:
        match statement:
            case st.Let(target, value, mutable=True) if source := self.source_of(value):
                self.registers[target] = self.emit(f"load volatile {spell(target.type)}, ptr {source}, align 1")
                return
            case st.Offset(pointer, base, index):
                # If it saw where a pointer came from, LLVM would step a pointer for each access to it, and spill them.
                address = self.address(base, index)
                self.registers[pointer] = self.emit(f'call ptr asm "", "=r,0"(ptr {address}) memory(none)')
                return
            case st.Assign(target) if target.type.nbytes % 16 == 0:
                self.unfenced[target] = None
            case st.Load(target):
                self.loads += ceil_div(target.type.nbytes * (2 if target.type.is_half else 1), 16)  # once it is widened
                if self.loads > _LOADS_PER_FENCE * (1 + self.target.is_in_order):
                    self.fence()
            case st.Store() | st.Branch():
                self.fence()
        super().statement(statement)

    def source_of(self, start: Expr) -> str | None:
        """Return an address from which a sum can load its first value, where that is cheaper than a copy.

        A copy would take a turn of one of the vector units, which bound the loops. Only a volatile load is repeated.
        """
        return None if self.target.is_in_order or start.type.nbytes % 16 else self.constant_sources.get(start)

    def fence(self) -> None:
        """Make the sums so far precede later loads and branches, at the cost of no instruction.

        LLVM would otherwise start a whole tile's loads first, or move each sum into the branch that stores it.
        """
        for total in self.unfenced:
            lanes = 16 // total.type.itemsize
            for first in range(0, total.type.lanes, lanes):
                part = self.typed(ex.shuffle(total, range(first, first + lanes)))
                self.lines.append(f'  call void asm sideeffect "", "w"({part})')
            self.loads = 0
        self.unfenced.clear()

    def load_whole(self, load: st.Load, address: str) -> str:
        type = load.target.type
        if not load.pointer.writable:
            self.constant_sources[load.target] = address
        if type.itemsize == 1 and type.lanes == 4:
            # As a vector, its bytes would be widened and packed again on their way to a dot product.
            return self.emit(f"bitcast i32 {self.emit(f'load i32, ptr {address}, align 1')} to {spell(type)}")
        return super().load_whole(load, address)
