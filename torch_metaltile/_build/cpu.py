"""Compiles kernels for the CPU into small libraries, which depend on neither torch nor Python."""

import contextlib
import ctypes
import math
import platform
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from . import codegen, toolchain
from .cache import Shelf, announced, digest, say
from .kernels import Source, Variant
from .toolchain import CompilerError

# Where an install without build isolation puts every kernel.
PREBUILT = Path(__file__).resolve().parents[1] / "_prebuilt"

# -march overrides what CXX or the compiler's own default may ask, which another machine may lack.
X86 = ("-march=x86-64", "-O2", "-mfma", "-mf16c")
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        # For processors from before 2013: compiled quickly, not tuned.
        "SSE2": ("-march=x86-64", "-O1", "-DREAL_WIDTH=4"),
        "AVX2": (*X86, "-mavx2", "-DREAL_WIDTH=8"),
        "AVX-512": (*X86, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-DREAL_WIDTH=16"),
    },
    "aarch64": {"NEON": ("-march=armv8-a", "-O2", "-DREAL_WIDTH=4")},
    "arm64": {"NEON": ("-O2", "-DREAL_WIDTH=4")},
}
# GCC takes some intrinsics to throw, and would then need the C++ library, which is not linked.
FLAGS = (
    *("-std=c++20", "-fPIC", "-fno-exceptions"),
    *("-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"),
)
QUIET = ("-Wno-attributes", "-Wno-psabi")
LINK = {"Darwin": ("-dynamiclib", *toolchain.MAC_FLAGS), "Linux": ("-shared", "-nostdlib")}

# The most variants in one translation unit. Parsing the headers costs as much as several kernels,
# but a long unit would leave cores idle.
MOST_IN_A_UNIT = 64

# What ctypes raises for a library that does not load, and for a missing entry point.
LOAD_ERRORS = (OSError, AttributeError)


def flags(instruction_set: str, system: str, machine: str) -> list[str]:
    return [*FLAGS, *QUIET, *INSTRUCTION_SETS[machine][instruction_set], *LINK[system]]


def _address(library: Path, variant: Variant) -> int:
    """The variant's entry point. A library is never unloaded, so it outlives its file."""
    return ctypes.cast(ctypes.CDLL(str(library))[variant.name], ctypes.c_void_p).value or 0


def _address_in(code: bytes, variant: Variant) -> int:
    with tempfile.TemporaryDirectory(prefix="metaltile-") as folder:
        library = Path(folder, f"{digest(code)}.so")
        library.write_bytes(code)
        return _address(library, variant)


@cache
def _say_unkept(folder: Path) -> None:
    say(f"cannot keep kernels in {folder}, so each process compiles them; see METALTILE_CACHE")


