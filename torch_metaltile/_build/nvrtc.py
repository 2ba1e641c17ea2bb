"""Compiles kernels for NVIDIA GPUs with NVRTC, which comes with torch. It needs no toolkit."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from . import codegen
from .cache import Shelf, announced
from .kernels import Variant
from .toolchain import CompilerError

# No fused multiply-add unless a kernel writes `fma`. Diagnostic 1097 is "unknown attribute", which
# Metal's attributes would set off.
OPTIONS = (
    *("--std=c++17", "-default-device", "--diag-suppress=1097"),
    *("--fmad=false", "--prec-div=false", "--prec-sqrt=false"),
)


@cache
def _library() -> ctypes.CDLL:
    """The NVRTC of torch's CUDA version: from NVIDIA's wheels, or else the system's."""
    import torch

    name = f"libnvrtc.so.{(torch.version.cuda or '13').split('.')[0]}"
    wheels = importlib.util.find_spec("nvidia")
    folders = (wheels and wheels.submodule_search_locations) or []
    errors = []
    for path in (*(p for folder in folders for p in Path(folder).glob(f"*/lib/{name}")), name):
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            errors.append(str(error))
    raise CompilerError.of("kernels for CUDA", f"NVRTC does not load ({'; '.join(errors)})")


def _version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _architecture(capability: int) -> str:
    """The GPU's own architecture if NVRTC knows it, or else PTX for the nearest older one."""
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(known)
    nearest = max((each for each in known if each <= capability), default=None)
    if nearest is None:
        reason = f"its compute capability, {capability / 10}, is too old for NVRTC {_version()}"
        raise CompilerError.of("kernels for this GPU", reason)
    return f"sm_{nearest}" if nearest == capability else f"compute_{nearest}"


def compiled(variants: Sequence[Variant], aligned: bool, capability: int) -> bytes:
    """Compiles variants of one source to a cubin or PTX, for a compute capability such as 90."""
    nvrtc, program, name = _library(), ctypes.c_void_p(), variants[0].name
    architecture = _architecture(capability)
    text = codegen.cuda_text(variants[0].source, variants, aligned).encode()
    if status := nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), text, name.encode(), 0, None, None
    ):
        raise CompilerError.of(name, f"NVRTC failed with status {status}")

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    options = [option.encode() for option in (f"--gpu-architecture={architecture}", *OPTIONS)]
    try:
        pointers = (ctypes.c_char_p * len(options))(*options)
        if nvrtc.nvrtcCompileProgram(program, len(options), pointers):
            log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompilerError.of(name, f"NVRTC failed\n{log}")
        return output("CUBIN" if architecture.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def cached(root: Path, variant: Variant, aligned: bool, capability: int) -> bytes:
    """The variant's code, from the cache under `root`, or else compiled and stored there.

    A cache that cannot be written costs only a compilation in the next process.
    """
    kind = f"{variant.source.name}-{_architecture(capability)}-{'' if aligned else 'un'}aligned"
    text, entry = codegen.cuda_text(variant.source, (), aligned), codegen.cuda_entry(variant)
    shelf = Shelf.under(root, kind, _version(), *OPTIONS, text)
    if found := shelf.find(entry):
        return found[1]
    with announced(f"compiling {variant.name} for CUDA, once"):
        code = compiled([variant], aligned, capability)
    with contextlib.suppress(OSError):
        shelf.store([entry], code)
    return code
