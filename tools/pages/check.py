"""Finds where the pages and the package disagree."""

import inspect
import re
from collections.abc import Iterator

import torch_metaltile as mt
from torch_metaltile._native import op_names

from . import public
from .site import Site, read

MENTION = re.compile(r"(?<![\w./-])(mt|torch\.ops\.metaltile)\.([A-Za-z_][\w.]*)")
CURE = "run `python -m tools.pages`"


def _exists(prefix: str, dotted: str) -> bool:
    """Whether the package has this name. A final underscore starts a pattern, as in `mt.cast_*`."""
    owner: object = mt
    for name in dotted.rstrip(".").split("."):
        if not inspect.ismodule(owner):
            break
        known = dir(owner) if prefix == "mt" else op_names()
        if name not in known:
            return name.endswith("_") and any(other.startswith(name) for other in known)
        owner = getattr(owner, name) if prefix == "mt" else None
    return True


def _missing(site: Site) -> Iterator[str]:
    reference = "\n".join(map(read, site.docs.glob("api/*.md")))
    described = set(re.findall(r"^(?:\| `)?mt\.([\w.]+)[(`]", reference, re.MULTILINE))
    for name in (*public.ops(), *public.others()):
        if name not in described:
            yield f"docs/api: mt.{name} is public, but missing from the pages"


def _gone(site: Site) -> Iterator[str]:
    for path in (*site.root.glob("README.md"), *sorted(site.docs.rglob("*.md"))):
        for number, line in enumerate(read(path).splitlines(), 1):
            for found in MENTION.finditer(line):
                if not _exists(*found.groups()):
                    place = f"{path.relative_to(site.root)}:{number}"
                    yield f"{place}: names {found[0].rstrip('.')}, which does not exist"


def _stale(site: Site) -> Iterator[str]:
    for path in (*site.pages, *site.charts):
        if not path.is_file():
            yield f"{path.relative_to(site.root)}: is missing; {CURE}"
        elif path in site.pages and read(path) != site.pages[path]:
            yield f"{path.relative_to(site.root)}: is stale; {CURE}"
    for path in site.leftovers():
        yield f"{path.relative_to(site.root)}: is left over; {CURE}"


def problems(site: Site) -> list[str]:
    return [*_missing(site), *_gone(site), *_stale(site)]
