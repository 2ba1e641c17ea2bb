"""Finds the binary that matches the running torch, and builds one when there is none."""

import contextlib
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from . import builder, recipe, toolchain

OLDEST_TORCH = (2, 11)


def cache_folder() -> Path:
    """The per-user cache."""
    if given := os.environ.get("METALTILE_CACHE"):
        return Path(given).expanduser().absolute()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser() / "torch_metaltile"


def _say(message: str) -> None:
    print(f"torch_metaltile: {message}", file=sys.stderr, flush=True)


def _with_checksum(plain: Path, contents: bytes) -> Path:
    return plain.with_stem(f"{plain.stem}-{zlib.crc32(contents):08x}")


def _intact(plain: Path) -> Path | None:
    """The binary that has this name and its own checksum: loading a damaged one can crash."""
    with contextlib.suppress(OSError):
        for binary in plain.parent.glob(f"{plain.stem}-*.so"):
            if binary == _with_checksum(plain, binary.read_bytes()):
                return binary
    return None


def _build(root: Path, target: recipe.Target, plain: Path, objects: Path | None) -> Path:
    version = target.torch_version.rpartition("-")[0]
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TORCH:
        raise toolchain.BuildError(f"it needs torch 2.11 or later, and this is {version}")
    compiler = toolchain.compiler()
    _say(f"building the extension for torch {version} in {plain.parent}; this takes minutes, once")
    with tempfile.TemporaryDirectory(prefix="metaltile-") as temporary:
        folder = objects or Path(temporary)
        builder.build(recipe.extension(root, target, folder), folder, plain, compiler)
    return plain.replace(_with_checksum(plain, plain.read_bytes()))


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        _say("waiting for another process, which is building the extension")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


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
            return binary

    if checkout and not os.access(root, os.W_OK):
        checkout = None
    folder = checkout or cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _alone(folder / f"{target.tag}.lock"):
            if binary := _intact(folder / name):
                return binary
            for stale in checkout.glob("_C-*.so") if checkout else ():
                stale.unlink()
            return _build(root, target, folder / name, checkout and checkout / "objects")
    except OSError as error:
        reason = f"{error}; METALTILE_CACHE can name a folder that may be written"
        raise toolchain.BuildError(reason) from None
