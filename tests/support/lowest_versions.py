"""Prints the requirements for `make test-lowest`: those of pyproject.toml, each pinned to its lower bound."""

import tomllib
from pathlib import Path

# PyTorch, which transformers needs, takes gigabytes, and JAX needs NumPy 2. CUDA needs a GPU, and the linters are no
# part of the product.
_LEFT_OUT = ("torch", "transformers", "jax", "cuda", "lint")

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
extras = [each for name, listed in project["optional-dependencies"].items() if name not in _LEFT_OUT for each in listed]
for requirement in project["dependencies"] + extras:
    versions, semicolon, marker = requirement.partition(";")
    if not versions.startswith(f"{project['name']}["):
        print(versions.replace(">=", "==") + semicolon + marker)
