"""Reads what a 64-bit Mach-O file exports, imports and asks of the system."""

import struct
from dataclasses import dataclass, field
from pathlib import Path

MAGIC = 0xFEEDFACF
ARM64 = 0x0100000C
SYMBOL_TABLE, OWN_NAME, BUILD_VERSION = 0x2, 0xD, 0x32
LOAD_LIBRARY, LOAD_WEAK_LIBRARY = 0xC, 0x80000018
EXTERNAL, KIND = 0x01, 0x0E


@dataclass
class Image:
    """`imports` maps a symbol to its library, or to None if it is looked up in the process."""

    processor: int
    oldest_macos: tuple[int, int] | None = None
    install_name: str | None = None
    libraries: list[str] = field(default_factory=list)
    exports: set[str] = field(default_factory=set)
    imports: dict[str, str | None] = field(default_factory=dict)


def read(path: Path) -> Image:
    data = path.read_bytes()

    def text(start: int) -> str:
        return data[start : data.index(0, start)].decode()

    magic, processor, _, _, commands = struct.unpack_from("<5I", data)
    assert magic == MAGIC, f"{path} is no 64-bit Mach-O file"
    image = Image(processor)
    position = 32
    for _ in range(commands):
        command, size, first, second = struct.unpack_from("<4I", data, position)
        if command in (LOAD_LIBRARY, LOAD_WEAK_LIBRARY):
            image.libraries.append(text(position + first))
        elif command == OWN_NAME:
            image.install_name = text(position + first)
        elif command == BUILD_VERSION:
            image.oldest_macos = (second >> 16, second >> 8 & 0xFF)
        elif command == SYMBOL_TABLE:
            symbols, count, strings = struct.unpack_from("<3I", data, position + 8)
        position += size

    by_ordinal = dict(enumerate(image.libraries, 1))
    table = data[symbols : symbols + 16 * count]
    for name, kind, _, description, _ in struct.iter_unpack("<IBBHQ", table):
        if kind & EXTERNAL and kind & KIND:
            image.exports.add(text(strings + name))
        elif kind & EXTERNAL:
            image.imports[text(strings + name)] = by_ordinal.get(description >> 8)
    return image
