"""The file of tuning results. docs/attention.md describes its format."""

import json
import uuid
import warnings
from pathlib import Path
from typing import Literal, TypedDict, get_args

import msgspec
import torch
from filelock import FileLock

from .. import machine
from .._build.cache import cache_folder
from .._build.files import replacing

FORMAT = 1
FusedRoute = Literal["fused-1-128", "fused-1-256", "fused-2-128", "fused-2-256"]
FUSED_ROUTES: tuple[str, ...] = get_args(FusedRoute)

# For each kind of call, the route that "auto" and the one that "fused" stands for.
Winners = dict[str, dict[str, str]]


class _Winner(TypedDict, total=False):
    auto: FusedRoute | Literal["torch"]
    fused: FusedRoute


class _Header(msgspec.Struct):
    format: int


class _File(_Header):
    machines: dict[str, dict[str, _Winner]]


def path() -> Path:
    return cache_folder() / "tuning.json"


def machine_key(device: str) -> str:
    """The key of this machine's winners, which hold for one device, torch and package version."""
    version = machine.versions()["torch_metaltile"]
    return f"{machine.describe(device)}; torch {torch.__version__}; torch_metaltile {version}"


def _read() -> dict[str, Winners]:
    """The stored winners by `machine_key`. Raises ValueError or OSError if the file is unusable."""
    try:
        text = path().read_bytes()
    except FileNotFoundError:
        return {}
    try:
        data = json.loads(text)
        if (found := msgspec.convert(data, _Header).format) == FORMAT:
            return msgspec.to_builtins(msgspec.convert(data, _File).machines)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"it is damaged ({error})") from None
    raise ValueError(f"its format is {found}, and this version reads {FORMAT}")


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
                aside = path().replace(path().with_suffix(f".{uuid.uuid4().hex[:8]}.old"))
                warnings.warn(f"torch_metaltile moved {path()} to {aside}: {error}", stacklevel=2)
                machines = {}
            machines.setdefault(machine_key(device), {}).update(winners)
            with replacing(path()) as partial:
                text = json.dumps({"format": FORMAT, "machines": machines}, indent=1)
                partial.write_text(text, "utf-8")
    except OSError as error:
        warnings.warn(f"torch_metaltile cannot store its tuning in {path()}: {error}", stacklevel=2)
        return False
    return True
