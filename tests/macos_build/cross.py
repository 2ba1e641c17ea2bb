"""Runs a Mac's recipe through zig's clang and linker."""

import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from torch_metaltile._build import builder, codegen, cpu
from torch_metaltile._build.kernels import Source
from torch_metaltile._build.recipe import Recipe

SDK = Path(__file__).parent / "sdk"
ZIG = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0"]

FLAGS = [
    f"-F{SDK}",
    # Optimising takes time, and would only remove references to symbols.
    *("-O0", "-g0", "-fno-sanitize=undefined"),
    # As Apple sets it, so that libc++'s headers use nothing that macOS 14's library lacks.
    "-U_LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS",
    "-D_LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS=1",
    *("-Werror=unguarded-availability", "-Werror=objc-method-access"),
]
# A Mac takes libc++ from the system, where zig would build a copy and link that in.
LINK_FLAGS = [f"-F{SDK}", f"-L{SDK}", "-nostdlib++"]


def _python_headers(folder: Path) -> Path:
    """This Python's. Debian's pyconfig.h only chooses among those of its own platforms."""
    include = Path(sysconfig.get_path("include"))
    shutil.copytree(include, folder, dirs_exist_ok=True)
    chosen = include.parent / str(sysconfig.get_config_var("MULTIARCH")) / include.name
    if chosen.is_dir():
        shutil.copy2(chosen / "pyconfig.h", folder)
    return folder


def build_kernels(source: Source, folder: Path) -> Path:
    """The library of all of a source's CPU kernels, as a Mac would compile it."""
    text, library = folder / f"{source.name}.cpp", folder / f"{source.name}.so"
    text.write_text(codegen.cpu_text(source, source.variants))
    command = [
        *ZIG,
        *cpu.flags("NEON", "Darwin", "arm64"),
        *FLAGS,
        *LINK_FLAGS,
        text,
        "-o",
        library,
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:8000]
    return library


def build(recipe: Recipe, folder: Path, sdk: int) -> Path:
    """Builds as with the SDK of that major version, which matters only to Objective-C."""
    # Availability.h leaves the second alone only if the first is defined.
    versions = (
        "-D__MAC_OS_X_VERSION_MIN_REQUIRED=__ENVIRONMENT_OS_VERSION_MIN_REQUIRED__",
        f"-D__MAC_OS_X_VERSION_MAX_ALLOWED={sdk}0000",
    )
    adapted = replace(
        recipe,
        units=[
            replace(unit, flags=(*unit.flags, *versions)) if unit.source.suffix == ".mm" else unit
            for unit in recipe.units
        ],
        flags=[*recipe.flags, *FLAGS, f"-I{_python_headers(folder / 'python')}"],
        link_flags=[*recipe.link_flags, *LINK_FLAGS],
    )
    binary = folder / f"sdk{sdk}.so"
    builder.build(adapted, folder, binary, ZIG)
    return binary
