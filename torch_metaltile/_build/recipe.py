"""The one description of the extension's sources and flags, on each platform."""

import hashlib
import platform
import re
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

from .codegen import generate

PACKAGE = Path(__file__).resolve().parents[1]
SOURCE_FOLDERS = ("csrc", "metal")
SOURCE_SUFFIXES = (".cpp", ".h", ".mm", ".metal")
PRELUDE = "ops/common/prelude.h"

X86_FLAGS = {
    "baseline": ["-O1"],  # for processors from before 2013: built quickly, not tuned
    "avx2": ["-mavx2", "-mfma", "-mf16c", "-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2"],
    "avx512": [
        *("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c"),
        *("-DCPU_CAPABILITY=AVX512", "-DCPU_CAPABILITY_AVX512"),
    ],
}
KERNEL_FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-Wno-attributes", "-Wno-psabi"]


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


def binary_name(root: Path, target: Target) -> str:
    """A name that changes with all that the binary depends on, so a stale one is never loaded."""
    digest = hashlib.sha256()
    for file in (*source_files(root), *sorted(Path(__file__).parent.glob("*.py"))):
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
    """Units are linked in order. `generated` holds the text of those that do not exist yet."""

    units: list[Unit]
    flags: list[str]
    link_flags: list[str]
    generated: dict[Path, str] = field(default_factory=dict)
    prelude: Path | None = None


def common_flags(root: Path, target: Target) -> list[str]:
    include = target.torch_folder / "include"
    flags = [target.standard, "-O2", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
    flags += [f"-I{root / 'csrc'}", f"-I{root / 'metal' / 'lib'}"]
    # Torch's folders come first, for the pybind11 that it bundles.
    for folder in (include, include / "torch/csrc/api/include", sysconfig.get_path("include")):
        flags += ["-isystem", str(folder)]
    return flags + platform_flags(target)


def platform_flags(target: Target) -> list[str]:
    # Spelt out, since a universal2 Python would ask for x86_64 and an old macOS too.
    return ["-arch", "arm64", "-mmacosx-version-min=14.0"] if target.system == "Darwin" else []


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
    units = []
    for source in source_files(root):
        parts = source.relative_to(root).parts
        if source.suffix in (".cpp", ".mm") and (mac or "mps" not in parts):
            flags = ("-fno-objc-arc",) if source.suffix == ".mm" else ()
            units.append(Unit("_".join(parts[1:]), source, flags, uses_prelude=parts[1] == "ops"))

    # Wider instruction sets come last: of two copies of an inline function, the first is kept.
    sets = X86_FLAGS if target.machine == "x86_64" else {"baseline": []}
    generated = {}
    for name, text in generate(root / "metal", list(sets)).items():
        generated[folder / f"{name}.cpp"] = text
        includes = [f"-I{root / 'metal'}", f"-I{root / 'metal/lib/cpu'}"]
        own = sets.get(name.rpartition("_")[2], [])
        units.append(Unit(name, folder / f"{name}.cpp", (*includes, *KERNEL_FLAGS, *own)))
    prelude = root / "csrc" / PRELUDE
    return Recipe(units, common_flags(root, target), link_flags(target), generated, prelude)
