"""OpenCL images of buffers' contents: the buffer's own memory where the driver allows that, else one copy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from depthwise.ir import Type
from depthwise.ir.statements import Texture
from depthwise.runtimes.base import Address
from depthwise.runtimes.opencl import checks

# Every driver with images has these. Other types are read as their bits.
_CHANNEL_TYPES = {
    "float32": cl.channel_type.FLOAT,
    "float16": cl.channel_type.HALF_FLOAT,
    "bfloat16": cl.channel_type.UNSIGNED_INT16,
    "int16": cl.channel_type.UNSIGNED_INT16,
    "int8": cl.channel_type.UNSIGNED_INT8,
    "uint8": cl.channel_type.UNSIGNED_INT8,
}


class ConstantBuffer(cl.Buffer):
    """A buffer that never changes, so that its image is made only once."""

    image: Any = None


class Images:
    def __init__(self, context: Any, handle: Any, record: Callable[[Any], None]) -> None:
        """`record` is told of each copy's event."""
        self.context, self.handle, self.record = context, handle, record

    @functools.cached_property
    def can_alias(self) -> bool:
        return checks.aliases_buffers(self.context, self.handle)

    def of(self, texture: Texture, address: Address, integers: Sequence[int], queue: Any) -> Any:
        buffer = address[0]
        if not isinstance(buffer, ConstantBuffer) or texture.is_batched:
            return self.make(texture, address, integers, queue)
        if buffer.image is None:
            image = self.make(texture, address, integers, queue)
            queue.finish()  # since any other queue may read it next
            buffer.image = image
        return buffer.image

    def make(self, texture: Texture, address: Address, integers: Sequence[int], queue: Any) -> Any:
        (buffer, offset), itemsize = address, Type(texture.source.scalar).itemsize
        layout = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[texture.source.scalar])
        pitch = 4 * texture.width * itemsize
        count, step = (integers[0], integers[1] * itemsize) if texture.is_batched else (1, 0)
        is_dense, shape = count == 1 or step == texture.rows * pitch, (texture.width, count * texture.rows)
        if is_dense and not offset and self.is_aliasable(buffer, texture.width):
            return cl.create_image(self.context, cl.mem_flags.READ_ONLY, layout, shape, (pitch,), buffer=buffer)
        image = cl.create_image(self.context, cl.mem_flags.READ_ONLY, layout, shape)
        for index, rows in [(0, shape[1])] if is_dense else [(index, texture.rows) for index in range(count)]:
            where = {"offset": offset + index * step, "origin": (0, index * rows), "region": (texture.width, rows)}
            self.record(cl.enqueue_copy(queue, image, buffer, **where))
        return image

    def is_aliasable(self, buffer: Any, width: int) -> bool:
        """Say whether an image can share this memory. Host memory and sub-buffers may begin where an image cannot."""
        is_own = (
            not buffer.flags & cl.mem_flags.USE_HOST_PTR and buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) is None
        )
        return self.can_alias and is_own and width % checks.pitch_alignment(self.handle) == 0
