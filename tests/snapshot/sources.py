"""Prints a kernel in a form that changes only when its code does."""

import re
from dataclasses import replace

from depthwise.ir import statements as st
from depthwise.printers import print_kernel

_C_COMMENT = re.compile(r"[ \t]*//.*")
_C_DECLARATION = re.compile(r"[\w*&] (?!(?:long|short|char|int)\b)([A-Za-z_]\w*)(?= = |[\[;,)]| \{)")
_C_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_LLVM_COMMENT = re.compile(r"^\s*;.*", re.M)
_LLVM_NAME = re.compile(r"%([\w.]+)|^([\w.]+)(?=:)", re.M)


def _number_llvm(text):
    numbers = {}
    return _LLVM_NAME.sub(
        lambda found: f"{'%' * bool(found[1])}v{numbers.setdefault(found[1] or found[2], len(numbers))}", text
    )


def _number_c(text):
    numbers = {name: f"v{number}" for number, name in enumerate(dict.fromkeys(_C_DECLARATION.findall(text)))}
    return _C_NAME.sub(lambda found: numbers.get(found[0], found[0]), text)


def normalised(kernel, language, target, keeps_names=False):
    """Return the kernel's source without comments, and with its local names numbered."""
    text = print_kernel(replace(kernel, name="snapshot"), language, target)
    text = (_LLVM_COMMENT if language == "llvm" else _C_COMMENT).sub("", text)
    text = "".join(f"{line}\n" for line in text.splitlines() if line.strip())
    if keeps_names:
        return text
    if language == "llvm":
        return _number_llvm(text)
    # The helper functions before the kernel keep their names, which may also be those of the kernel's variables.
    start = text.index("layout(std430" if language == "glsl" else "snapshot(")
    return text[:start] + _number_c(text[start:])


def _statements(body):
    for statement in body:
        yield statement
        for block in ("body", "otherwise"):
            yield from _statements(getattr(statement, block, ()))


def without_unused_pointers(kernel):
    """Return the kernel less the pointer parameters that it never accesses, or the kernel itself if there are none."""
    roots, used = {}, {texture.source for texture in kernel.textures}
    for statement in _statements(kernel.body):
        if isinstance(statement, st.Offset):
            roots[statement.target] = roots.get(statement.base, statement.base)
        else:
            used.update(roots.get(each, each) for each in vars(statement).values() if isinstance(each, st.Pointer))
    unused = set(kernel.pointers) - used
    if not unused:
        return kernel

    def pruned(body):
        return [
            replace(each, **{block: pruned(getattr(each, block)) for block in blocks})
            if (blocks := [block for block in ("body", "otherwise") if hasattr(each, block)])
            else each
            for each in body
            if not (isinstance(each, st.Offset) and roots[each.target] in unused)
        ]

    return replace(kernel, pointers=[each for each in kernel.pointers if each in used], body=pruned(kernel.body))
