"""The exceptions that the library raises."""


class Error(Exception):
    """The base of every error raised by `depthwise`."""


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or its elements, have a type that cannot work."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or failed to compile or run a kernel."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation failed. The device can still be used."""


class GroupTooLargeError(DeviceError):
    """A driver runs a compiled kernel only in groups of at most `limit` threads, and the kernel needs more."""

    def __init__(self, message: str, limit: int) -> None:
        super().__init__(message)
        self.limit = limit

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.limit)


class ModelError(ArgumentError):
    """A model is damaged, inconsistent, too large, or has operators that cannot be run."""
