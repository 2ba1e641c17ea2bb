"""Notices any change to a model between two calls. csrc/python/snapshot.h says what counts."""

import weakref

from .._native import extension

# Attributes that no step reads.
_SKIPPED = frozenset(("_metaltile", "generation_config"))


class Snapshot:
    """The state of all that `root` leads to. It keeps none of that alive."""

    def __init__(self, root: object) -> None:
        self._bytes, self._references = extension.snapshot(root, _SKIPPED)

    def is_still(self, later: "Snapshot") -> bool:
        return self._bytes == later._bytes and None not in map(
            weakref.ref.__call__, self._references
        )
