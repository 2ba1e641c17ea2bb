"""Finds the binary that matches the running torch, and builds one when there is none."""

import contextlib
import os
import re
import tempfile
import zlib
from pathlib import Path

from . import builder, recipe, toolchain
from .cache import alone, cache_folder, mark_used, prune, say

OLDEST_TORCH = (2, 11)
# For `prune`. Every binary has the same `kind`, so the cache's limit counts all torches and
# Pythons.
BINARY_NAME = re.compile(r"(?P<kind>_C)-torch.+-[0-9a-f]{16}-[0-9a-f]{8}\.so")


def _with_checksum(plain: Path, contents: bytes) -> Path:
    return plain.with_stem(f"{plain.stem}-{zlib.crc32(contents):08x}")


def _intact(plain: Path) -> Path | None:
    """The binary named `plain` plus the checksum of its contents. A damaged one can crash."""
    with contextlib.suppress(OSError):
        for binary in plain.parent.glob(f"{plain.stem}-*.so"):
            if binary == _with_checksum(plain, binary.read_bytes()):
                return binary
    return None


def _build(root: Path, target: recipe.Target, plain: Path, objects: Path | None) -> Path:
    version = target.torch_version.rpartition("-")[0]
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise toolchain.BuildError(f"it needs torch {oldest} or later, and this is {version}")
    compiler = toolchain.extension_compiler()
    say(
        f"building the extension for torch {version} in {plain.parent}; "
        "this takes a few minutes, once"
    )
    with tempfile.TemporaryDirectory(prefix="metaltile-") as temporary:
        folder = objects or Path(temporary)
        builder.build(recipe.extension(root, target, folder), folder, plain, compiler)
    return plain.replace(_with_checksum(plain, plain.read_bytes()))


def matching_binary() -> Path:
    """The extension for these sources and this torch.

    It is the one that came with the package, if that matches. Otherwise a checkout builds under
    build/, where it keeps its objects for next time, and an installed package builds in the cache.
    """
    root, target = recipe.source_root(), recipe.Target.running()
    name = recipe.binary_name(root, target)
    checkout = root / "build" / target.tag if root == recipe.PACKAGE.parent else None
    for folder in (recipe.PACKAGE, checkout, cache_folder()):
        if folder and (binary := _intact(folder / name)):
            if folder == cache_folder():
                mark_used(binary)
            return binary

    if checkout and not os.access(root, os.W_OK):
        checkout = None
    folder = checkout or cache_folder()
    try:
        with alone(folder / f"{target.tag}.lock", "building the extension"):
            if binary := _intact(folder / name):
                return binary
            for stale in checkout.glob("_C-*.so") if checkout else ():
                stale.unlink()
            binary = _build(root, target, folder / name, checkout and checkout / "objects")
            prune(folder, BINARY_NAME)
            return binary
    except OSError as error:
        reason = f"{error}; METALTILE_CACHE can name a folder that may be written"
        raise toolchain.BuildError(reason) from None
