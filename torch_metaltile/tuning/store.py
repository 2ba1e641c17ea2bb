"""The file of tuning results. docs/attention.md describes its format."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from .. import machine
from .._build.binaries import cache_folder

FORMAT = 1
FUSED_ROUTES = ("fused-1-128", "fused-1-256", "fused-2-128", "fused-2-256")

# For each kind of call, the route that "auto" and the one that "fused" stands for.
Winners = dict[str, dict[str, str]]


def path() -> Path:
    return cache_folder() / "tuning.json"


def machine_key(device: str) -> str:
    """Winners hold for one device under one torch and one version of the kernels."""
    version = machine.versions()["torch_metaltile"]
    return f"{machine.describe(device)}; torch {torch.__version__}; torch_metaltile {version}"


def _read() -> dict[str, Winners]:
    """Raises ValueError or OSError for a file that cannot be used."""
    try:
        data: Any = json.loads(path().read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}, and this version reads {FORMAT}")
        for winners in data["machines"].values():
            for winner in winners.values():
                if (
                    not {*winner.values()} <= {"torch", *FUSED_ROUTES}
                    or winner.get("fused") == "torch"
                ):
                    raise ValueError(f"it names an unknown route in {winner}")
    except FileNotFoundError:
        return {}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged ({error!r})") from None
    return dict(data["machines"])


def load(device: str) -> Winners:
    try:
        machines = _read()
    except (OSError, ValueError) as error:
        warnings.warn(f"torch_metaltile ignores {path()} and runs untuned: {error}", stacklevel=2)
        return {}
    return machines.get(machine_key(device), {}) if machines else {}


def save(device: str, winners: Winners) -> bool:
    """Adds to what is stored. The file is replaced whole; one that cannot be read is set aside."""
    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path().with_suffix(".lock")):
            try:
                machines = _read()
            except ValueError as error:
                aside = path().replace(path().with_suffix(f".{os.getpid()}.old"))
                warnings.warn(f"torch_metaltile moved {path()} to {aside}: {error}", stacklevel=2)
                machines = {}
            machines.setdefault(machine_key(device), {}).update(winners)
            partial = path().with_suffix(".partial")
            partial.write_text(
                json.dumps({"format": FORMAT, "machines": machines}, indent=1), "utf-8"
            )
            partial.replace(path())
    except OSError as error:
        warnings.warn(f"torch_metaltile cannot store its tuning in {path()}: {error}", stacklevel=2)
        return False
    return True
