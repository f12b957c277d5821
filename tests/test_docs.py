"""The manual's code runs, its commands parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from conftest import require
from processes import run_script

from depthwise import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The file that the manual loads, and a real one to stand for it.
_EXAMPLE_MODEL, _REAL_MODEL = "net.tflite", "vww_96_int8.tflite"


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def _prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def _pages(language=None):
    pages = [page for page in PAGES if language is None or _blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@_pages("python")
def test_python_runs(page, tmp_path, request):
    code = "\n".join(_blocks(page, "python"))
    if "torch" in code:
        pytest.importorskip("torch")
    if "jax" in code:
        pytest.importorskip("jax")
    if '"opencl"' in code:
        require("opencl")
    if _EXAMPLE_MODEL in code:
        (tmp_path / _EXAMPLE_MODEL).symlink_to(request.getfixturevalue("data").resolve() / "models" / _REAL_MODEL)
    start = f"import os\nos.chdir({str(tmp_path)!r})\n"
    status, _, errors = run_script(tmp_path, start + code, DEPTHWISE_CACHE_DIR=str(tmp_path / "cache"))
    assert status == 0, errors


@_pages("sh")
def test_commands_exist(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in "".join(_blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "depthwise":
            options = typer.main.get_command(cli.app).commands[words[0]].params
            assert {word for word in words if word.startswith("--")} <= {name for each in options for name in each.opts}
        elif program == "make":
            assert words[0] in targets
        for script in (word for word in words if word.endswith(".py")):
            source = (ROOT / script).read_text()
            flags = [word for word in words if word.startswith("--")] if program == "python" else []
            assert all(f'"{flag}"' in source for flag in flags), line


@_pages()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", _prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
