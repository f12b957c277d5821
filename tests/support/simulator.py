"""A GPU that runs the IR in NumPy, so that tensor-core kernels are checked where there is no GPU.

All threads advance together under a mask. Each access is checked for bounds and alignment, and shared
memory for reads of what nobody wrote and for races between barriers.
"""

import bisect
import operator
import weakref

import numpy as np

from depthwise import dtypes
from depthwise.ir import ZERO_LANE, Const, Name
from depthwise.ir import statements as st
from depthwise.runtimes.base import Device, DeviceRuntime, Memory, Program
from depthwise.target import GpuTarget

HOPPER = GpuTarget(
    units=132,
    max_group=1024,
    shared_bytes=232448,
    shared_bytes_per_unit=233472,
    async_copy=True,
    matrix_products=True,
    dot_products=True,
    half_arithmetic=True,
)
TYPES = {name: dtypes.NUMPY[name] for name in dtypes.ITEMSIZE} | {name: np.dtype(name) for name in ("bool", "int64")}
NOBODY, SEVERAL = -1, -2


def unsigned(value):
    return value.view(f"u{value.itemsize}")


def fused(a, b, c):
    return (a.astype(np.longdouble if a.dtype.kind == "f" else np.int64) * b + c).astype(a.dtype)


OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "quotient": lambda a, b: (unsigned(a) // unsigned(b)).view(a.dtype),
    "remainder": lambda a, b: (unsigned(a) % unsigned(b)).view(a.dtype),
    "below": lambda a, b: unsigned(a) < unsigned(b),
    "min": lambda a, b: np.where(b < a, b, a),
    "max": lambda a, b: np.where(b > a, b, a),
    "fma": fused,
    "mad": fused,
    "sqrt": np.sqrt,
    "rough_exp2": np.exp2,
    "rough_reciprocal": np.reciprocal,
    "isnan": np.isnan,
    "select": np.where,
    "multiply_high": lambda a, b: (a.astype(np.int64) * b >> 32).astype(np.int32),
    "dot": lambda a, b, total: total + (a.astype(np.int32) * b).sum(axis=1, keepdims=True, dtype=np.int32),
}


