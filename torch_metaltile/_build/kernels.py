"""Reads Metal sources: their text with its includes, their kernels and their lists of variants."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

TYPE_SETS = {"floats": ["float", "half", "bfloat"], "halves": ["half", "bfloat"]}

INCLUDE = re.compile(r'#include "(.+)"')
COMMENT = re.compile(r"//.*")
KERNEL = re.compile(
    r"template <(?P<template>[^>]*)>\s*"
    r"\[\[max_total_threads_per_threadgroup\((?P<threads>\w+)\)\]\]\s*"
    r"kernel void\s+(?P<name>\w+)\((?P<parameters>[^{]*)\)\s*\{"
)
PARAMETER = re.compile(
    r"\s*(?P<type>.*?)\s*\b\w+\s*\[\[(?P<attribute>\w+)(\((?P<slot>\d+)\))?\]\],?"
)
VARIANTS = re.compile(r"// variants: (\w+)<(\w+(?:, \w+)*)> for (.*)")
LOOP = re.compile(r" ?(\w+) in((?: \w+)+)")
# A comment that resembles a `// variants:` line must parse as one, so a misspelt list is an error.
LIKE_VARIANTS = re.compile(
    r"\s*//\s*(?:variants?\s*:|\w*:?\s*\w+<[\w, ]*>\s+\w+\s+\w+\s+in\b)", re.I
)
LITERAL = re.compile(r"true|false|[0-9]+")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter: a buffer, the parameter struct or a thread's position."""

    type: str
    attribute: str
    slot: int | None

    @property
    def element(self) -> str:
        """The type that a pointer or reference leads to."""
        return self.type.rstrip("*&").split()[-1]


@dataclass(frozen=True)
class Kernel:
    """A kernel template."""

    name: str
    template: tuple[str, ...]
    max_threads: str
    parameters: tuple[Parameter, ...]

    @property
    def bound(self) -> list[Parameter]:
        """The buffers in the order of their slots. The last is the parameter struct."""
        bound = [p for p in self.parameters if p.slot is not None]
        return sorted(bound, key=lambda p: p.slot or 0)


@dataclass(frozen=True)
class Variant:
    """A kernel of a source, with its template arguments."""

    source: "Source"
    kernel: Kernel
    arguments: tuple[str, ...]

    @property
    def name(self) -> str:
        return "_".join((self.kernel.name, *self.arguments))

    @property
    def instance(self) -> str:
        return f"{self.kernel.name}<{', '.join(self.arguments)}>"

    @property
    def buffer_letters(self) -> str:
        """See `Variant::buffers` in csrc/runtime/variant.h."""
        given = dict(zip(self.kernel.template, self.arguments, strict=True))
        letters = ""
        for buffer in self.kernel.bound[:-1]:
            element = given.get(buffer.element, buffer.element)
            letter = element[0] if element in (*TYPE_SETS["floats"], "Report") else "x"
            letters += letter if "const" in buffer.type.split() else letter.upper()
        return letters


def kernels_in(text: str) -> dict[str, Kernel]:
    """The kernel templates that a text defines, by name."""
    kernels = {}
    for match in KERNEL.finditer(text):
        parameters = tuple(
            Parameter(p["type"], p["attribute"], int(p["slot"]) if p["slot"] else None)
            for p in PARAMETER.finditer(match["parameters"])
        )
        template = tuple(part.split()[-1] for part in match["template"].split(","))
        kernels[match["name"]] = Kernel(match["name"], template, match["threads"], parameters)
    return kernels


def headers_in(folder: Path) -> dict[str, str]:
    """The text of each header under metal/lib, by its path from there."""
    files = (file for file in folder.rglob("*.h") if not file.name.startswith("."))
    return {file.relative_to(folder).as_posix(): file.read_text(encoding="ascii") for file in files}


