"""Joins a network's tasks into one `Executable`, whose workspace begins with the network's tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from depthwise.arrays import host
from depthwise.dtypes import HostArray
from depthwise.engine import lower, split
from depthwise.errors import ArgumentError, ArgumentTypeError, ModelError
from depthwise.executable import Executable, ExecutableBuilder, Ref
from depthwise.graph.form import Node
from depthwise.graph.lowering.tasks import Inside, Operand, Task
from depthwise.graph.passes.memory import reserved_bytes
from depthwise.graph.values import Value
from depthwise.kernels import TunableRecipe
from depthwise.kernels.network.base import Operation
from depthwise.runtimes import Runtime


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelError(f"{node}: {error}") from None


def padded(data: HostArray) -> HostArray:
    """Return a constant's bytes, aligned and with room for a kernel's last vector."""
    block = host.aligned_empty((reserved_bytes(data.size, data.itemsize),), np.dtype(np.uint8))[0]
    block[data.nbytes :] = 0
    block[: data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
    return block


def link(
    tasks: Mapping[Node, Sequence[Task]],
    offsets: Mapping[Value, int],
    nbytes: int,
    runtime: Runtime,
    *,
    for_any_size: bool = False,
) -> tuple[Executable, dict[Node, slice]]:
    """Return the executable, and which of its launches are each node's. The tensors take up so many bytes."""
    launches = {}

    def fill(into: ExecutableBuilder) -> None:
        with into.scratch(nbytes) as tensors:
            for node, own in tasks.items():
                first = into.launch_count
                with blaming(node):
                    for task in own:
                        _lower(task, tensors, offsets, into, for_any_size)
                launches[node] = slice(first, into.launch_count)

    return lower.build(fill, runtime), launches


def _lower(task: Task, tensors: Ref, offsets: Mapping[Value, int], into: ExecutableBuilder, for_any_size: bool) -> None:
    def locate(name: str, operand: Operand) -> Ref:
        found, skipped = operand if isinstance(operand, Inside) else (operand, 0)
        if not isinstance(task.recipe, TunableRecipe):  # only a depthwise layer can be cut into chunks
            split.check_size("one of its tensors", found.nbytes, into.target, "use a smaller batch, or another device")
        if isinstance(found, Value) and found.data is None:
            return tensors.advanced(offsets[found] + skipped)
        return into.constant(name, padded(found.array if isinstance(found, Value) else found)).advanced(skipped)

    arrays = {name: locate(name, operand) for name, operand in task.operands.items()}
    if isinstance(task.recipe, TunableRecipe):
        lower.layer(task.recipe, task.sizes, arrays, into)
    elif for_any_size and isinstance(task.recipe, Operation):
        task.recipe.lower_for_any_size(task.sizes, arrays, into)
    else:
        task.recipe.lower(task.sizes, arrays, into)
