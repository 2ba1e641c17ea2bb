"""Reads the .metal files: their text with its includes, their kernels and their variants."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TYPE_SETS = {"floats": ["float", "half", "bfloat"], "halves": ["half", "bfloat"]}

INCLUDE = re.compile(r'#include "(.+)"')
KERNEL = re.compile(
    r"template <(?P<template>[^>]*)>\s*"
    r"\[\[max_total_threads_per_threadgroup\((?P<threads>\w+)\)\]\]\s*"
    r"kernel void\s+(?P<name>\w+)\((?P<parameters>[^{]*)\)\s*\{"
)
PARAMETER = re.compile(r"\s*(?P<type>.*?)\s*\b\w+\s*\[\[(?P<attribute>\w+)(\((?P<slot>\d+)\))?\]\],?")
VARIANTS = re.compile(r"^// variants: (\w+)<(.*)> for (.*)$", re.MULTILINE)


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
    """A kernel with its template arguments."""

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
        """See `Variant::buffers` in csrc/backends/variant.h."""
        given = dict(zip(self.kernel.template, self.arguments, strict=True))
        letters = ""
        for buffer in self.kernel.bound[:-1]:
            element = given.get(buffer.element, buffer.element)
            letter = element[0] if element in (*TYPE_SETS["floats"], "Report") else "x"
            letters += letter if "const" in buffer.type.split() else letter.upper()
        return letters


def flattened(path: Path, target: str) -> str:
    """The file with its includes written out, since neither Metal nor NVRTC is given files."""
    root = path.parent
    folders = [root / "lib" / target, root / "lib"]
    seen: set[Path] = set()

    def lines(file: Path) -> Iterator[str]:
        seen.add(file)
        name = file.relative_to(root.parent).as_posix()
        yield f'#line 1 "{name}"'
        for number, line in enumerate(file.read_text(encoding="ascii").splitlines(), 1):
            if not (include := INCLUDE.match(line)):
                yield "" if line == "#pragma once" else line
                continue
            found = next((f / include[1] for f in folders if (f / include[1]).exists()), None)
            if found is None:
                raise ValueError(f"{name}:{number}: metal/lib has no {include[1]}")
            if found not in seen:
                yield from lines(found)
            yield f'#line {number + 1} "{name}"'

    return "\n".join(lines(path)) + "\n"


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


def variants_of(path: Path) -> list[Variant]:
    """Expands the file's lines of the form `// variants: kernel<A, B> for A in x y; B in A z`."""
    own_text = path.read_text(encoding="ascii")
    kernels = kernels_in(flattened(path, "mps"))
    sets = {**TYPE_SETS, "functions": re.findall(r"^FUNCTION\((\w+),", own_text, re.MULTILINE)}
    variants = []
    for name, arguments, loops in VARIANTS.findall(own_text):
        if name not in kernels:
            raise ValueError(f"{path.name} lists variants of {name}, which is no kernel template")
        choices: list[dict[str, str]] = [{}]
        for loop in loops.split(";"):
            variable, _, *words = loop.split()
            values = [value for word in words for value in sets.get(word, [word])]
            choices = [{**c, variable: c.get(value, value)} for c in choices for value in values]
        for choice in choices:
            given = tuple(choice.get(word, word) for word in arguments.replace(",", " ").split())
            variants.append(Variant(kernels[name], given))
    return list(dict.fromkeys(variants))
