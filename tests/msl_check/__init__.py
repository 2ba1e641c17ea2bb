"""Refuses what Apple's Metal compiler is documented to refuse, though C++ accepts it.

It is a model of that compiler, not the compiler: clang reads the shader as C++ for OpenCL, which
knows address spaces, against an allow-list library, and rules over the syntax tree do the rest.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from clang.cindex import TranslationUnit

from . import frontend, rules


class Problem(NamedTuple):
    file: str
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}"


def check(text: str, name: str) -> list[Problem]:
    """The problems of a self-contained shader, which is called `name` until a #line renames it."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    unit = frontend.parse(text.encode("ascii", "replace").decode())
    findings = chain(_not_ascii(unit, text), frontend.errors(unit), rules.findings(unit))
    problems = set()
    for location, reason in findings:
        file, line = frontend.presumed(location)
        problems.add(Problem(name if file in (frontend.SHADER, "") else file, line, reason))
    return sorted(problems)


def _not_ascii(unit: TranslationUnit, text: str) -> Iterator[frontend.Finding]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.isascii():
            yield unit.get_location(frontend.SHADER, (number, 1)), "a character is not ASCII"
