"""`mt.load` and `mt.load_tokenizer`."""

import importlib.util
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..machine import devices
from ..ops import FLOATS
from .checkpoint import bad, blaming, first_bytes
from .locate import expanded, locate
from .packing import require_options
from .weights import Progress, Reading

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "vocab.txt")


def _require_libraries(path: Path | None = None) -> None:
    for name in ("transformers", "gguf") if path and path.is_file() else ("transformers",):
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"loading needs {name}; in the clone: pip install '.[transformers]'")


def _device(given: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=devices()[0] if given in (None, "auto") else given).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # by torch's backend
        present = ", ".join(devices())
        cause = f"the device {str(given)!r} cannot be used; this machine has: {present}"
        raise ValueError(f"load: {cause}") from error


@torch.inference_mode(False)
def load(
    name_or_path: str | os.PathLike[str],
    *,
    file: str | None = None,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    bits: int | None = None,
    group_size: int = 64,
    progress: Progress | None = None,
) -> "PreTrainedModel":
    """A patched model in evaluation mode, from an MLX folder, a GGUF or an ordinary checkpoint.

    Packed weights stay packed, and `bits` packs dense ones as they are read. `file` picks one GGUF
    of a folder or Hub repository. By default the dtype is the checkpoint's, and the device the best
    one present. `progress` is called with the bytes read so far, and their total.
    """
    require_options("load", 4 if bits is None else bits, group_size)
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (*FLOATS, None, "auto"):
        raise ValueError(f"load: dtype must be one of {tuple(FLOATS)}, but is {dtype!r}")
    chosen = chosen if isinstance(chosen, torch.dtype) else None
    device = _device(device)
    _require_libraries()
    path = locate(name_or_path, file, revision, weights=True)
    _require_libraries(path)
    with torch.device("cpu"):
        model = _load(path, chosen, device, bits, group_size, progress)
    local = expanded(name_or_path)
    model.name_or_path = model.config.name_or_path = str(local if local.exists() else name_or_path)
    return model


def _load(
    path: Path,
    dtype: torch.dtype | None,
    device: torch.device,
    bits: int | None,
    group_size: int,
    progress: Progress | None,
) -> "PreTrainedModel":
    from .folder import Folder
    from .other_architectures import load_other
    from .quantizer import assemble, dtype_of

    if not path.is_dir():
        from .gguf.reader import read_gguf

        checkpoint = read_gguf(path)
    elif (folder := Folder(path)).is_known:
        checkpoint = folder.checkpoint()
    elif bits is None:
        return load_other(folder, dtype, device)
    else:
        raise folder.unknown("is unknown to `bits`; load it without, and then call mt.quantize")
    config, chosen = checkpoint.config, dtype or checkpoint.config.dtype
    reading = Reading(chosen, device, bits, group_size, lambda name: dtype_of(name, config, chosen))
    weights = reading.weights(checkpoint.recipes, progress)
    model = assemble(config, weights, dtype=chosen, device=device)
    model.generation_config = checkpoint.generation_config
    model.load_report = "\n".join(reading.notes())
    if model.load_report:
        warnings.warn(f"torch_metaltile: {model.load_report}", stacklevel=4)
    return model


def is_packed(name_or_path: str) -> bool:
    """Whether this is a GGUF or a quantised folder that only `load` keeps packed."""
    from .folder import has_blocks
    from .safetensor_files import read_json

    try:
        path = locate(name_or_path, None, None, weights=False)
        if not path.is_dir():
            return True
        settings = read_json(path / "config.json")
        return "quantization" in settings or has_blocks(settings)
    except FileNotFoundError:
        return False


def load_tokenizer(
    name_or_path: str | os.PathLike[str], *, file: str | None = None, revision: str | None = None
) -> "PreTrainedTokenizerBase":
    """The tokenizer of what `load` would load, with its chat template."""
    _require_libraries()
    path = locate(name_or_path, file, revision, weights=False)
    _require_libraries(path)
    if not path.is_dir():
        from .gguf.file import File
        from .gguf.tokenizer import read_tokenizer

        return read_tokenizer(File(path, with_tensors=False))
    from transformers import AutoTokenizer

    from .safetensor_files import read_json

    # Without a vocabulary, transformers gives a tokenizer that knows no words.
    found = [path / name for name in _VOCABULARIES if (path / name).exists()]
    if not found:
        advice = "save that of its model there too, with tokenizer.save_pretrained"
        raise bad(path, f"it holds no tokenizer; {advice}")
    first_bytes(found[0])
    if (path / "tokenizer_config.json").exists():
        read_json(path / "tokenizer_config.json")
    with blaming(found[0], "the tokenizer is cut short, damaged or unknown"):
        return AutoTokenizer.from_pretrained(path, trust_remote_code=False)
