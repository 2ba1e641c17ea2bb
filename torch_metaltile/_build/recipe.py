"""The one description of the extension's sources and flags, on each platform."""

import hashlib
import platform
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from .toolchain import MAC_FLAGS, machine_options

PACKAGE = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = ("csrc", "metal")
SOURCE_SUFFIXES = (".cpp", ".h", ".mm", ".metal")
PRELUDE = "ops/common/prelude.h"
# Folders of csrc/ whose files are compiled as one unit, with that unit's name: most of a small
# file's time would go to the headers. So file-local names must not clash within a unit. The ops
# stay apart, to compile in parallel.
JOINED = {"runtime": "runtime", "backends": "runtime", "replay": "replay", "python": "python"}


def source_root() -> Path:
    """Where csrc/ and metal/ are: inside an installed package, or beside it in a checkout."""
    carried = PACKAGE / "_sources"
    return carried if carried.is_dir() else PACKAGE.parent


def source_files(root: Path) -> list[Path]:
    files = (file for folder in SOURCE_FOLDERS for file in (root / folder).rglob("*"))
    return sorted(f for f in files if f.suffix in SOURCE_SUFFIXES and not f.name.startswith("."))


@dataclass(frozen=True)
class Target:
    """The torch, the Python and the machine that a binary is for."""

    torch_folder: Path
    torch_version: str
    system: str = field(default_factory=platform.system)
    machine: str = field(default_factory=platform.machine)

    @classmethod
    def running(cls) -> "Target":
        import torch

        return cls(
            Path(torch.__file__).parent, f"{torch.__version__}-{torch.version.git_version[:8]}"
        )

    @property
    def tag(self) -> str:
        """Binaries with different tags are not interchangeable."""
        python = sysconfig.get_config_var("SOABI")
        return re.sub(r"[^\w.+-]", "_", f"torch{self.torch_version}-{python}-{self.machine}")

    @property
    def standard(self) -> str:
        """The newest language standard that this torch names for its extensions."""
        text = (self.torch_folder / "utils" / "cpp_extension.py").read_text(encoding="utf-8")
        return "-std=c++" + max(["20", *re.findall(r"-std=c\+\+(\d\d)", text)])


def host_files(root: Path) -> list[Path]:
    """What the extension is compiled from. Of metal/, that is only what host and kernels share."""
    lib = root / "metal" / "lib"
    return [
        file
        for file in source_files(root)
        if file.is_relative_to(root / "csrc")
        or file.parent == lib / "params"
        or file == lib / "layout.h"
    ]


def binary_name(root: Path, target: Target) -> str:
    """A name that changes with all that the binary depends on, so a stale one is never loaded."""
    digest = hashlib.sha256(" ".join(machine_options()).encode())
    for file in (*host_files(root), Path(__file__)):
        digest.update(file.name.encode() + b"\0" + file.read_bytes())
    return f"_C-{target.tag}-{digest.hexdigest()[:16]}.so"


@dataclass(frozen=True)
class Unit:
    """A source file, with the flags that only it needs."""

    name: str
    source: Path
    flags: tuple[str, ...] = ()
    uses_prelude: bool = False


@dataclass(frozen=True)
class Recipe:
    """What to compile and link, in order. `generated` has the text of sources yet to be written."""

    units: list[Unit]
    flags: list[str]
    link_flags: list[str]
    generated: dict[Path, str] = field(default_factory=dict)
    prelude: Path | None = None


def common_flags(root: Path, target: Target) -> list[str]:
    include = target.torch_folder / "include"
    flags = [target.standard, "-O2", "-fno-fast-math", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
    flags += [f"-I{root / 'csrc'}", f"-I{root / 'metal' / 'lib'}"]
    # Torch's folders come first, for the pybind11 that it bundles.
    for folder in (include, include / "torch/csrc/api/include", sysconfig.get_path("include")):
        flags += ["-isystem", str(folder)]
    return flags + platform_flags(target)


def platform_flags(target: Target) -> list[str]:
    if target.system == "Darwin":
        return list(MAC_FLAGS)
    # Overrides -march=native in CXX or in the compiler's defaults, since a cache may be shared.
    return ["-march=x86-64" if target.machine == "x86_64" else "-march=armv8-a"]


def link_flags(target: Target) -> list[str]:
    """The libraries are torch's own, which are loaded by the time that ours is."""
    libraries = target.torch_folder / "lib"
    flags = [f"-L{libraries}", "-lc10", "-ltorch_cpu", "-ltorch_python", *platform_flags(target)]
    if target.system != "Darwin":
        return ["-shared", *flags, "-ldl"]
    # Python's symbols are looked up in the process.
    frameworks = ["-framework", "Foundation", "-framework", "Metal", "-lobjc"]
    return ["-dynamiclib", "-undefined", "dynamic_lookup", *flags, *frameworks]


def extension(root: Path, target: Target, folder: Path) -> Recipe:
    """The whole extension, with its generated sources in `folder`."""
    mac = target.system == "Darwin"
    units: list[Unit] = []
    generated: dict[Path, str] = {}
    for source in host_files(root):
        parts = source.relative_to(root).parts[1:]
        if source.suffix == ".h" or ("mps" in parts and not mac):
            continue
        if source.suffix == ".mm":
            units.append(Unit("_".join(parts), source, ("-fno-objc-arc",)))
        elif parts[0] in JOINED:
            joined = folder / f"{JOINED[parts[0]]}.cpp"
            generated[joined] = f'{generated.get(joined, "")}#include "{"/".join(parts)}"\n'
        else:
            units.append(Unit("_".join(parts), source, uses_prelude=True))
    # The joined units take longest to compile, so they start first.
    units[:0] = [Unit(joined.stem, joined, uses_prelude=True) for joined in generated]
    prelude = root / "csrc" / PRELUDE
    return Recipe(units, common_flags(root, target), link_flags(target), generated, prelude)
