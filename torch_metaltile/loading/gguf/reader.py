"""A GGUF as a `Checkpoint`: finds each parameter's tensors, and undoes the converter's changes."""

import functools
import re
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from ..arrange import dense, take_column_blocks, take_rows
from ..checkpoint import Checkpoint, Recipe, Shape, Stock, Stored, bad, blaming
from ..layouts import LAYOUTS, shares_keys
from ..mlx_names import from_mlx, mlx_shape
from ..packing import join_rows
from ..quantizer import expected_shapes
from . import blocks
from .architectures import ARCHITECTURES, ROPE_TENSORS, Architecture, Keys
from .file import File
from .tokenizer import TOKENS, stop_tokens, token_id

_EMBEDDING = "token_embd.weight"
# From transformers' name to one that the gguf library knows, or else to the stored one.
_RENAMED = (
    (r"model\.layers\.(\d+)\.(mlp\.)?experts\.(\w+)_proj$", r"blk.\1.ffn_\3_exps.weight"),
    (r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj_bias$", r"blk.\1.ffn_\2_exps.bias"),
    (r"model\.layers\.(\d+)\.router\.scale$", r"blk.\1.ffn_gate_inp.scale"),
    (r"model\.layers\.(\d+)\.router\.per_expert_scale$", r"blk.\1.ffn_down_exps.scale"),
    (r"\.(sinks|layer_scalar)$", r".\1.weight"),
    (r"dt_bias$", "dt_proj.bias"),
    (r"correction_bias$", "correction.bias"),
)
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def read_gguf(path: Path) -> Checkpoint:
    file = File(path)
    name = file.get("general.architecture", str)
    if file.get("general.type", str, "model") == "adapter":
        raise bad(file.path, "it holds an adapter, and not a model")
    if name == "clip":
        raise bad(file.path, "it holds a vision tower (an mmproj), and no language model")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise bad(file.path, f"its architecture, {name!r}, is unknown; these are known: {known}")
    architecture, keys = ARCHITECTURES[name], Keys(file, name)
    stock = Stock(file.path, {key: _stored(*found) for key, found in file.tensors.items()})
    stock.require_layers(keys.layers)
    with blaming(file.path, "its keys describe no model"):
        config = _config(architecture, keys, stock)
        shapes = expected_shapes(config)
    finder = _Finder(architecture, name, config, stock)
    recipes = {key: finder.recipe(key, shape) for key, shape in shapes.items()}

    def is_optional(key: str) -> bool:
        layer = re.match(r"blk\.(\d+)\.", key)
        drafts = layer is not None and keys.layers <= int(layer[1]) < keys("block_count")
        if layer and re.search(r"\.attn_[kv][._]", key) and shares_keys(config, int(layer[1])):
            return True
        return drafts or key in ROPE_TENSORS or key.startswith(("v.", "mm.", "mtp."))

    stock.require_all_taken(is_optional)
    return Checkpoint(config, _generation_config(file, config), recipes)


def _stored(path: Path, tensor: gguf.ReaderTensor) -> Stored:
    kind, shape = tensor.tensor_type.name, blocks.shape_of(tensor)
    if kind not in blocks.DENSE and kind not in blocks.FORMATS:
        raise bad(path, f"the tensor {tensor.name} has the type {kind}, which holds no weights")
    widened = kind if kind in blocks.FORMATS and blocks.FORMATS[kind].is_widened else None
    read = functools.partial(blocks.read, tensor)
    return Stored(path, tensor.name, shape, int(tensor.n_bytes), read, widened)


def _config(architecture: Architecture, keys: Keys, stock: Stock) -> PreTrainedConfig:
    file = keys.file
    if _EMBEDDING not in stock.tensors:
        raise bad(file.path, f"the tensor {_EMBEDDING} is missing")
    vocab_size = stock.tensors[_EMBEDDING].shape[0]
    if TOKENS in file and (count := sum(1 for _ in file.strings(TOKENS))) > vocab_size:
        shape = list(stock.tensors[_EMBEDDING].shape)
        raise bad(file.path, f"{_EMBEDDING} has shape {shape}, but there are {count} tokens")
    is_float32 = all(tensor.tensor_type.name == "F32" for _, tensor in file.tensors.values())
    stops = stop_tokens(file, vocab_size)
    return AutoConfig.for_model(
        **architecture.settings(keys),
        vocab_size=vocab_size,
        dtype=torch.float32 if is_float32 else torch.bfloat16,
        bos_token_id=token_id(file, "bos", vocab_size),
        eos_token_id=stops[0] if len(stops) == 1 else stops or None,
        pad_token_id=token_id(file, "padding", vocab_size),
    )


def _generation_config(file: File, config: PreTrainedConfig) -> GenerationConfig:
    found = {
        name: file.get(f"general.sampling.{key}", kind, None)
        for name, (key, kind) in _SAMPLING.items()
    }
    sampling = {name: value for name, value in found.items() if value}
    sampling = sampling | {"do_sample": True} if "temperature" in sampling else {}
    ids = {name: getattr(config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    with blaming(file.path, "its sampling settings are wrong"):
        return GenerationConfig(**ids, **sampling)


def _positions(*shape: int) -> Tensor:
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)


class _Finder:
    def __init__(
        self, architecture: Architecture, name: str, config: PreTrainedConfig, stock: Stock
    ) -> None:
        self.architecture, self.config, self.stock = architecture, config, stock
        number = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
        self.names = gguf.get_tensor_name_map(number, config.num_hidden_layers)

    def stored_name(self, name: str) -> str:
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        return self.names.get_name(name, try_suffixes=(".weight", ".bias")) or name

    def take(self, name: str, *shapes: Shape) -> Stored:
        return self.stock.take(self.stored_name(name), *shapes)

    def recipe(self, name: str, shape: Shape) -> Recipe:
        recipe = self._as_stored(name, shape)
        if name.endswith("A_log"):
            recipe = recipe.then(lambda decay: dense(decay).float().neg().log())
        elif name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
            if self.architecture.adds_one_to_norms:
                recipe = recipe.then(lambda scale: dense(scale).float() - 1)
        elif self.architecture.interleaves_heads and re.search(r"\.[qk]_proj\.", name):
            order = _positions(shape[0]).view(-1, self.config.head_dim // 2, 2).mT.flatten()
            recipe = recipe.then(lambda weight: take_rows(weight, order))
        if self.architecture.tiles_value_heads and ".linear_attn." in name:
            recipe = self._untiled(name, shape, recipe)
        return recipe

    def _as_stored(self, name: str, shape: Shape) -> Recipe:
        layout = LAYOUTS[self.config.model_type]
        if layout.interleaves_experts and ".experts." in name:  # the file holds them as MLX does
            names = dict.fromkeys(name.replace("gate_up", part) for part in ("gate", "up"))
            parts = [self.take(each, mlx_shape(layout, name, shape)) for each in names]
            return Recipe(parts, functools.partial(from_mlx, layout, name))
        is_there = self.stored_name(name) in self.stock.tensors
        if name.endswith("gate_up_proj") and not is_there:
            half = shape[0], shape[1] // 2, shape[2]
            halves = [self.take(name.replace("gate_up", part), half) for part in ("gate", "up")]
            return Recipe(halves, join_rows)
        if name.endswith("in_proj_qkvz.weight") and not is_there:
            return self._regrouped(name, shape)
        # The converter and the quantiser each drop some dimensions of size 1.
        stored = self.take(name, shape, tuple(size for size in shape if size != 1))
        if stored.shape == shape:
            return Recipe([stored])
        return Recipe([stored], lambda weight: dense(weight).view(shape))

    def _regrouped(self, name: str, shape: Shape) -> Recipe:
        """Stored as all the queries, keys and values, and then the gates; wanted head by head."""
        config = self.config
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        rows = {"qkv": 2 * keys + values, "z": values}
        parts = [self.take(name.replace("qkvz", key), (n, shape[1])) for key, n in rows.items()]
        sections = _positions(shape[0]).split([keys, keys, values, values])
        order = torch.cat([each.view(config.linear_num_key_heads, -1) for each in sections], 1)
        return Recipe(parts, join_rows).then(lambda weight: take_rows(weight, order.flatten()))

    def _untiled(self, name: str, shape: Shape, recipe: Recipe) -> Recipe:
        count, size = self.config.linear_num_value_heads, self.config.linear_value_head_dim
        heads = _positions(count).view(-1, self.config.linear_num_key_heads).T.flatten()
        if name.endswith("norm.weight"):
            return recipe
        if name.endswith("out_proj.weight"):
            return recipe.then(lambda weight: take_column_blocks(weight, heads))
        # The values come last, with `size` rows for a head, or with one.
        order = _positions(shape[0])
        values = order[-count * size :].view(count, -1)
        values.copy_(values[heads])
        return recipe.then(lambda weight: take_rows(weight, order))
