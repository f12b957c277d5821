"""Lists the public interface. To pin a deliberate change, write its output to tests/data/interface.txt."""

import dataclasses
import importlib
import inspect

import typer.main

from depthwise.cli import app

MODULES = ("depthwise", "depthwise.torch", "depthwise.torch.causal", "depthwise.jax")
# Users get these from the library, and never call their constructors.
_HANDED_OUT = (
    "CompileEntry",
    "CompileReport",
    "CountedEntry",
    "Device",
    "DeviceArray",
    "Entry",
    "Plan",
    "Report",
    "TensorInfo",
)
_PROTOCOLS = ("__array__", "__call__", "__dlpack__", "__dlpack_device__", "__getitem__", "__iter__", "__len__")


def _parameters(function):
    """Without annotations, whose text depends on the version of Python."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])


def _class_lines(name, kind):
    bases = ", ".join(base.__name__ for base in kind.__bases__ if base is not object)
    yield f"{name}: class({bases})"
    if issubclass(kind, Exception):
        return
    if kind.__name__ not in _HANDED_OUT:
        yield f"{name}{_parameters(kind)}"
    own = [base for base in kind.__mro__ if base.__module__.startswith("depthwise")]
    members = {member for base in own for member in vars(base)}
    members |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in sorted(members):
        if member in _PROTOCOLS or not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{_parameters(value) if inspect.isroutine(value) and callable(value) else ''}"


def module_lines(path):
    module = importlib.import_module(path)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from _class_lines(f"{path}.{name}", value)
        else:
            yield f"{path}.{name}{_parameters(value) if callable(value) else ''}"


def command_lines(command=None, words="$ depthwise"):
    command = command or typer.main.get_command(app)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    spelled = [(each.name.upper() + "..." * (each.nargs < 0), each.required) for each in arguments]
    yield " ".join([words, *(name if is_required else f"[{name}]" for name, is_required in spelled)])
    for option in command.params:
        if option not in arguments:
            flags = "/".join(option.opts + option.secondary_opts)
            value = "" if option.is_flag else " VALUE" + "..." * option.multiple
            yield f"{words} {flags}{value} ({'required' if option.required else f'default {option.default!r}'})"
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from command_lines(inner, f"{words} {name}")


if __name__ == "__main__":
    for path in MODULES:
        print(*module_lines(path), sep="\n", end="\n\n")
    print(*command_lines(), sep="\n")
