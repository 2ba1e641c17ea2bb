"""Reads a checkpoint's weights one at a time, packs those that should be, and counts the cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..ops.packed_format import Packed
from .arrange import concatenate
from .checkpoint import Recipe, Stored, Weight
from .layouts import is_convolution, is_router
from .packing import pack, why_not_packable

Progress = Callable[[int, int], object]
# The most weights of a dense tensor that are converted, or on the device, at once.
_SLICE = 1 << 24
_MOST_NAMED = 3


def _a_few(names: Collection[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join([*names][:_MOST_NAMED]) + f" and {more} more" * (more > 0)


@dataclass
class Reading:
    dtype: torch.dtype
    device: torch.device
    bits: int | None
    group_size: int
    # The dtype of a dense tensor, by its name.
    dtype_of: Callable[[str], torch.dtype]
    # For each reason, the matrices that `bits` did not pack.
    _dense: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    # For each widened format, its tensors, weights, and bytes in the file and in memory.
    _widened: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    # For each matrix that lost its format when it was joined or reordered, bytes before and after.
    _regrouped: dict[str, tuple[int, int]] = field(default_factory=dict)

    def weights(
        self, recipes: Mapping[str, Recipe], progress: Progress | None
    ) -> Iterator[tuple[str, Weight]]:
        done, total = 0, sum(recipe.nbytes for recipe in recipes.values())
        # The largest first, so that their temporaries are gone before memory is full.
        for name, recipe in sorted(recipes.items(), key=lambda item: -item[1].nbytes):
            yield name, self._own(name, self._combined(name, recipe))
            done += recipe.nbytes
            if progress:
                progress(done, total)

    def _held(self, weight: Weight) -> int:
        return weight.nbytes if isinstance(weight, Packed) else weight.numel() * self.dtype.itemsize

    def _combined(self, name: str, recipe: Recipe) -> Weight:
        parts = [self._read(name, part) for part in recipe.parts]
        weight = recipe.combine(*parts)
        if (after := self._held(weight)) > (before := sum(map(self._held, parts))):
            self._regrouped[name.removesuffix(".weight")] = before, after
        return weight

    def _own(self, name: str, weight: Weight) -> Weight:
        """A model must not change, or crash, when its file is written over."""
        if isinstance(weight, Packed):
            return weight
        return weight.to(
            self.device, self.dtype_of(name), copy=True, memory_format=torch.contiguous_format
        )

    def _read(self, name: str, stored: Stored) -> Weight:
        weight = stored.read()
        is_matrix = (
            len(weight.shape) > 1 and not is_convolution(name) and not name.endswith("_bias")
        )
        if (
            isinstance(weight, Tensor)
            and self.bits
            and is_matrix
            and stored.widened_from != "mxfp8"
        ):
            weight = self._packed(name.removesuffix(".weight"), weight, self.bits)
        if stored.widened_from:
            count = math.prod(stored.shape)
            held = self._held(weight)
            sizes = {"tensors": 1, "weights": count, "file": stored.nbytes, "memory": held}
            self._widened[stored.widened_from].update(sizes)
        return weight

    def _packed(self, name: str, weight: Tensor, bits: int) -> Weight:
        if is_router(name):
            return weight
        pieces: list[Weight] = []
        for rows in weight.flatten(0, -2).split(max(1, _SLICE // weight.shape[-1])):
            rows = rows.to(self.device, self.dtype)
            if reason := why_not_packable(rows, self.group_size):
                self._dense[reason][name] = None
                return weight
            pieces.append(pack(rows, bits, self.group_size))
        return concatenate(pieces, weight.shape)

    def notes(self) -> list[str]:
        """What takes more memory than the user would expect."""
        notes = [
            f"{sizes['tensors']} tensors of {kind} have no kernel of their own, and are widened "
            f"from {8 * sizes['file'] / sizes['weights']:.2f} to "
            f"{8 * sizes['memory'] / sizes['weights']:.2f} bits a weight: "
            f"{sizes['file'] / 2**20:,.1f} MiB in the file, {sizes['memory'] / 2**20:,.1f} MiB here"
            for kind, sizes in self._widened.items()
        ]
        if self._regrouped:
            before, after = (sum(sizes) for sizes in zip(*self._regrouped.values(), strict=True))
            notes.append(
                f"{_a_few(self._regrouped)}: each is widened, since it joins two formats or its "
                f"groups cross heads that are reordered: from {before / 2**20:,.1f} MiB to "
                f"{after / 2**20:,.1f} MiB, or {after / before:.2f} times"
            )
        for reason, names in self._dense.items():
            notes.append(
                f"a matrix stays dense if {reason}. That holds for {len(names)}: {_a_few(names)}"
            )
        return notes
