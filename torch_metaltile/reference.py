"""Each op in plain torch, under the op's name: `mt.reference.rms_norm(x, weight)`."""

from collections.abc import Callable
from typing import Any

from .manifest.loader import entries


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_") or name not in entries():
        raise AttributeError(f"there is no op called {name!r}")
    return entries()[name].function("reference")


def __dir__() -> list[str]:
    return sorted(entries())
