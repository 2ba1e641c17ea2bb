"""Finds the compiler, and says in one line what is wrong when this machine cannot build."""

import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

# Architecture and version are explicit: a universal2 Python would add x86_64 and an old macOS.
MAC_FLAGS = ("-arch", "arm64", "-mmacosx-version-min=14.0")
GIGABYTES_A_JOB = 1.5


class BuildError(ImportError):
    """The extension could not be built. The first line of the message says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"torch_metaltile cannot build its extension: {reason}")
        self.reason = reason


class CompilerError(RuntimeError):
    """A kernel could not be compiled on this machine, as when there is no compiler."""

    @classmethod
    def of(cls, what: str, reason: str) -> "CompilerError":
        return cls(f"torch_metaltile cannot compile {what}: {reason}")


def _ask(*command: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
    )


def _mac_problem() -> str | None:
    if platform.machine() != "arm64":
        return "this Python is for Intel (Rosetta?); use an arm64 Python on Apple silicon"
    release = platform.mac_ver()[0]
    # A Python built with an old SDK is told 10.16 for any newer macOS.
    if release and release != "10.16" and int(release.split(".")[0]) < 14:
        return f"it needs macOS 14 or later, and this is {release}"
    # Ask xcode-select: /usr/bin/clang++ exists even without the tools, and would open a dialog.
    found = _ask("/usr/bin/xcode-select", "-p")
    if found.returncode != 0 or not Path(found.stdout.strip()).is_dir():
        return "Apple's Command Line Tools are missing; run `xcode-select --install`"
    sdk = _ask("/usr/bin/xcrun", "--sdk", "macosx", "--show-sdk-version")
    if sdk.returncode != 0:  # as when Xcode's licence has not been accepted
        return f"Apple's tools do not run: {' '.join(sdk.stderr.split())}"
    if int(sdk.stdout.split(".")[0]) < 14:
        old = sdk.stdout.strip()
        return f"it needs the macOS 14 SDK or later, not {old}; update the Command Line Tools"
    return None


def compiler() -> list[str]:
    """The command that compiles C++ here. `CXX` overrides it."""
    system = platform.system()
    if system not in ("Darwin", "Linux"):
        raise BuildError(f"it runs on macOS and Linux, not on {system}")
    if system == "Darwin" and (problem := _mac_problem()):
        raise BuildError(problem)
    # By its path on a Mac, so that Homebrew's or conda's compiler is not picked up.
    command = shlex.split(os.environ.get("CXX", "")) or [
        "/usr/bin/clang++" if system == "Darwin" else "c++"
    ]
    if not shutil.which(command[0]):
        raise BuildError(f"no C++ compiler ({command[0]} was not found); install one, or set CXX")
    # An update of the tools can leave an old, empty copy of the C++ headers in front of the SDK's.
    probe = ("-xc++", "-fsyntax-only", "-include", "cstdint", os.devnull)
    if system == "Darwin" and "'cstdint' file not found" in _ask(*command, *probe).stderr:
        raise BuildError(
            "the Command Line Tools cannot find <cstdint>; reinstall them with "
            "`sudo rm -rf /Library/Developer/CommandLineTools && xcode-select --install`"
        )
    # A relative path is made absolute, since builds run in another folder.
    return [os.path.abspath(command[0]) if os.sep in command[0] else command[0], *command[1:]]


def machine_options() -> list[str]:
    """The words of `CXX`, such as -mavx512f, that make code which another processor may not run.

    They belong in the key of whatever is cached. -march does not, since our own flags override it.
    """
    words = shlex.split(os.environ.get("CXX", ""))
    return [word for word in words if word.startswith("-m") and not word.startswith("-march=")]


def extension_compiler() -> list[str]:
    """`compiler()`, after a check for Python's headers, which the extension needs too."""
    command = compiler()
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise BuildError("Python's headers are missing; install them (on Debian, python3-dev)")
    return command


def jobs() -> int:
    """How many compilers may run at once. `MAX_JOBS` overrides it."""
    if (given := os.environ.get("MAX_JOBS", "")).isdecimal() and int(given) > 0:
        return int(given)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(memory / GIGABYTES_A_JOB)))


def version(compiler: Sequence[str], folder: Path) -> str:
    """The first line of `--version`. It runs in `folder`, since Zig's compiler leaves a file."""
    return _ask(*compiler, "--version", folder=folder).stdout.partition("\n")[0]


def ninja() -> str:
    """The ninja that pip installed for us, even if its folder is not on the PATH."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    found = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not found:
        raise BuildError("ninja was not found; run `pip install ninja`")
    return found