class SharedArray:
    def __init__(self, groups, count, dtype):
        self.count, self.data = count, np.zeros(groups * count, dtype)
        self.written = np.zeros(groups * count, bool)
        self.writer = np.full(self.data.size, NOBODY)
        self.reader = np.full(self.data.size, NOBODY)  # a warp, where `writer` is a thread
        self.read_since_warp_barrier = np.zeros(self.data.size, bool)
        self.sole_reader = np.full(self.data.size, NOBODY)  # a thread, which may then write what it has read

    def synchronise(self, groups):
        for marks in (self.writer, self.reader, self.sole_reader):
            marks.reshape(-1, self.count)[groups] = NOBODY
        self.read_since_warp_barrier.reshape(-1, self.count)[groups] = False

    def read(self, where, threads):
        assert self.written[where].all(), "a read of shared memory that nobody wrote"
        assert ((self.writer[where] == NOBODY) | (self.writer[where] == threads)).all(), "a read races a write"
        warps = np.broadcast_to(threads // 32, where.shape)
        earlier = self.reader[where]
        self.reader[where] = warps
        self.reader[where[(self.reader[where] != warps) | ((earlier != NOBODY) & (earlier != warps))]] = SEVERAL
        self.read_since_warp_barrier[where] = True
        earlier = self.sole_reader[where]
        self.sole_reader[where] = threads
        is_shared = (self.sole_reader[where] != threads) | ((earlier != NOBODY) & (earlier != threads))
        self.sole_reader[where[is_shared]] = SEVERAL
        return self.data[where]

    def write(self, where, threads, values):
        is_ordered = (self.reader[where] == threads // 32) & ~self.read_since_warp_barrier[where]
        is_ordered |= (self.sole_reader[where] == threads) & (threads != SEVERAL)
        assert ((self.reader[where] == NOBODY) | is_ordered).all(), "a write races a read"
        assert ((self.writer[where] == NOBODY) | (self.writer[where] == threads)).all(), "two writes race"
        assert np.unique(where).size == where.size, "two writes race"
        self.data[where], self.written[where], self.writer[where] = values, True, threads


class Execution:
    """Values are arrays of (threads, lanes); a pointer is an array and each thread's offset in it."""

    def __init__(self, kernel, groups, pointers, integers):
        self.groups, self.size = groups, groups * kernel.group_size
        self.group, self.thread = np.divmod(np.arange(self.size, dtype=np.int32)[:, None], np.int32(kernel.group_size))
        self.values = {
            name: np.full((1, 1), value, np.int64) for name, value in zip(kernel.integers, integers, strict=True)
        }
        self.pointers = dict(zip(kernel.pointers, pointers, strict=True))
        self.shared = []
        with np.errstate(all="ignore"):
            self.block(kernel.body, np.ones(self.size, bool))

    def evaluate(self, expr):
        dtype = TYPES[expr.type.scalar]
        if isinstance(expr, Name):
            return self.values[expr]
        if isinstance(expr, Const):
            return np.full((1, expr.type.lanes), expr.value).astype(dtype)
        operands = [self.evaluate(operand) for operand in expr.operands]
        match expr.op:
            case "group" | "thread":
                return getattr(self, expr.op)
            case "cast":
                return operands[0].astype(dtype)
            case "saturate":
                return operands[0].clip(*dtypes.limits(expr.type.scalar)).astype(dtype)
            case "bitcast":
                return np.ascontiguousarray(operands[0]).view(dtype)
            case "shuffle":
                assert ZERO_LANE not in expr.lanes
                return operands[0][:, list(expr.lanes)]
            case "pack":
                return np.concatenate(np.broadcast_arrays(*operands), axis=1)
        return OPERATIONS[expr.op](*operands)

    def each(self, expr):
        return np.broadcast_to(self.evaluate(expr), (self.size, expr.type.lanes))

    def narrowed(self, mask, guard):
        return mask if guard is None else mask & self.each(guard)[:, 0]

    def locate(self, pointer, index, lanes, mask):
        array, offset = self.pointers[pointer]
        first = (offset + self.each(index).astype(np.int64))[mask]
        count = array.count if isinstance(array, SharedArray) else array.size
        assert ((first >= 0) & (first + lanes <= count)).all(), f"{pointer.name} is used out of bounds"
        assert (first % lanes == 0).all(), f"{pointer.name} is misaligned for {lanes} lanes"
        if isinstance(array, SharedArray):
            first = first + self.group[mask] * count
        return array, first + np.arange(lanes)

    def read(self, pointer, index, lanes, mask):
        array, where = self.locate(pointer, index, lanes, mask)
        values = np.zeros((self.size, lanes), TYPES[pointer.scalar])
        values[mask] = array.read(where, self.thread[mask]) if isinstance(array, SharedArray) else array[where]
        return values

    def write(self, pointer, index, values, mask, writer=None):
        array, where = self.locate(pointer, index, values.shape[1], mask)
        if isinstance(array, SharedArray):
            array.write(where, self.thread[mask] if writer is None else writer, values[mask])
        else:
            array[where] = values[mask]

    def block(self, body, mask):
        if mask.any():
            for statement in body:
                self.run(statement, mask)

    def run(self, statement, mask):
        match statement:
            case st.Let(target, value):
                self.values[target] = self.evaluate(value)
            case st.Assign(target, value):
                self.values[target] = np.where(mask[:, None], self.evaluate(value), self.values[target])
            case st.Allocate(pointer, count):
                self.shared.append(SharedArray(self.groups, count, TYPES[pointer.scalar]))
                self.pointers[pointer] = self.shared[-1], 0
            case st.Offset(pointer, base, index):
                array, offset = self.pointers[base]
                self.pointers[pointer] = array, offset + self.evaluate(index).astype(np.int64)
            case st.Load(target, pointer, index, guard):
                assert target.type.nbytes <= 16
                self.values[target] = self.read(pointer, index, target.type.lanes, self.narrowed(mask, guard))
            case st.Store(pointer, index, value, guard):
                assert value.type.nbytes <= 16
                self.write(pointer, index, self.each(value), self.narrowed(mask, guard))
            case st.AsyncCopy(destination, to, source, start, lanes, guard):
                values = self.read(source, start, lanes, self.narrowed(mask, guard))
                self.write(destination, to, values, mask, writer=SEVERAL)
            case st.Barrier(whole_group=False):
                self.whole_warps(mask)
                for array in self.shared:
                    array.read_since_warp_barrier[:] = False
            case st.Barrier():
                groups = mask.reshape(self.groups, -1)
                assert (groups.all(axis=1) == groups.any(axis=1)).all(), "only some threads reach a barrier"
                for array in self.shared:
                    array.synchronise(groups[:, 0])
            case st.LoadMatrices(target, pointer, index, is_transposed):
                self.whole_warps(mask)
                count = target.type.lanes
                rows = self.read(pointer, index, 8, mask & (self.thread[:, 0] % 32 < 8 * count))
                if is_transposed:
                    rows = rows.reshape(-1, 8, 8).transpose(0, 2, 1).reshape(rows.shape).copy()
                words = rows.view(np.int32).reshape(-1, 4, 32)[:, :count]
                self.values[target] = words.transpose(0, 2, 1).reshape(self.size, count)
            case st.MatrixProduct():
                self.matrix_product(statement, mask)
            case st.Loop(counter, start, stop, step, body):
                self.values[counter] = self.each(start)
                while (running := mask & (self.values[counter] < self.each(stop))[:, 0]).any():
                    self.block(body, running)
                    self.values[counter] = self.values[counter] + step
            case st.Branch(condition, body, otherwise):
                taken = self.narrowed(mask, condition)
                self.block(body, taken)
                self.block(otherwise, mask & ~taken)

    @staticmethod
    def whole_warps(mask):
        warps = mask.reshape(-1, 32)
        assert (warps.all(axis=1) == warps.any(axis=1)).all(), "only part of a warp reaches a warp's operation"

    def matrix_product(self, product, mask):
        def matrix(word):
            return self.each(word).copy().view(TYPES[product.scalar]).astype(np.float32).reshape(-1, 8, 8)

        self.whole_warps(mask)
        total = self.each(product.total).copy()
        for depth, b in enumerate(product.b):
            for half in (0, 1):
                block = np.einsum("wmk,wnk->wmn", matrix(product.a[2 * depth + half]), matrix(b))
                total[mask, 2 * half : 2 * half + 2] += block.reshape(self.size, 2)[mask]
        self.values[product.total] = total


class SimulatedProgram(Program):
    def __init__(self, runtime, kernel):
        assert kernel.shared_bytes <= runtime.target.shared_bytes
        assert kernel.group_size <= runtime.target.max_group
        self.runtime, self.kernel = runtime, kernel

    def launch(self, stream, launch, addresses):
        pointers = []
        for pointer, address in zip(self.kernel.pointers, addresses, strict=True):
            data, offset = self.runtime.find(address)
            dtype = TYPES[pointer.scalar]
            pointers.append((data[: data.size - data.size % dtype.itemsize].view(dtype), offset // dtype.itemsize))
        Execution(self.kernel, launch.work, pointers, launch.integers)


class SimulatedRuntime(DeviceRuntime):
    language = "cuda"

    def __init__(self, target=HOPPER):
        self.target = target
        self.device = Device("cuda", 999, "a simulated GPU", dtypes.DATA, is_gpu=True)
        self.starts, self.allocations, self.end = [], weakref.WeakValueDictionary(), 4096

    def find(self, address):
        start = self.starts[bisect.bisect_right(self.starts, address) - 1]
        return self.allocations[start].data, address - start

    def load(self, spec):
        return SimulatedProgram(self, spec.kernel)

    def allocate(self, nbytes, stream):
        memory = self.allocations[self.end] = Memory()
        # All ones is a NaN in every float type.
        memory.address, memory.data = self.end, np.full(nbytes, 0xFF, np.uint8)
        self.starts.append(self.end)
        self.end += (nbytes // 256 + 1) * 256
        return memory

    def upload(self, data, stream):
        memory = self.allocate(data.nbytes, stream)
        memory.data[:] = data.reshape(-1).view(np.uint8)
        return memory

    def upload_shared(self, data):
        return self.upload(data, None)

    def write(self, address, data, stream):
        memory, offset = self.find(address)
        memory[offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)

    def download(self, address, into, stream):
        data, offset = self.find(address)
        into.reshape(-1).view(np.uint8)[:] = data[offset : offset + into.nbytes]

    def order(self, earlier, later):
        """Launches finish before they return, so there is nothing to wait for."""

    def time(self, calls):
        raise NotImplementedError("a simulation's time means nothing")