class CpuCompiler:
    """Compiles for one instruction set, and keeps the results under `root`."""

    def __init__(self, root: Path, instruction_set: str) -> None:
        self.root, self.instruction_set = root, instruction_set
        self._platform = platform.system(), platform.machine()
        self._flags = flags(instruction_set, *self._platform)
        self._shelves: dict[Source, Shelf] = {}
        self._unkept: dict[Variant, bytes] = {}

    def _shelf(self, source: Source) -> Shelf:
        # The compiler is not in the key, so that a cache still serves where there is no compiler.
        if source not in self._shelves:
            options = *toolchain.machine_options(), *self._flags
            key = (*self._platform, *options, codegen.cpu_text(source, ()))
            kind = f"{source.name}-{self.instruction_set}"
            self._shelves[source] = Shelf.under(self.root, kind, *key)
        return self._shelves[source]

    def find(self, variant: Variant) -> tuple[Path, bytes] | None:
        """The intact library that holds the variant, and its contents."""
        shelf, entry = self._shelf(variant.source), codegen.cpu_entry(variant)
        return Shelf(PREBUILT / shelf.folder.name).find(entry) or shelf.find(entry)

    def load(self, variant: Variant) -> int:
        """The address of the variant's entry point."""
        if not (found := self.find(variant)):
            self.prepare([variant])
            found = self.find(variant)
        with contextlib.suppress(*LOAD_ERRORS):
            if found:
                return _address(found[0], variant)
        # The cache is full or read-only, or lets nothing run from it, or has just been cleared.
        with contextlib.suppress(*LOAD_ERRORS):
            return _address_in(self._code(variant), variant)
        # Or the code is intact, but another system's compiler made it.
        try:
            return _address_in(self._compile_and_keep([variant]), variant)
        except LOAD_ERRORS as error:
            raise CompilerError.of(variant.name, f"its code does not load: {error}") from None

    def prepare(self, variants: Iterable[Variant]) -> None:
        """Compiles those that are missing: together where they share a source, and in parallel."""
        if not (missing := self._missing(variants)):
            return
        with contextlib.ExitStack() as stack:
            # Locked in sorted order, so that two callers cannot deadlock.
            for shelf in sorted({self._shelf(variant.source) for variant in missing}):
                stack.enter_context(shelf.reserved())
            if not (missing := self._missing(missing)):
                return
            what = missing[0].name if len(missing) == 1 else f"{len(missing)} kernels"
            stack.enter_context(announced(f"compiling {what} for {self.instruction_set}, once"))
            pool = ThreadPoolExecutor(jobs := toolchain.jobs())
            stack.callback(pool.shutdown, cancel_futures=True)
            units = _units(missing, jobs)
            list((pool.map if len(units) > 1 else map)(self._compile_and_keep, units))

    def copy(self, variants: Iterable[Variant], root: Path) -> None:
        """Keeps the variants' code under another root too."""
        libraries: dict[tuple[Source, bytes], list[str]] = {}
        for variant in variants:
            key = variant.source, self._code(variant)
            libraries.setdefault(key, []).append(codegen.cpu_entry(variant))
        for (source, code), entries in libraries.items():
            Shelf(root / self._shelf(source).folder.name).store(entries, code)

    def _code(self, variant: Variant) -> bytes:
        found = self.find(variant)
        return found[1] if found else self._unkept.get(variant) or self._compile([variant])

    def _missing(self, variants: Iterable[Variant]) -> list[Variant]:
        return [v for v in dict.fromkeys(variants) if v not in self._unkept and not self.find(v)]

    def _compile_and_keep(self, unit: Sequence[Variant]) -> bytes:
        code = self._compile(unit)
        try:
            self._shelf(unit[0].source).store(map(codegen.cpu_entry, unit), code)
        except OSError:
            _say_unkept(self.root)
            self._unkept |= dict.fromkeys(unit, code)
        return code

    def _compile(self, unit: Sequence[Variant]) -> bytes:
        what = unit[0].name if len(unit) == 1 else f"the kernels of {unit[0].source.file}"
        try:
            command = [*toolchain.compiler(), *self._flags, "kernels.cpp", "-o", "kernels.so"]
            with tempfile.TemporaryDirectory(prefix="metaltile-") as folder:
                text = codegen.cpu_text(unit[0].source, unit)
                Path(folder, "kernels.cpp").write_text(text, encoding="utf-8")
                done = subprocess.run(
                    command, cwd=folder, capture_output=True, errors="replace", check=False
                )
                if done.returncode == 0:
                    return Path(folder, "kernels.so").read_bytes()
        except toolchain.BuildError as error:
            raise CompilerError.of(what, error.reason) from None
        except OSError as error:
            raise CompilerError.of(what, str(error)) from None
        raise CompilerError.of(
            what, f"the C++ compiler ({command[0]}) failed\n{done.stderr[:8000]}"
        )


def _units(variants: Sequence[Variant], jobs: int) -> list[list[Variant]]:
    """Splits the variants into translation units of one source each, enough to busy every job."""
    most = min(MOST_IN_A_UNIT, math.ceil(len(variants) / jobs))
    units = []
    for source in dict.fromkeys(variant.source for variant in variants):
        own = [variant for variant in variants if variant.source is source]
        count = math.ceil(len(own) / most)
        units += [own[i::count] for i in range(count)]
    return units


def build_all(variants: Sequence[Variant], root: Path, copy: Path | None = None) -> list[str]:
    """Compiles for every instruction set of this architecture, and returns their names.

    The code must end up under `root` or, if it is given, under `copy`, which gets nothing else.
    """
    names = list(INSTRUCTION_SETS[platform.machine()])
    for name in names:
        compiler = CpuCompiler(root, name)
        compiler.prepare(variants)
        if copy:
            compiler.copy(variants, copy)
        elif not all(map(compiler.find, variants)):
            reason = f"{root} cannot be written; METALTILE_CACHE can name a folder that may be"
            raise CompilerError.of("the kernels for later use", reason)
    return names
