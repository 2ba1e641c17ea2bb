"""A folder of safetensors as a `Checkpoint`, whether transformers or MLX wrote it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from .arrange import concatenate, transposed_if_dense
from .checkpoint import Checkpoint, Recipe, Shape, Stock, Stored, bad, blaming
from .layouts import LAYOUTS, Layout, is_convolution, shares_keys
from .mlx_names import VERSION, VERSION_KEY, from_mlx, is_transposed, mlx_names, mlx_shape
from .mlx_weights import take_blocks, take_packed, view_of, with_one_factor
from .quantizer import expected_shapes
from .safetensor_files import open_tensors, read_json

_EMBEDDING, _HEAD = "model.embed_tokens.", "lm_head."
# Keys by which a config can name code or other files for transformers to load.
_UNSAFE = re.compile(r"^_|_implementation|^auto_map$|^custom_|^transformers_weights$")
_QUANTIZATION = ("quantization", "quantization_config")
# From a name in a folder to that in transformers' language model: without what a vision tower
# adds, and for Mixtral.
_RENAMED = (
    (r"^model\.language_model\.(model\.)?", "model."),
    (r"^language_model\.", ""),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(\.experts\.\d+)\.w1\b", r"\1.gate_proj"),
    (r"(\.experts\.\d+)\.w2\b", r"\1.down_proj"),
    (r"(\.experts\.\d+)\.w3\b", r"\1.up_proj"),
)


def _plain(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name


def has_blocks(settings: Mapping[str, Any]) -> bool:
    """Whether the config is that of a gpt-oss with experts in MXFP4, as it is published."""
    found = settings.get("quantization_config")
    is_mxfp4 = isinstance(found, dict) and found.get("quant_method") == "mxfp4"
    return is_mxfp4 and settings.get("model_type") == "gpt_oss"


def _only_data(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = (key for key in value if not _UNSAFE.search(key) and key not in _QUANTIZATION)
    return {key: _only_data(value[key]) for key in kept}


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
        self.is_known = self.config.model_type in LAYOUTS
        if not self.is_known and (self.quantization is not None or not self.causal_class):
            raise self.unknown("is unknown")

    @property
    def causal_class(self) -> type[PreTrainedModel] | None:
        return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.whole_config), None)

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
        is_mlx = isinstance(found, dict) and found is settings.get("quantization")
        if method and not (is_mlx or has_blocks(settings)):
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
        finder = _Finder(stock, LAYOUTS[config.model_type], self.quantization or {}, self._is_mlx())
        recipes = {name: finder.recipe(name, shape) for name, shape in shapes.items()}
        stock.require_all_taken(functools.partial(_is_spare, config))
        if config.dtype not in FLOATS:
            last_norm = [name for name in shapes if name.endswith("norm.weight")][-1]
            stored = view_of(stock.tensors[last_norm]).dtype
            dtypes = self.whole_config.dtype, stored, torch.float32
            config.dtype = next(dtype for dtype in dtypes if dtype in FLOATS)
        return Checkpoint(config, self.generation_config(), recipes)

    def _is_mlx(self) -> bool:
        """A hybrid's norms are in MLX's form if its convolutions are, quantised or not."""
        for name, stored in self.tensors.items():
            if is_convolution(name):
                return stored.shape[-1:] == (1,)
        return self.quantization is not None


def _is_spare(config: PreTrainedConfig, name: str) -> bool:
    """Whether the language model gives the same answers without this tensor."""
    if not (found := re.match(r"model\.layers\.(\d+)\.", name)):
        return not name.startswith(("model.layers.", "model.norm.", "model.embedding_norm."))
    beyond = int(found[1]) - config.num_hidden_layers
    if beyond >= 0:
        return beyond < (getattr(config, "num_nextn_predict_layers", 0) or 0)
    is_for_keys = re.search(r"attn\.[kv]_", name) is not None
    return name.endswith(".inv_freq") or (is_for_keys and shares_keys(config, int(found[1])))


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
    layout: Layout
    quantization: Mapping[str, Any]
    is_mlx: bool

    def recipe(self, name: str, shape: Shape) -> Recipe:
        if f"{name}_blocks" in self.stock.tensors and is_transposed(self.layout, name):
            return Recipe([take_blocks(self.stock, name, (shape[0], shape[2], shape[1]))])
        if ".experts." in name and name not in self.stock.tensors:
            return self._experts(name, shape)
        if is_transposed(self.layout, name):
            # Read as `[E, out, in]`, for `bits` to pack along `in`.
            stored = _dense(self.stock, name, shape)
            return Recipe([replace(stored, read=lambda: view_of(stored).mT)], transposed_if_dense)
        if not self.is_mlx or ".experts." in name:
            return Recipe([self._take(self.stock, name, shape)])
        return self._from_mlx(self.stock, name, shape)

    def _from_mlx(self, stock: Stock, name: str, shape: Shape) -> Recipe:
        each = mlx_shape(self.layout, name, shape)
        parts = [self._take(stock, key, each) for key in mlx_names(self.layout, name)]
        return Recipe(parts, functools.partial(from_mlx, self.layout, name))

    def _experts(self, name: str, shape: Shape) -> Recipe:
        """MLX stacks each projection, and transformers stores each expert's apart."""
        experts, _, projection = name.rpartition(".")
        tensors, stacked = self.stock.tensors, mlx_names(self.layout, name)
        is_stacked = any(key in tensors for key in stacked)
        if self.layout.interleaves_experts:
            if not is_stacked:
                raise bad(self.stock.origin, f"the tensor {name} is missing")
            return self._from_mlx(self.stock, name, shape)
        if is_stacked or (
            self.quantization and not any(key.startswith(f"{experts}.0.") for key in tensors)
        ):
            stock = with_one_factor(self.stock, stacked[0].rsplit(".", 2)[0])
            return self._from_mlx(stock, name, shape)
        kinds = projection.removesuffix("_proj").split("_")
        each = shape[1] // len(kinds), shape[2]
        names = (f"{experts}.{n}.{kind}_proj.weight" for n in range(shape[0]) for kind in kinds)
        parts = [self._take(self.stock, key, each) for key in names]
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
