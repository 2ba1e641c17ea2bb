"""Fetches macOS wheels with pip, and keeps the parts that are needed under build/."""

import json
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ..helpers import ROOT, python

FOLDER = ROOT / "build" / "macos"
FOR_A_MAC = ("--no-deps", "--only-binary=:all:", "--platform=macosx_14_0_arm64", "--quiet")


def unpacked(requirement: str, parts: Sequence[str]) -> tuple[Path, str]:
    """The folder and the version of the newest wheel that meets the requirement."""
    kept = FOLDER / "wheels"
    kept.mkdir(parents=True, exist_ok=True)
    with FileLock(kept / "lock"), tempfile.TemporaryDirectory(dir=kept) as temporary:
        chosen = python(
            *("-m", "pip", "install", "--dry-run", "--report=-", f"--target={temporary}"),
            *(*FOR_A_MAC, requirement),
        )
        metadata = json.loads(chosen.stdout)["install"][0]["metadata"]
        name, version = metadata["name"], metadata["version"]
        folder = kept / f"{name}-{version}-{sys.implementation.cache_tag}"
        if not folder.exists():
            python("-m", "pip", "download", f"--dest={temporary}", *FOR_A_MAC, f"{name}=={version}")
            with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
                wanted = [n for n in wheel.namelist() if n.startswith(tuple(parts))]
                wheel.extractall(Path(temporary, "parts"), wanted)
            Path(temporary, "parts").rename(folder)
    return folder, version
