"""Gives an operator its kernels.

On the CPU and CUDA the kernel is that of `boxed.ll`. A call from Python that needs no gradient, as those of a compiled
graph are, goes to the same table without PyTorch's dispatcher: converting the arguments for it takes several times as
long as the launch, and it would run the operator's autograd rule, which is in Python.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from depthwise.runtimes.native import cpython, jit, loader
from depthwise.torch.memory import Launch
from depthwise.torch.native import arguments, calls, library
from depthwise.torch.native.calls import Calls, Prepared
from depthwise.torch.native.table import TABLE

_WORDS = ctypes.POINTER(ctypes.c_int64)
# It takes the stack, the key and its bytes, the status, and where to put the results and an error's message.
_IN_PYTHON = ctypes.CFUNCTYPE(
    None, _WORDS, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, _WORDS, ctypes.POINTER(ctypes.c_void_p)
)
_DEVICES = ("CPU",) if torch.version.hip else ("CPU", "CUDA")


class _Failure(threading.local):
    """The error of this thread's last call through `boxed.ll`, which can throw only a RuntimeError with its message."""

    error: BaseException | None = None
    message: "ctypes.Array[ctypes.c_char]"


_failure = _Failure()
_LIBRARY = torch.library.Library("depthwise", "FRAGMENT")  # type: ignore[no-untyped-call]
_registered: list["_Operator"] = []
cpython.immortal(_registered)


def _tuples(given: tuple[Any, ...]) -> list[Any]:
    return [tuple(each) if isinstance(each, list) else each for each in given]


def _through_dispatcher(dispatch: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    _failure.error = None
    try:
        return dispatch(*given, **named)
    except RuntimeError:
        if _failure.error is None:
            raise
    try:
        raise _failure.error
    finally:
        _failure.error = None


class _Shortcut(functools.partial[Any]):
    """Stands in for the function with which an operator's Python object calls the dispatcher."""

    __wrapped__: Callable[..., Any]

    def __hash__(self) -> int:
        return hash(self.__wrapped__)  # the operator's own hash is this


class _Operator:
    def __init__(self, operator: Any, cache: Calls) -> None:
        self._operator, self._calls = operator, cache
        parameters = operator._schema.arguments
        self._kinds = [arguments.kind_of(each) for each in parameters]
        self._defaults = [each.default_value if each.has_default_value() else NotImplemented for each in parameters]
        self._written = [index for index, each in enumerate(parameters) if each.alias_info and each.alias_info.is_write]

    def _completed(self, given: tuple[Any, ...]) -> list[Any]:
        return _tuples((*given, *self._defaults[len(given) :]))

    def _fits(self, whole: list[Any]) -> bool:
        """Whether the dispatcher would pass these arguments on as they are."""
        pairs = zip(self._kinds, whole, strict=False)
        return len(whole) == len(self._kinds) and all(kind.fits(each) for kind, each in pairs)

    def in_python(self, *given: Any) -> Any:
        return self._calls.in_python(*self._completed(given))

    def _run(self, prepared: Prepared, *given: Any) -> Any:
        whole = self._completed(given)
        calls.mark_written(whole, self._written)
        return prepared(*whole)

    def _from_stack(self, stack: Any, key: int, key_bytes: int, status: int, handles: Any, message: Any) -> None:
        try:
            given = tuple(kind.read(stack[index]) for index, kind in enumerate(self._kinds))
            calls.check_status(status, prepared := self._calls.find(*given))
            results = prepared(*given)
            if TABLE and key_bytes and isinstance(prepared, Launch):
                TABLE.add_launch(ctypes.string_at(key, key_bytes), prepared, given)
            for index, result in enumerate([results] if isinstance(results, torch.Tensor) else results or ()):
                handles[index] = arguments.new_handle(result)
            message[0] = None
        except BaseException as error:
            _failure.error, _failure.message = error, ctypes.create_string_buffer(str(error).encode(errors="replace"))
            message[0] = ctypes.addressof(_failure.message)

    def add_boxed_kernel(self, module: jit.Code, index: int) -> None:
        kinds, in_python = loader.record([kind.number for kind in self._kinds]), _IN_PYTHON(self._from_stack)
        self._owned = (kinds, in_python)
        fields = [next(calls.owners), kinds.ctypes.data, cpython.address_of(in_python)]
        library.write(module, "operators", fields, first=len(fields) * index)
        implement = library.function("aoti_torch_library_impl", ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        for device in _DEVICES:
            status = implement(
                _stable_library(device), self._operator.name().encode(), module.address(f"boxed.{index}")
            )
            assert not status

    def add_shortcut(self, holder: Any) -> None:
        """`holder` is the operator, or the packet of its overloads."""
        dispatch = functools.partial(_through_dispatcher, holder._op)

        def find(*given: Any) -> Prepared:
            whole = self._completed(given)
            if not self._fits(whole) or (torch.is_grad_enabled() and torch._C._any_requires_grad(*given)):
                return dispatch
            prepared = self._calls.find(*whole)
            return prepared if isinstance(prepared, Launch) else functools.partial(self._run, prepared)

        shortcut = _Shortcut(calls.builtin(find, dispatch, self._written, heeds_profiler=True))
        holder._op = functools.update_wrapper(shortcut, holder._op)


@functools.cache
def _stable_library(device: str) -> ctypes.c_void_p:
    text, handle = ctypes.c_char_p, ctypes.c_void_p()
    create = library.function("aoti_torch_library_init_impl", text, text, text, ctypes.c_uint32, ctypes.c_void_p)
    status = create(b"depthwise", device.encode(), b"depthwise", 0, ctypes.byref(handle))
    assert not status
    return handle


def register(operator: Any, cache: Calls) -> None:
    """Make these calls the kernel of an operator of `torch.ops.depthwise` that has no other overload.

    Its results are tensors. Its arguments may be tensors, lists of integers, integers, floats, booleans, strings and
    dtypes, and any may be optional. `describe` gets them all in order, with tuples for lists.
    """
    kernel, name = _Operator(operator, cache), operator.name()
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeExplicitAutograd"):
        _LIBRARY.impl(name, kernel.in_python, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    if library.MODULE:
        assert len(_registered) < library.MOST_OPERATORS
        kernel.add_boxed_kernel(library.MODULE, len(_registered))
        _registered.append(kernel)
        kernel.add_shortcut(operator)
        kernel.add_shortcut(operator.overloadpacket)
        # TorchScript knows an operator by this function.
        torch.jit._builtins._register_builtin(operator.overloadpacket.op, name)


for _function in (_through_dispatcher, _Operator.in_python, _Operator._run, _Operator._from_stack):
    calls.hide_from_dynamo(_function)
