"""Matches a file of labels to a model's classes. One that does not fit is refused: its names may be shifted."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from depthwise.errors import ArgumentError

INDEX = re.compile(r"[0-9]{1,9}")
# As in "0 cat", "0: cat", "0,cat" and "0. cat", but not "0.5 litres".
_NUMBERED = re.compile(rf"({INDEX.pattern})(?:[\s:]|[,;.)](?![0-9]))[\s:]*(.*)")
_NUMBER_LAST = re.compile(rf"(.*?)[\s:,;=]+({INDEX.pattern})")
_BACKGROUND = re.compile(r"[\W_]*background[\W_]*", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"[\W_]*|n/a|none|unlabell?ed", re.IGNORECASE)


@dataclass(frozen=True)
class Listed:
    """Names in the order of their classes."""

    names: Sequence[str]

    def for_classes(self, count: int) -> dict[int, str]:
        names = self.names
        if len(names) == count + 1 and _BACKGROUND.fullmatch(names[0]):
            names = names[1:]
        if len(names) != count:
            raise ArgumentError(f"there are {len(names)} labels for {count} classes; {_advice(len(names), count)}")
        return dict(enumerate(names))


@dataclass(frozen=True)
class Numbered:
    """Names that each come with their class. Some classes may have none, as in COCO's list."""

    pairs: Sequence[tuple[int, str]]

    def for_classes(self, count: int) -> dict[int, str]:
        names = dict(self.pairs)
        if len(names) < len(self.pairs):
            ((repeated, _),) = Counter(index for index, _ in self.pairs).most_common(1)
            raise ArgumentError(f"several labels have the number {repeated}; give each class one name")
        if max(names) != count - 1:
            raise ArgumentError(
                f"{len(names)} labels are numbered from {min(names)} to {max(names)}, and the model's {count} classes "
                f"from 0 to {count - 1}; number them as the model does, or list the names in order in a .json file"
            )
        return names


@dataclass(frozen=True)
class Lines:
    """A text file's lines. What its blank lines and numbers mean depends on how many classes there are."""

    lines: Sequence[str]

    def for_classes(self, count: int) -> dict[int, str]:
        filled = list(filter(None, self.lines))
        pairs = [(int(match[1]), match[2]) for line in filled if (match := _NUMBERED.fullmatch(line))]
        if len(pairs) == len(filled) and not (len(filled) == count and _are_quantities(pairs)):
            return Numbered(pairs).for_classes(count)
        if len(pairs) == len(filled) - 1 > 1 and [index for index, _ in pairs] == list(range(len(pairs))):
            return Numbered(pairs).for_classes(count)  # The other line is a header.
        _check_final_numbers(filled)
        # A blank line may stand for a class with no name, be mere spacing, or come before a closing remark.
        first_paragraph = self.lines[: [*self.lines, ""].index("")]
        fitting = [names for names in (self.lines, filled, first_paragraph) if len(names) == count]
        return Listed(fitting[0] if fitting else filled).for_classes(count)


Labels = Listed | Numbered | Lines


def for_detector(labels: Labels, count: int) -> dict[int, str]:
    """A detector's classes count from 0 and leave out the background, for which its label maps keep the number 0."""
    with suppress(ArgumentError):
        names = labels.for_classes(count + 1)
        if _BACKGROUND.fullmatch(first := names.get(0, "")) or _PLACEHOLDER.fullmatch(first):
            return {index - 1: name for index, name in names.items() if index}
    names = labels.for_classes(count)
    if 0 not in names:
        raise ArgumentError(f"the labels are numbered from {min(names)} to {max(names)}; number them 1 to {count}")
    return names


def _are_quantities(pairs: Sequence[tuple[int, str]]) -> bool:
    """Whether the numbers belong to the names, as in "30 km/h": most are no class, or most names need them."""
    classes = sum(index < len(pairs) for index, _ in pairs)
    return 2 * min(classes, len({name for _, name in pairs})) <= len(pairs) and len(pairs) > 1


def _check_final_numbers(lines: Sequence[str]) -> None:
    """Lines such as "cat 2" are fine as they stand only if their numbers agree with their order."""
    numbers = list({match[1]: int(match[2]) for line in lines if (match := _NUMBER_LAST.fullmatch(line))}.values())
    if len(numbers) == len(lines) and numbers != sorted(numbers) and max(numbers) <= len(lines):
        raise ArgumentError("the labels end in numbers that are out of order; start each line with its class's number")


def _advice(labels: int, classes: int) -> str:
    if labels == classes - 1:
        return "add the missing name, which is often 'background' for class 0"
    if labels == classes + 1:
        return "remove the extra one, which is often a header, a comment or a background class"
    return "give this model's own, one on each line or in a file named .json, .yaml, .csv or .pbtxt"
