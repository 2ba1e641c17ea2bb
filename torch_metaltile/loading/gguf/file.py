"""Opens a GGUF file and its other parts, and checks that they hold what their headers claim."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField, ReaderTensor

from ..checkpoint import bad, blaming, first_bytes
from ..locate import parts_of, require_parts

_LENGTH = struct.Struct("<Q")
# The fewest bytes that a key with its value, or a tensor's description, can take.
_SMALLEST_ENTRY = 13
_MOST_TENSORS = 1 << 17
REQUIRED: Any = object()


class _Reader(GGUFReader):
    """The library's reader, with bounds, and with each array as one view of the file.

    By itself it reads past the end in silence, and makes numpy arrays for every element of an
    array, which for a large vocabulary takes many seconds and more memory than a small model.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        super().__init__(path)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            claim = f"its header claims at least {end:,} bytes, but it has {len(self.data):,}"
            raise bad(self.path, f"it is cut short or damaged: {claim}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I":
            raise bad(self.path, "it is big-endian")
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        self._require(offs + int(count) * _SMALLEST_ENTRY)
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        self._require(offs + int(count) * _SMALLEST_ENTRY)
        if count > _MOST_TENSORS:
            raise bad(self.path, f"it is damaged: its header claims {count:,} tensors")
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        start, count = orig_offs + 12, int(self._get(orig_offs + 4, np.uint64)[0])
        if kind == GGUFValueType.STRING:
            self._require(start + count * _LENGTH.size)
            end, data = start, self.data.data
            for _ in range(count):
                self._require(end + _LENGTH.size)
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
            values = self._get(start, np.uint8, end - start)
        else:
            values = self._get(start, self.gguf_scalar_to_np[kind], count)
        return 12 + values.nbytes, [values], [0], [GGUFValueType.ARRAY, kind]


class File:
    """The keys of the first part, and the tensors of them all."""

    def __init__(self, path: Path, *, with_tensors: bool = True) -> None:
        readers = [_open(path)]
        self.path, self._fields = path, readers[0].fields
        if (count := self.get("split.count", int, 1)) > 1:
            parts = _parts(path, count)
            if with_tensors:
                require_parts(parts)
            else:
                require_parts(parts := parts[:1])
            readers = [_open(part) for part in parts]
            for number, reader in enumerate(readers):
                if "split.no" in reader.fields and reader.fields["split.no"].contents() != number:
                    raise bad(reader.path, f"its header says that it is not part {number + 1}")
            self.path, self._fields = parts[0], readers[0].fields
        self.tensors: dict[str, tuple[Path, ReaderTensor]] = {}
        for reader in readers:
            for tensor in reader.tensors:
                if tensor.name in self.tensors:
                    raise bad(reader.path, f"the tensor {tensor.name} is in another part too")
                self.tensors[tensor.name] = reader.path, tensor

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """A key's value as an `int`, `float`, `bool`, `str`, or a `list` of numbers."""
        if key not in self._fields:
            if default is REQUIRED:
                raise bad(self.path, f"the key {key} is missing")
            return default
        field = self._fields[key]
        with blaming(self.path, f"the key {key} cannot be read"):
            is_array = field.types[0] == GGUFValueType.ARRAY
            value: Any = field.parts[-1].tolist() if is_array else field.contents()
        if not issubclass(type(value), (int, float) if kind is float else kind):
            raise bad(self.path, f"the key {key} is no {kind.__name__}")
        # The shortest decimal that rounds to the float32 is the one in the model's own config.
        return float(str(np.float32(value))) if kind is float else value

    def strings(self, key: str) -> Iterator[str]:
        field = self._fields.get(key)
        if field is None or field.types != [GGUFValueType.ARRAY, GGUFValueType.STRING]:
            raise bad(self.path, f"the list of strings {key} is missing")
        data, end = field.parts[-1].data, 0
        while end < len(data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            yield str(data[start:end], "utf-8", "replace")


def _open(path: Path) -> _Reader:
    start = first_bytes(path)
    if not b"GGUF".startswith(start[:4]):
        raise bad(path, f"it is not a GGUF file: it starts with {start[:16]!r}")
    with blaming(path, "its header is damaged, or is newer than the gguf library"):
        reader = _Reader(path)
    # Tensors that overlap could ask for any amount of memory.
    reader._require(sum(int(tensor.n_bytes) for tensor in reader.tensors))
    return reader


def _parts(path: Path, count: int) -> list[Path]:
    """The parts lie beside the path, or else beside what it links to."""
    chain = [path]
    while chain[-1].is_symlink():
        chain.append(chain[-1].parent / chain[-1].readlink())
    named = [[link.with_name(name) for name in parts_of(link.name)] for link in chain]
    named = [parts for parts in named if len(parts) == count]
    if not named:
        ending = f"-00001-of-{count:05}.gguf"
        raise bad(path, f"it is one of {count} parts, whose names must end like {ending}")
    return max(named, key=lambda parts: sum(part.is_file() for part in parts))
