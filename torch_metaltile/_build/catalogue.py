"""Finds a kernel by its name and template arguments, and gives each backend its code.

The extension calls this at a variant's first use. csrc/runtime/variant.h is that side.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path

from . import codegen, nvrtc
from .cache import announced
from .cpu import CpuCompiler
from .kernels import Source, Variant, headers_in


def sources_in(metal: Path) -> list[Source]:
    headers = headers_in(metal / "lib")
    return [Source.read(path, headers) for path in sorted(metal.glob("[!.]*.metal"))]


class _Rehearsal(threading.local):
    """While this thread is in `prepare_cpu_for`, the CPU variants that its calls asked for."""

    wanted: list[Variant] | None = None


class Catalogue:
    """The kernels of these sources. What is compiled is kept under `root`.

    The sources are texts, not paths, so that files which change under a running process cannot give
    it kernels that its extension was not built for.
    """

    def __init__(self, sources: Iterable[Source], root: Path, instruction_set: str) -> None:
        self.sources, self.root = list(sources), root
        self.cpu = CpuCompiler(root, instruction_set)
        self.used: dict[tuple[str, tuple[str, ...]], Variant] = {}
        self._added: dict[str, Source] = {}
        self._rehearsal = _Rehearsal()

    def add(self, kernel: str, name: str, text: str) -> None:
        """A user's source, which may include our headers. Its kernel needs no list of variants."""
        self._added[kernel] = Source(f"<{name}>", text, self.sources[0].headers, name)

    def listed(self) -> list[Variant]:
        """The variants that the sources list, which are those that the ops use."""
        return [variant for source in self.sources for variant in source.variants]

    def variant(self, kernel: str, arguments: tuple[str, ...]) -> Variant:
        """The kernel with these template arguments.

        Several sources may include one kernel of metal/lib. The source chosen is the one that lists
        a variant with the most leading arguments in common.
        """

        def likeness(listed: Variant) -> int:
            return len(list(takewhile(bool, map(str.__eq__, listed.arguments, arguments))))

        if kernel in self._added:
            return self._added[kernel].variant(kernel, arguments)
        if (kernel, arguments) not in self.used:
            # Parsing every source would take longer than loading the kernel.
            sources = (source for source in self.sources if f" {kernel}<" in source.text)
            others = [v for source in sources for v in source.variants if v.kernel.name == kernel]
            missing = f"torch_metaltile has no kernel {kernel}<{', '.join(arguments)}>"
            if not others:
                raise RuntimeError(missing)
            try:
                variant = max(others, key=likeness).source.variant(kernel, arguments)
            except ValueError as error:
                raise RuntimeError(f"{missing}: {error}") from None
            self.used[kernel, arguments] = variant
        return self.used[kernel, arguments]

    def cpu_entry(self, variant: Variant) -> int:
        """The address of the variant's entry point. 0, in `prepare_cpu_for`, skips the launch."""
        if self._rehearsal.wanted is None:
            return self.cpu.load(variant)
        self._rehearsal.wanted.append(variant)
        return 0

    def cuda_code(self, variant: Variant, aligned: bool, capability: int) -> bytes:
        return nvrtc.cached(self.root, variant, aligned, capability)

    def mps_source(self, variant: Variant, aligned: bool) -> str:
        return codegen.mps_text(variant.source, [variant], aligned)

    def wait_for_mps(self, variant: Variant, compile_it: Callable[[], None]) -> None:
        with announced(f"compiling {variant.name} for Metal"):
            compile_it()

    def prepare_cpu_for(self, calls: Iterable[Callable[[], object]]) -> None:
        """Compiles together the CPU kernels that these calls need, which is much quicker.

        To learn which, it makes the calls with the kernels that are not yet loaded left out. Their
        results are then rubbish and their errors are ignored, so they must keep nothing.
        """
        wanted: list[Variant] = []
        self._rehearsal.wanted = wanted
        try:
            for call in calls:
                with contextlib.suppress(Exception):
                    call()
        finally:
            self._rehearsal.wanted = None
        self.cpu.prepare(wanted)
