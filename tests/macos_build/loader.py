"""Says which of a binary's imports a Mac's loader would not find, once torch is imported."""

import ctypes
import re
from collections.abc import Mapping
from pathlib import Path

from . import macho

LIBSYSTEM = "/usr/lib/libSystem.B.dylib"
LIBCXX = re.compile(
    r"__Z(T[ISTV])?(NK?)?(St|10__cxxabiv1)"  # the namespaces of the library and its runtime
    r"|__ZTI[a-z]$|__Z(nw|na|dl|da)"  # the type information of built-in types, new and delete
    r"|___(cxa_|gxx_personality_v0$|dynamic_cast$)"
)


def libraries_of(torch_folder: Path) -> dict[str, macho.Image]:
    """Torch's libraries by install name, which is how the loader knows that it has one already."""
    images = map(macho.read, (torch_folder / "lib").glob("*.dylib"))
    return {str(image.install_name): image for image in images}


def unresolved(binary: macho.Image, torch: Mapping[str, macho.Image]) -> list[str]:
    """`-undefined dynamic_lookup` lets any symbol through the linker, so each is judged here."""
    # Our stand-ins prove nothing, but what torch takes from a system library must be there.
    torch_imports = {pair for image in torch.values() for pair in image.imports.items()}

    def is_found(symbol: str, library: str | None) -> bool:
        if library is None:
            in_python = symbol.startswith(("_Py", "__Py")) and hasattr(ctypes.pythonapi, symbol[1:])
            return in_python or bool(LIBCXX.match(symbol))
        if library in torch:
            return symbol in torch[library].exports
        return library == LIBSYSTEM or (symbol, library) in torch_imports

    return sorted(symbol for symbol, at in binary.imports.items() if not is_found(symbol, at))
