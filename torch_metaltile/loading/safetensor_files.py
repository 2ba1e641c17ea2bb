"""Opens a folder's safetensors and JSON files, and checks that they are whole."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from .checkpoint import Stored, bad, blaming, first_bytes
from .locate import parts_of, require_parts

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"cannot load {path.parent}: it has no {path.name}")
    first_bytes(path)
    with blaming(path, "it is cut short, or is not JSON"):
        return dict(json.loads(path.read_bytes()))


def _shards(folder: Path) -> list[Path]:
    # The index comes first: a save in parts leaves an earlier single file, but not the reverse.
    if (folder / _INDEX).exists():
        with blaming(folder / _INDEX, "it is not an index of tensors"):
            names = {Path(name).name for name in read_json(folder / _INDEX)["weight_map"].values()}
        # Some converters copy the index of the checkpoint that they read.
        if any((folder / name).exists() for name in names):
            return [folder / name for name in sorted(names)]
    if (folder / _WHOLE).exists():
        return [folder / _WHOLE]
    found = [*folder.glob("model*.safetensors"), *folder.glob("weights*.safetensors")]
    if not found:
        raise FileNotFoundError(f"cannot load {folder}: {_WHOLE}, or every part of it, is missing")
    return sorted({folder / name for path in found for name in parts_of(path.name)})


def open_tensors(folder: Path) -> dict[str, Stored]:
    shards = _shards(folder)
    require_parts(shards)
    return tensors_in(shards)


def tensors_in(shards: list[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in shards:
        first_bytes(path)
        with blaming(path, "it is cut short or damaged, and does not hold what its header claims"):
            file = safe_open(path, "pt", "cpu")
            for name in file.keys():  # noqa: SIM118
                if name in tensors:
                    raise bad(path, f"the tensor {name} is in {tensors[name].file.name} too")
                view = file.get_tensor(name)  # of the mapped file, so nothing is read yet
                read = functools.partial(torch.Tensor.detach, view)
                tensors[name] = Stored(path, name, tuple(view.shape), view.nbytes, read)
    return tensors
