"""Writes a kernel statement by statement, giving each value a readable, unique name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import overload

from depthwise.ir import statements as st
from depthwise.ir.expressions import Bool, Const, Expr, Int, Name, as_expr, cast, ceil_div, is_constant
from depthwise.ir.statements import Kernel, Pointer, Space
from depthwise.ir.types import BOOL, INT64, Scalar, Type

WORK_BEGIN = Name("work_begin", INT64)
WORK_END = Name("work_end", INT64)
SHARED_ALIGNMENT = 16


def _guard(condition: Bool) -> Expr | None:
    return condition if isinstance(condition, Expr) else None


class Builder:
    def __init__(self, name: str, comment: str, index: Scalar = "int64") -> None:
        self.kernel = Kernel(name, comment)
        self.index = Type(index)
        self._block = self.kernel.body
        self._uses: dict[str, int] = {}

    def _unique(self, name: str) -> str:
        name = name.replace("-", "m")
        count = self._uses[name] = self._uses.get(name, 0) + 1
        return name if count == 1 else f"{name}_v{count}"

    @contextmanager
    def _inside(self, block: list[st.Statement]) -> Iterator[None]:
        outer, self._block = self._block, block
        yield
        self._block = outer

    def pointer(self, name: str, scalar: Scalar, *, writable: bool = False) -> Pointer:
        """Declare an array parameter."""
        self.kernel.pointers.append(Pointer(self._unique(name), scalar, "global", writable))
        return self.kernel.pointers[-1]

    def integer(self, name: str) -> Name:
        """Declare an int64 parameter."""
        self.kernel.integers.append(Name(self._unique(name), INT64))
        return self.kernel.integers[-1]

    def allocate(self, name: str, scalar: Scalar, count: int, space: Space) -> Pointer:
        pointer = Pointer(self._unique(name), scalar, space, writable=True)
        # OpenCL and LLVM both want arrays declared at the top of the function.
        self.kernel.body.insert(0, st.Allocate(pointer, count))
        if space == "shared":
            self.kernel.shared_bytes += shared_size(count * Type(scalar).itemsize)
        return pointer

    @overload
    def let(self, name: str, value: Expr) -> Expr: ...
    @overload
    def let(self, name: str, value: Int) -> Int: ...
    def let(self, name: str, value: Int) -> Int:
        """Compute a value here, once."""
        if not isinstance(value, Expr) or isinstance(value, Const):
            return value
        target = Name(self._unique(name), value.type)
        self._block.append(st.Let(target, value))
        return target

    def let_index(self, name: str, value: Int) -> Int:
        """Do as `let` does in the kernel's index type, but return a plain `int` if the value is constant."""
        if isinstance(value, Const):
            return int(value.value)
        return value if isinstance(value, int) else self.let(name, cast(value, self.index.scalar))

    def let_condition(self, name: str, condition: Bool) -> Bool:
        return condition if isinstance(condition, bool) else self.let(name, condition)

    def variable(self, name: str, initial: Expr) -> Name:
        target = Name(self._unique(name), initial.type)
        self._block.append(st.Let(target, initial, mutable=True))
        return target

    def assign(self, variable: Name, value: Expr) -> None:
        if value.type != variable.type:
            raise TypeError(f"cannot assign {value.type} to {variable.name}, which is {variable.type}")
        self._block.append(st.Assign(variable, value))

    def offset(self, name: str, base: Pointer, index: Int) -> Pointer:
        target = Pointer(self._unique(name), base.scalar, base.space, base.writable)
        self._block.append(st.Offset(target, base, as_expr(index, self.index)))
        return target

    def advanced(self, name: str, base: Pointer, index: Int) -> Pointer:
        """Do as `offset` does, but return the pointer itself if the index is known to be zero."""
        return base if is_constant(index, 0) else self.offset(name, base, index)

    def load(
        self, name: str, pointer: Pointer, index: Int, lanes: int = 1, guard: Bool = True, stride: int = 1
    ) -> Expr:
        loaded = Type(pointer.scalar, lanes)
        if guard is False:
            return Const(0, loaded)
        target = Name(self._unique(name), loaded)
        self._block.append(st.Load(target, pointer, as_expr(index, self.index), _guard(guard), stride))
        return target

    def texture(self, source: Pointer, width: int, rows: int, is_batched: bool) -> st.Texture:
        self.kernel.textures.append(st.Texture(self._unique(f"{source.name}_texture"), source, width, rows, is_batched))
        return self.kernel.textures[-1]

    def load_texel(self, name: str, texture: st.Texture, column: Int, row: Int) -> Expr:
        scalar = texture.source.scalar
        target = Name(self._unique(name), Type("float32" if scalar == "float16" else scalar, 4))
        self._block.append(st.LoadTexel(target, texture, *(cast(as_expr(each), "int32") for each in (column, row))))
        return target

    def store(self, pointer: Pointer, index: Int, value: Expr, guard: Bool = True) -> None:
        if value.type.scalar != pointer.scalar or not pointer.writable:
            raise TypeError(f"cannot store {value.type} through {pointer}")
        if guard is not False:
            self._block.append(st.Store(pointer, as_expr(index, self.index), value, _guard(guard)))

    def prefetch(self, pointer: Pointer, index: Int) -> None:
        self._block.append(st.Prefetch(pointer, as_expr(index, self.index)))

    def copy_async(
        self, destination: Pointer, to: Int, source: Pointer, start: Int, lanes: int, guard: Bool = True
    ) -> None:
        condition = Const(False, BOOL) if guard is False else _guard(guard)
        self._block.append(st.AsyncCopy(destination, as_expr(to), source, as_expr(start, self.index), lanes, condition))

    def barrier(self, *, whole_group: bool = True) -> None:
        self._block.append(st.Barrier(whole_group))

    def load_matrices(self, name: str, pointer: Pointer, index: Int, count: int, is_transposed: bool = False) -> Expr:
        target = Name(self._unique(name), Type("int32", count))
        self._block.append(st.LoadMatrices(target, pointer, as_expr(index), is_transposed))
        return target

    def matrix_product(self, total: Name, a: Sequence[Expr], b: Sequence[Expr], scalar: Scalar) -> None:
        self._block.append(st.MatrixProduct(total, tuple(a), tuple(b), scalar))

    @contextmanager
    def loop(self, name: str, start: Int, stop: Int, step: int = 1) -> Iterator[Int]:
        """Repeat the body. A loop known to run once, or never, leaves no loop behind."""
        if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
            with self.when(start < stop):
                yield start
            return
        first, last = as_expr(start, self.index), as_expr(stop, self.index)
        kind: Scalar = "int64" if INT64 in (first.type, last.type) else "int32"
        limit = self.let(f"{name}_stop", cast(last, kind))
        loop = st.Loop(Name(self._unique(name), Type(kind)), cast(first, kind), limit, step)
        self._block.append(loop)
        with self._inside(loop.body):
            yield loop.counter

    @contextmanager
    def when(self, condition: Bool) -> Iterator[None]:
        if isinstance(condition, bool):
            with self._inside(self._block if condition else []):
                yield
            return
        branch = st.Branch(condition)
        self._block.append(branch)
        with self._inside(branch.body):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Begin the other arm of the run-time `when` that has just ended."""
        branch = self._block[-1]
        if not isinstance(branch, st.Branch):
            raise TypeError("otherwise() must follow a when() on a run-time condition")
        with self._inside(branch.otherwise):
            yield

    def unless(self, condition: Bool) -> AbstractContextManager[None]:
        """Begin the other arm of the `when(condition)` that has just ended, even if the condition is known."""
        return self.when(not condition) if isinstance(condition, bool) else self.otherwise()

    def inline(
        self, kernel: Kernel, begin: Int, end: Int, pointers: Mapping[str, Pointer], integers: Sequence[Int]
    ) -> None:
        """Do a part of another CPU kernel's work here, with these arguments."""
        self.kernel.body[:0] = [each for each in kernel.body if isinstance(each, st.Allocate)]
        for name, value in zip((WORK_BEGIN, WORK_END, *kernel.integers), (begin, end, *integers), strict=True):
            self._block.append(st.Let(name, cast(as_expr(value), "int64")))
        for own in kernel.pointers:
            self._block.append(st.Offset(own, pointers[own.name], as_expr(0, self.index)))
        self._block += [each for each in kernel.body if not isinstance(each, st.Allocate)]

    def unflatten(self, flat: Int, **extents: Int) -> list[Int]:
        """Split an index into named coordinates, of which the first varies fastest. What is left over comes last."""
        coordinates = []
        for name, extent in extents.items():
            coordinates.append(self.let_index(name, flat % extent))
            if not is_constant(extent, 1):
                flat = self.let(f"after_{name}", flat // extent)
        return [*coordinates, flat]


def shared_size(nbytes: int) -> int:
    """Return the shared memory that an array takes up."""
    return ceil_div(nbytes, SHARED_ALIGNMENT) * SHARED_ALIGNMENT
