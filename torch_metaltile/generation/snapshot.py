"""Notices any change to a model between two calls. csrc/python/snapshot.h says what counts."""

import weakref

from torch import nn

from .._native import extension
from .media import media_of

# Attributes that no step reads.
_SKIPPED = frozenset(("_metaltile", "generation_config"))


class Snapshot:
    """The state of all that the model and the others lead to. It keeps none of that alive."""

    def __init__(self, model: nn.Module, *others: object) -> None:
        skipped = _SKIPPED | media_of(model).attributes
        self._bytes, self._references = extension.snapshot([model, *others], skipped)

    def is_still(self, later: "Snapshot") -> bool:
        return self._bytes == later._bytes and None not in map(
            weakref.ref.__call__, self._references
        )
