"""The public interface changes only together with its pin, tests/data/interface.txt."""

import importlib
import inspect
from pathlib import Path

import interface
import pytest

PIN = Path(__file__).with_name("data") / "interface.txt"
# A paragraph for each module, and then the command's.
PINNED = dict(zip((*interface.MODULES, "command"), PIN.read_text("utf-8").strip().split("\n\n"), strict=True))


def _assert_is_pinned(lines, part):
    present, pinned = set(lines), set(PINNED[part].splitlines())
    assert not pinned - present, "this is gone or changed, which may break users' code"
    assert not present - pinned, "to publish this, run: python tests/support/interface.py > tests/data/interface.txt"


@pytest.fixture(params=interface.MODULES)
def module(request):
    if "torch" in request.param:
        pytest.importorskip("torch")
    if "jax" in request.param:
        pytest.importorskip("jax")
    return importlib.import_module(request.param)


def test_names_and_signatures(module):
    _assert_is_pinned(interface.module_lines(module.__name__), module.__name__)


def test_commands_and_flags():
    _assert_is_pinned(interface.command_lines(), "command")


@pytest.mark.parametrize("module", ["depthwise", "depthwise.torch"], indirect=True)
def test_all_lists_whatever_a_package_shows(module):
    shown = {name for name, value in vars(module).items() if not (name.startswith("_") or inspect.ismodule(value))}
    assert shown <= set(module.__all__)
