"""The package's public names, described in the same words under every Python and torch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

import torch_metaltile as mt
from torch_metaltile._native import op_names
from torch_metaltile.manifest.loader import entries

WIDTH = 88


def _is_ours(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == mt.__name__


def ops() -> list[str]:
    """The names of the manifest's ops, and of any that the package exports without an entry."""
    return sorted({*entries(), *(name for name in op_names() if hasattr(mt, name))})


def others() -> dict[str, Any]:
    """The functions and classes that are not ops, by their names after `mt.`."""
    taken = ops()
    found = {
        name: thing
        for name, thing in sorted(vars(mt).items())
        if not name.startswith("_") and name not in taken and callable(thing) and _is_ours(thing)
    }
    modules = {"nn": mt.nn, "testing": mt.testing}.items()
    return found | {
        f"{m}.{name}": getattr(each, name) for m, each in modules for name in each.__all__
    }


def docstring(thing: object) -> str:
    """The thing's own docstring. An inherited one would change with torch."""
    return inspect.cleandoc(thing.__doc__ or "").strip()


def summary(thing: object) -> str:
    return " ".join(docstring(thing).partition("\n\n")[0].split())


def literal(value: object) -> str:
    if isinstance(value, str):
        return f'"{value}"'
    if value is None or isinstance(value, int | float | tuple | torch.dtype):
        return repr(value).replace("e-0", "e-")
    return getattr(value, "__name__", "...")


def parameters(function: Callable[..., Any]) -> list[str]:
    """The parameters as text, without annotations, which each Python prints in its own way."""
    if inspect.isclass(function) and not _is_ours(function.__init__):
        return ["..."]
    words: list[str] = []
    for p in inspect.signature(function).parameters.values():
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = "*" * (p.kind is p.VAR_POSITIONAL) + "**" * (p.kind is p.VAR_KEYWORD)
        words.append(stars + p.name + ("" if p.default is p.empty else f"={literal(p.default)}"))
    return words


def signature(name: str, function: Callable[..., Any]) -> str:
    words = parameters(function)
    line = f"{name}({', '.join(words)})"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {word}," for word in words), ")"])
