"""The cache of a replayed step: tensors that stay in place, and a length that is on the device.

It is filled from transformers' own cache after the prompt, and gives its contents back at the end.
"""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from ..replay import NotRecordable

# The fewest tokens that a cache has room for.
LEAST_CAPACITY = 256

# A layer of one of transformers' caches.
StockLayer = Any


def _window(layer: StockLayer) -> int | None:
    return layer.sliding_window if type(layer) is DynamicSlidingWindowLayer else None


def _holds_keys(layer: StockLayer) -> bool:
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized


def _states(layer: StockLayer) -> list[Tensor]:
    """A recurrent layer's tensors, which its model updates in place."""
    if type(layer) is not LinearAttentionLayer:
        return []
    return [leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]


def require_supported(stock: Cache | None) -> None:
    if stock is None:
        raise NotRecordable("it runs without a cache")
    if type(stock) is not DynamicCache or stock.offloading:
        kind = "offloaded" if getattr(stock, "offloading", False) else f"a {type(stock).__name__}"
        raise NotRecordable(f"its cache is {kind}")
    for layer in stock.layers:
        known = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer)
        if not known and type(layer).__name__ != "DummyLayer":
            raise NotRecordable(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise NotRecordable("its cache keeps past states, to be rolled back")


def outline(stock: DynamicCache) -> Hashable:
    """All that a `StepCache` takes from this cache, but for its length and its values."""

    def of(layer: StockLayer) -> Hashable:
        if not _holds_keys(layer):
            return type(layer), *((t.shape, t.dtype, t.device) for t in _states(layer))
        k, v = layer.keys, layer.values
        return _window(layer), k.shape[:2], k.shape[3:], v.shape[3:], k.dtype, v.dtype, k.device

    return tuple(map(of, stock.layers))


def twin(stock: DynamicCache) -> DynamicCache:
    """A cache that a step can update while this one stays as it is."""
    other = copy.copy(stock)
    other.layers = [(copy.deepcopy if _states(each) else copy.copy)(each) for each in stock.layers]
    return other


class Position:
    """Where each row is, on the device."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self.counters = torch.zeros(2, batch, dtype=torch.int64, device=device)
        # The tokens of each row with its padding and the step's own; that token's position.
        self.lengths, self.positions = self.counters
        # The padding on the left.
        self.starts = torch.zeros(batch, dtype=torch.int64, device=device)
        # What the layers of one step have computed of these, so that they compute it once.
        self.derived: dict[int | None, Tensor] = {}

    def index(self, ring: int | None = None) -> Tensor:
        """The slot of the step's token, as a tensor of one element."""
        if ring not in self.derived:
            self.derived[ring] = self.index() % ring if ring else self.lengths[:1] - 1
        return self.derived[ring]


class KeyValueLayer(CacheLayerMixin):
    """Keys and values, `[batch, heads, capacity, channels]`. Token t is in slot `t % capacity`."""

    def __init__(self, stock: StockLayer, position: Position, as_configured: bool) -> None:
        super().__init__()
        if stock.keys.dim() != 4 or stock.values.dim() != 4:
            raise NotRecordable(
                "its cache holds keys that are not [batch, heads, tokens, channels]"
            )
        self.position = position
        self.window = _window(stock)
        self.is_sliding = self.window is not None
        self.is_initialized = True
        # Whether `window` is the model's. If not, only the model's own mask knows what is visible.
        self.as_configured = as_configured
        # Whether torch's ops have used it. A recording of those holds for one capacity alone.
        self.used_by_torch = False
        # Where its keys start in the mask of `StepCache.mask`.
        self.mask_offset = 0
        self.keys, self.values = (_with_room(t, 0) for t in (stock.keys, stock.values))

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    @property
    def ring(self) -> int | None:
        """Its capacity if that is its whole window, so that new tokens replace old ones."""
        return self.window if self.capacity == self.window else None

    def resize(self, capacity: int, kept: int) -> None:
        """Keeps the first slots. The rest are zeros, since a masked NaN would still spread."""
        capacity = min(capacity, self.window or capacity)
        if capacity != self.capacity:
            self.keys, self.values = (
                _with_room(t, capacity, kept) for t in (self.keys, self.values)
            )

    def load(self, stock: StockLayer, length: int) -> None:
        count, capacity = stock.keys.shape[2], self.capacity
        first = (length - count) % capacity
        for own, theirs in (self.keys, stock.keys), (self.values, stock.values):
            if first + count <= capacity:
                own.narrow(2, first, count).copy_(theirs)
            else:
                own[:, :, first:] = theirs[:, :, : capacity - first]
                own[:, :, : first + count - capacity] = theirs[:, :, capacity - first :]

    def store(self, stock: StockLayer, length: int, as_views: bool) -> None:
        count = min(length, self.window - 1) if self.window else length
        first = (length - count) % self.capacity
        wrapped = max(first + count - self.capacity, 0)
        stock.keys, stock.values = (
            t.narrow(2, first, count)
            if as_views and not wrapped
            else torch.cat((t[:, :, first : first + count], t[:, :, :wrapped]), 2)
            for t in (self.keys, self.values)
        )
        if self.window:
            stock.cumulative_length = length

    # The rest is transformers' interface, for attention that runs on torch's ops.

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> Any:
        self.used_by_torch = True
        slot = self.position.index(self.ring)
        self.keys[:, :, slot] = keys.to(self.keys.dtype)
        self.values[:, :, slot] = values.to(self.values.dtype)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, self.mask_offset

    def get_seq_length(self) -> Tensor:
        return self.position.index()[0]

    def get_max_length(self) -> int:
        return self.window or -1

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """It is made with its tensors."""


def _with_room(like: Tensor, capacity: int, kept: int = 0) -> Tensor:
    with torch.inference_mode(False):
        made = like.new_zeros(*like.shape[:2], capacity, like.shape[3])
    if kept:
        made[:, :, :kept] = like[:, :, :kept]
    return made


class StepCache(Cache):
    # Transformers then always makes a mask, and does not read one to see if it is needed.
    is_compileable = True
    # Whether the model's masks show just what each layer's length, padding and window do.
    knows_masks = False

    def __init__(
        self, stock: DynamicCache, config: PreTrainedConfig, batch: int, device: torch.device
    ) -> None:
        configured = [_window(layer) for layer in DynamicCache(config=config).layers]
        configured += [None] * len(stock.layers)
        with torch.inference_mode(False):
            self.position = Position(batch, device)
            layers = [
                KeyValueLayer(layer, self.position, _window(layer) == window)
                if _holds_keys(layer)
                else copy.deepcopy(layer)
                for layer, window in zip(stock.layers, configured, strict=False)
            ]
        super().__init__(layers=layers)
        self.key_layers = [layer for layer in layers if type(layer) is KeyValueLayer]
        self.states = [state for layer in layers for state in _states(layer)]
        # The tokens for which every layer has room, or no need of any.
        self.room: float = 0
        windows = [layer.window for layer in self.key_layers if layer.window]
        if any(layer.window and not layer.as_configured for layer in self.key_layers):
            raise NotRecordable("its cache has another window than the model")
        if windows and (min(windows) < 2 or getattr(config, "attention_chunk_size", None)):
            raise NotRecordable("its attention is in chunks")
        # GPT-Neo counts its window from the end of the keys that it is given.
        if "local" in getattr(config, "attention_layers", ()):
            raise NotRecordable("it has a window that its cache does not know of")
        if any(layer.keys.device != device for layer in self.key_layers):
            raise NotRecordable("its layers are on several devices")

    def tensors(self) -> list[Tensor]:
        """Those that are replaced when the capacity changes."""
        return [t for layer in self.key_layers for t in (layer.keys, layer.values)]

    def capacity_for(self, length: int, finely: bool) -> int:
        """A power of two, or with `finely` a multiple of a quarter of one."""
        finely = finely and not any(layer.used_by_torch for layer in self.key_layers)
        unit = max(LEAST_CAPACITY, (1 << (length - 1).bit_length()) // (8 if finely else 1))
        return -(-length // unit) * unit

    def layout(self, capacity: int) -> Hashable:
        """Equal for all the capacities that one recording serves."""
        layers = (layer for layer in self.key_layers if layer.used_by_torch)
        return tuple(min(capacity, layer.window or capacity) for layer in layers)

    def reserve(self, capacity: int, kept: int = 0) -> None:
        """Gives every layer this capacity or its window, with its first `kept` tokens."""
        for layer in self.key_layers:
            layer.resize(capacity, min(kept, layer.capacity))
        self._lay_out_mask(capacity)

    def load(self, stock: DynamicCache, length: int, capacity: int, consume: bool) -> None:
        """Takes over `length` tokens. With `consume`, each layer of `stock` is freed on the way."""
        if used := [
            t for each in self.key_layers if each.used_by_torch for t in (each.keys, each.values)
        ]:
            torch._foreach_zero_(used)
        for own, theirs in zip(self.layers, stock.layers, strict=True):
            if type(own) is KeyValueLayer:
                own.resize(capacity, 0)
                own.load(theirs, length)
                if consume:
                    theirs.keys = theirs.values = None
            else:
                for state, value in zip(_states(own), _states(theirs), strict=True):
                    state.copy_(value)
        self._lay_out_mask(capacity)

    def store(
        self, stock: DynamicCache, length: int, consume: bool = False, as_views: bool = False
    ) -> None:
        """Gives `stock` the first `length` tokens, as if it had seen every step."""
        for own, theirs in zip(self.layers, stock.layers, strict=True):
            if type(own) is KeyValueLayer:
                own.store(theirs, length, as_views)
                if consume:
                    own.resize(0, 0)
            else:
                for state, value in zip(_states(theirs), _states(own), strict=True):
                    state.copy_(value)
                # A step on our kernels does not count its tokens here, which would take a launch.
                if hasattr(theirs, "cumulative_length_linear"):
                    theirs.cumulative_length_linear.fill_(length)

    def spoil_vacant(self, length: int) -> None:
        """Puts large values where no token is, so that a mask that lets them in is noticed."""
        for layer in self.key_layers:
            layer.values[:, :, length:] = 100

    def _lay_out_mask(self, capacity: int) -> None:
        self._plain = capacity if any(not layer.ring for layer in self.key_layers) else 0
        self._rings = sorted({layer.ring for layer in self.key_layers if layer.ring})
        for layer in self.key_layers:
            before = self._rings[: self._rings.index(layer.ring)] if layer.ring else None
            layer.mask_offset = 0 if before is None else self._plain + sum(before)
        self.room = self._plain or float("inf")

    def mask(self) -> Tensor:
        """The `attention_mask` of a step: the slots in order, then those of each size of ring.

        A ring's tokens are in no order. So its query is said to come after all of its slots, and
        this mask alone tells which of them hold a token.
        """
        starts = self.position.starts[:, None]
        parts = [torch.arange(self._plain, device=starts.device) >= starts]
        for ring in self._rings:
            newest, slots = self.position.index(), torch.arange(ring, device=starts.device)
            parts.append(newest - (newest - slots) % ring >= starts)
        return (torch.cat(parts, 1) if self._rings else parts[0]).long()

    def get_query_offset(self, layer_idx: int = 0) -> Tensor | int:
        layer = self.layers[layer_idx]
        if type(layer) is KeyValueLayer and layer.ring:
            return layer.mask_offset + layer.ring - 1
        return self.position.index()[0]
