"""Finds which arrays a kernel touches and how narrowly, which a language without pointers must know to declare them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from depthwise.ir import statements as st
from depthwise.ir.statements import Kernel, Pointer


class Accesses(NamedTuple):
    # For each pointer, the parameter or allocation that it points into.
    arrays: dict[Pointer, Pointer]
    # For each array that is read or written, the bytes of its narrowest access.
    narrowest: dict[Pointer, int]
    # The parameters among those, in order.
    parameters: list[Pointer]


def _statements(body: list[st.Statement]) -> Iterator[st.Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, st.Loop | st.Branch):
            yield from _statements(statement.body)
        if isinstance(statement, st.Branch):
            yield from _statements(statement.otherwise)


def accesses(kernel: Kernel) -> Accesses:
    arrays = {pointer: pointer for pointer in kernel.pointers}
    narrowest: dict[Pointer, int] = {}
    for statement in _statements(kernel.body):
        match statement:
            case st.Allocate(pointer):
                arrays[pointer] = pointer
            case st.Offset(pointer, base):
                arrays[pointer] = arrays[base]
            case st.Load(target=value, pointer=pointer) | st.Store(value=value, pointer=pointer):
                array, nbytes = arrays[pointer], value.type.nbytes
                narrowest[array] = min(nbytes, narrowest.get(array, nbytes))
    return Accesses(arrays, narrowest, [pointer for pointer in kernel.pointers if pointer in narrowest])


def without_unused_pointers(kernel: Kernel) -> Kernel:
    """Return the kernel without the array parameters that it never mentions, such as an absent bias."""
    used = {value for each in _statements(kernel.body) for value in vars(each).values() if isinstance(value, Pointer)}
    used |= {texture.source for texture in kernel.textures}
    return replace(kernel, pointers=[pointer for pointer in kernel.pointers if pointer in used])