class Source:
    """A Metal text, and the headers that it may include. Errors call it `file`."""

    def __init__(self, file: str, text: str, headers: Mapping[str, str], name: str = "") -> None:
        self.file, self.text, self.headers = file, text, headers
        self.name = name or Path(file).stem
        self._expanded: dict[str, tuple[str, str]] = {}

    @classmethod
    def read(cls, path: Path, headers: Mapping[str, str] | None = None) -> "Source":
        """A family's file, with the headers of the `lib` folder beside it."""
        headers = headers_in(path.parent / "lib") if headers is None else headers
        return cls(f"{path.parent.name}/{path.name}", path.read_text(encoding="ascii"), headers)

    def expanded(self, target: str) -> tuple[str, str]:
        """The target's primitives, and then this text, with all that they include written out."""
        seen: set[str] = set()

        def lines(file: str, text: str) -> Iterator[str]:
            yield f'#line 1 "{file}"'
            for number, line in enumerate(text.splitlines(), 1):
                if not (include := INCLUDE.match(line)):
                    yield "" if line == "#pragma once" else line
                    continue
                choices = (f"{target}/{include[1]}", include[1])
                found = next((name for name in choices if name in self.headers), None)
                if found is None:
                    raise ValueError(f"{file}:{number}: metal/lib has no {include[1]}")
                if found not in seen:
                    seen.add(found)
                    yield from lines(f"metal/lib/{found}", self.headers[found])
                yield f'#line {number + 1} "{file}"'

        if target not in self._expanded:
            primitives = "\n".join([*lines(self.file, '#include "target.h"'), ""])
            self._expanded[target] = primitives, "\n".join([*lines(self.file, self.text), ""])
        return self._expanded[target]

    @cached_property
    def _code(self) -> str:
        return COMMENT.sub("", self.expanded("mps")[1])

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        return kernels_in(self._code)

    @cached_property
    def _words(self) -> set[str]:
        return {*re.findall(r"\w+", self._code, re.ASCII), *TYPE_SETS["floats"]}

    def variant(self, kernel: str, arguments: Sequence[str]) -> Variant:
        """A variant, listed or not. Arguments become code, so each is a literal or a known name."""
        if kernel not in self.kernels:
            raise ValueError(f"{kernel} is no kernel template")
        if len(arguments) != len(template := self.kernels[kernel].template):
            raise ValueError(f"{kernel} takes the template arguments {', '.join(template)}")
        for argument in arguments:
            if argument not in self._words and not LITERAL.fullmatch(argument):
                raise ValueError(f"{argument!r} is defined nowhere")
        return Variant(self, self.kernels[kernel], tuple(arguments))

    @cached_property
    def variants(self) -> list[Variant]:
        """The variants listed by lines like `// variants: kernel<A, B> for A in x y; B in A z`."""
        listed: dict[str, Variant] = {}
        for number, line in enumerate(self.text.splitlines(), 1):
            if LIKE_VARIANTS.match(line):
                self.expanded("mps")  # outside the `try`: a bad include names its own line
                try:
                    listed |= {variant.name: variant for variant in self._listed_in(line)}
                except ValueError as error:
                    raise ValueError(f"{self.file}:{number}: {error}") from None
        if unlisted := kernels_in(self.text).keys() - {v.kernel.name for v in listed.values()}:
            raise ValueError(f"{self.file}: no `// variants:` line lists {min(unlisted)}")
        return list(listed.values())

    def _listed_in(self, line: str) -> Iterator[Variant]:
        wrong_form = "a list must read `// variants: kernel<A, B> for A in x y; B in z`"
        if not (match := VARIANTS.fullmatch(line)):
            raise ValueError(wrong_form)
        kernel, arguments, loops = match[1], match[2].split(", "), match[3].split(";")
        sets = {**TYPE_SETS, "functions": re.findall(r"^FUNCTION\((\w+),", self.text, re.MULTILINE)}
        choices: list[dict[str, str]] = [{}]
        unused: set[str] = set()
        for loop in map(LOOP.fullmatch, loops):
            if not loop:
                raise ValueError(wrong_form)
            values = [value for word in loop[2].split() for value in sets.get(word) or [word]]
            choices = [{**c, loop[1]: c.get(value, value)} for c in choices for value in values]
            unused = unused - {*values} | {loop[1]}
        if unused := unused - {*arguments}:
            raise ValueError(f"the variable {min(unused)} is not used")
        for choice in choices:
            yield self.variant(kernel, [choice.get(word, word) for word in arguments])
