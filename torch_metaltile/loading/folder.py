"""A folder of safetensors as a `Checkpoint`, whether transformers or MLX wrote it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..ops import FLOATS
from ..patching.read.architectures import architecture_of
from .arrange import concatenate
from .checkpoint import Checkpoint, Recipe, Shape, Stock, Stored, bad, blaming
from .mlx_names import VERSION, VERSION_KEY, from_mlx, mlx_names, mlx_shape
from .mlx_weights import take_packed, view_of, with_one_factor
from .packing import join_rows
from .quantizer import expected_shapes
from .safetensor_files import open_tensors, read_json

_EMBEDDING, _HEAD = "model.embed_tokens.", "lm_head."
# Keys by which a config can name code or other files for transformers to load.
_UNSAFE = re.compile(r"^_|_implementation|^auto_map$|^custom_|^transformers_weights$")
_QUANTIZATION = ("quantization", "quantization_config")


def _plain(name: str) -> str:
    """A name in a checkpoint with a vision tower, as it is in the language model alone."""
    return re.sub(r"^model\.language_model\.(model\.)?", "model.", name).removeprefix(
        "language_model."
    )


def _only_data(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not _UNSAFE.search(key) and key not in _QUANTIZATION)
    return {key: _only_data(value[key]) for key in kept}


def _causal_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.config_file = path, path / "config.json"
        settings = read_json(self.config_file)
        if not isinstance(kind := settings.get("model_type"), str) or kind not in CONFIG_MAPPING:
            raise bad(self.config_file, f"its architecture, {kind!r}, is unknown")
        self.quantization = self._quantization(settings)
        self.tensors = open_tensors(path)
        for each in settings, settings.get("text_config"):
            if isinstance(each, dict) and "num_hidden_layers" in each:
                Stock(self.config_file, self.tensors).require_layers(each["num_hidden_layers"])
        with blaming(self.config_file, "it describes no model"):
            self.whole_config = CONFIG_MAPPING[kind].from_dict(_only_data(settings))
        self.config = self.whole_config.get_text_config()
        # Not the whole config's default, which would hide a missing head.
        stated = settings.get("tie_word_embeddings")
        self.may_tie = bool(stated or getattr(self.config, "tie_word_embeddings", False))
        cls = _causal_class(self.config)
        self.is_known = cls is not None and architecture_of(cls) is not None
        if not self.is_known and (self.quantization is not None or not self.causal_class):
            raise self.unknown("is unknown")

    @property
    def causal_class(self) -> type[PreTrainedModel] | None:
        return _causal_class(self.whole_config)

    def unknown(self, cause: str) -> Exception:
        return bad(self.config_file, f"its architecture, {self.whole_config.model_type!r}, {cause}")

    def _quantization(self, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        places = [
            each for each in (settings, settings.get("text_config")) if isinstance(each, dict)
        ]
        found = next((each[key] for key in _QUANTIZATION for each in places if each.get(key)), None)
        if found is None:
            return None
        method = found.get("quant_method") if isinstance(found, dict) else found
        if method and not (isinstance(found, dict) and found is settings.get("quantization")):
            cause = f"it is quantised with {method}, and only MLX's and GGUF's formats are read"
            raise bad(self.config_file, cause)
        if (version := found.get(VERSION_KEY, VERSION)) != VERSION:
            cause = f"its format is version {version}, which needs a newer torch-metaltile"
            raise bad(self.config_file, cause)
        return {_plain(key): value for key, value in found.items()}

    def generation_config(self) -> GenerationConfig:
        file = self.path / "generation_config.json"
        with blaming(file, "its settings are wrong"):
            own = GenerationConfig.from_model_config(self.whole_config)
            if not file.exists():
                return own
            config = GenerationConfig.from_dict(_only_data(read_json(file)))
        if config.eos_token_id is None:
            config.eos_token_id = own.eos_token_id
        return config

    def checkpoint(self) -> Checkpoint:
        """Of the language model, which must be of a known architecture."""
        config = self.config
        stock = Stock(self.path, {_plain(name): each for name, each in self.tensors.items()})
        if len(files := {each.file for each in self.tensors.values()}) == 1:
            stock.origin = files.pop()
        config.tie_word_embeddings = self.may_tie and not _has_own_head(stock)
        with blaming(self.config_file, "it describes no model"):
            shapes = expected_shapes(config)
        finder = _Finder(stock, config.model_type, self.quantization or {}, self._is_mlx())
        recipes = {name: finder.recipe(name, shape) for name, shape in shapes.items()}
        stock.require_all_taken(
            lambda name: (
                not name.startswith(("model.layers.", "model.norm.")) or name.endswith(".inv_freq")
            )
        )
        if config.dtype not in FLOATS:
            stored = view_of(stock.tensors["model.norm.weight"]).dtype
            dtypes = self.whole_config.dtype, stored, torch.float32
            config.dtype = next(dtype for dtype in dtypes if dtype in FLOATS)
        return Checkpoint(config, self.generation_config(), recipes)

    def _is_mlx(self) -> bool:
        """A hybrid's norms are in MLX's form if its convolutions are, quantised or not."""
        for name, stored in self.tensors.items():
            if name.endswith("linear_attn.conv1d.weight"):
                return stored.shape[-1:] == (1,)
        return self.quantization is not None


def _has_own_head(stock: Stock) -> bool:
    """Some checkpoints of tied models hold the embedding twice."""
    for name, head in stock.tensors.items():
        if name.startswith(_HEAD):
            twin = stock.tensors.get(name.replace(_HEAD, _EMBEDDING))
            if twin is None or not torch.equal(*(_as_bytes(each) for each in (head, twin))):
                return True
    return False


def _as_bytes(stored: Stored) -> torch.Tensor:
    return view_of(stored).flatten().view(torch.uint8)


@dataclass
class _Finder:
    stock: Stock
    model_type: str
    quantization: Mapping[str, Any]
    is_mlx: bool

    def recipe(self, name: str, shape: Shape) -> Recipe:
        if ".experts." in name and name not in self.stock.tensors:
            return self._experts(name, shape)
        if not self.is_mlx or ".experts." in name:
            return Recipe([self._take(self.stock, name, shape)])
        stored = self._take(self.stock, name, mlx_shape(name, shape))
        return Recipe([stored], lambda weight: from_mlx(self.model_type, name, [weight]))

    def _experts(self, name: str, shape: Shape) -> Recipe:
        """MLX stacks each projection, and transformers stores each expert's apart."""
        experts, _, projection = name.rpartition(".")
        if not any(key.startswith(f"{experts}.") for key in self.stock.tensors) and (
            self.quantization or any(key in self.stock.tensors for key in mlx_names(name))
        ):
            stock = with_one_factor(self.stock, mlx_names(name)[0].rsplit(".", 2)[0])
            parts = [self._take(stock, key, mlx_shape(name, shape)) for key in mlx_names(name)]
            return Recipe(parts, join_rows) if len(parts) == 2 else Recipe(parts)
        kinds = projection.removesuffix("_proj").split("_")
        each = shape[1] // len(kinds), shape[2]
        names = (f"{experts}.{n}.{kind}_proj.weight" for n in range(shape[0]) for kind in kinds)
        parts = [_dense(self.stock, key, each) for key in names]
        return Recipe(parts, lambda *weights: concatenate(weights, shape))

    def _take(self, stock: Stock, name: str, shape: Shape) -> Stored:
        path = name.removesuffix(".weight")
        stored = stock.tensors.get(name)
        is_words = stored is not None and view_of(stored).dtype == torch.uint32
        if is_words or f"{path}.scales" in stock.tensors:
            return take_packed(stock, path, shape, self.quantization)
        return _dense(stock, name, shape)


def _dense(stock: Stock, name: str, shape: Shape) -> Stored:
    stored = stock.take(name, shape)
    if (dtype := view_of(stored).dtype) not in (*FLOATS, torch.float64):
        raise bad(stored.file, f"{stored.name} is {dtype}, and has no scales that are known")
    return stored
