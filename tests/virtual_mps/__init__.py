"""A virtual `mps` device for Linux. docs/apple.md says what it shows, and what it cannot."""

import ctypes
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
SHADERS = HERE.parents[1] / "build" / "shaders"
MARKER = "METALTILE_VIRTUAL_MPS"


def _library():
    """Builds the simulator, with the MPS launcher that ships."""
    from filelock import FileLock

    from torch_metaltile._build import builder, recipe, toolchain

    root, target = recipe.source_root(), recipe.Target.running()
    folder = HERE.parents[1] / "build" / target.tag / "virtual_mps"
    sources = [*sorted(HERE.glob("native/*.cpp")), root / "csrc/backends/mps/launcher.cpp"]
    flags = [*recipe.common_flags(root, target), f"-I{HERE / 'include'}", "-U_FORTIFY_SOURCE"]
    units = [recipe.Unit(source.stem, source) for source in sources]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        built = recipe.Recipe(units, flags, recipe.link_flags(target))
        builder.build(built, folder, folder / "virtual_mps.so", toolchain.extension_compiler())
    return folder / "virtual_mps.so"


@cache
def compile_family(source, aligned):
    """Compiles all of a source's variants in a few parallel parts: quicker than one by one."""
    from filelock import FileLock

    from torch_metaltile._build import toolchain
    from torch_metaltile._build.codegen import mps_text

    from .compiler import compile_together, library_of

    paths = {
        v: library_of(SHADERS, mps_text(source, [v], aligned), v.name) for v in source.variants
    }

    def compile_part(part):
        compile_together(mps_text(source, part, aligned), {v.name: paths[v] for v in part})

    SHADERS.mkdir(parents=True, exist_ok=True)
    with FileLock(SHADERS / f"{source.name}-{aligned}.lock"), ThreadPoolExecutor() as pool:
        missing = [variant for variant, path in paths.items() if not path.exists()]
        count = min(toolchain.jobs(), len(missing))
        list(pool.map(compile_part, [missing[i::count] for i in range(count)]))


@cache
def install():
    """Makes `mps` available in this process. Call it before anything asks torch about MPS."""
    if sys.platform != "linux":
        raise SystemExit("The virtual mps device is for Linux. A Mac has the real one.")
    import torch

    from torch_metaltile._native import extension

    from .aten import lend_from_the_cpu, ops_with_mps_kernels

    # The launcher registers with the extension, and compiled kernels call back into the simulator.
    ctypes.CDLL(extension.__file__, os.RTLD_GLOBAL)
    ctypes.CDLL(str(_library()), os.RTLD_GLOBAL)
    compiler = [sys.executable, "-IS", str(HERE / "compiler.py"), str(SHADERS)]
    torch.ops.virtual_mps.configure(shlex.join(compiler), ops_with_mps_kernels())
    lend_from_the_cpu()
    torch._C._has_mps = True
    torch.backends.mps.is_available.cache_clear()
    if not torch.backends.mps.is_available():
        raise RuntimeError("torch was asked about MPS before the virtual device was installed")
    os.environ[MARKER] = "1"
