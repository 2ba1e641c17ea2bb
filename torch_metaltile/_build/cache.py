"""The per-user cache of compiled code. Whatever is in it may be damaged, or vanish at any time."""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from .files import replacing

# `prune` removes a build once this many of its kind were used after it, or after so long unused.
# The latest of a kind always stays: it may have been built for a machine that has no compiler.
KEPT_OF_A_KIND = 8
KEPT_SECONDS = 90 * 24 * 3600

SHELF_NAME = re.compile(r"(?P<kind>.+)-[0-9a-f]{32}")


def cache_folder() -> Path:
    """The per-user cache."""
    if given := os.environ.get("METALTILE_CACHE"):
        return Path(given).expanduser().absolute()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser() / "torch_metaltile"


def say(message: str) -> None:
    print(f"torch_metaltile: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def announced(message: str) -> Iterator[None]:
    """Says the message if the block takes over a second."""
    timer = threading.Timer(1, say, [message])
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
            timer.start()
            stack.callback(timer.join)
            stack.callback(timer.cancel)
        yield


@contextlib.contextmanager
def alone(path: Path, work: str) -> Iterator[None]:
    """Locks out other threads and processes. The system frees the lock if its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        say(f"waiting for another process or thread, which is {work}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def prune(folder: Path, name: re.Pattern[str]) -> None:
    """Removes old builds from the folder.

    A build is whatever matches `name`. Those with the same group `kind` are versions of one thing.
    """
    builds = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            if match := name.fullmatch(path.name):
                builds.append((path.stat().st_mtime, path, match["kind"]))
    newer: Counter[str] = Counter()
    for used, path, kind in sorted(builds, reverse=True):
        if newer[kind] >= (1 if time.time() - used > KEPT_SECONDS else KEPT_OF_A_KIND):
            with contextlib.suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        newer[kind] += 1


@dataclass(frozen=True, order=True)
class Shelf:
    """A folder of the cache, for all that one kernel source compiles to under one set of flags.

    A file of code is named by its own digest, and may hold several entry points. Each entry point
    has a small index file, which holds the name of its file of code.
    """

    folder: Path

    @classmethod
    def under(cls, root: Path, kind: str, *key: str) -> "Shelf":
        return cls(root / f"{kind}-{digest(chr(0).join(['format 1', *key]).encode())}")

    def find(self, entry: str) -> tuple[Path, bytes] | None:
        """The intact file that holds the entry point, and its contents."""
        with contextlib.suppress(OSError, ValueError):
            path = self.folder / (self.folder / digest(entry.encode())).read_text()
            if path.name == f"{digest(code := path.read_bytes())}.code":
                mark_used(self.folder)
                return path, code
        return None

    def store(self, entries: Iterable[str], code: bytes) -> None:
        name = f"{digest(code)}.code"
        with replacing(self.folder / name) as partial:
            partial.write_bytes(code)
        for entry in entries:
            with replacing(self.folder / digest(entry.encode())) as partial:
                partial.write_text(name)
        prune(self.folder.parent, SHELF_NAME)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Keeps others from compiling for this shelf. With no lock, work may be repeated."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(alone(self.folder / "lock", "compiling kernels"))
            yield
