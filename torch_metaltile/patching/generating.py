"""The methods that the patched class of a model with `generate` overrides."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from .read.code import PATCH
from .read.kept import keeping_readings

# Transformers' other loops.
_NOT_REPLAYED = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}


def has_loop(cls: type) -> bool:
    """Whether the class has transformers' `generate`. A wrapper, such as PEFT's, has not."""
    return hasattr(cls, "generate") and hasattr(cls, "_sample")


def overrides(base: Any) -> dict[str, Callable[..., object]]:
    """Each looks up the method of `base` when it is called, in case that has been replaced."""
    from .run.generate import sample  # it imports transformers, as `base` has done

    signature = inspect.signature(base.generate)

    def generate(self: nn.Module, *args: object, **kwargs: object) -> object:
        arguments = signature.bind_partial(self, *args).arguments | kwargs
        if arguments.get("custom_generate"):
            _note(self, "it is given custom_generate")
        with keeping_readings(self, arguments):
            return base.generate(self, *args, **kwargs)

    def _sample(self: nn.Module, *args: Any, **kwargs: Any) -> object:
        if patch := vars(self).get(PATCH):
            return sample(patch, self, *args, **kwargs)
        return base._sample(self, *args, **kwargs)

    def noting(name: str) -> Callable[..., object]:
        def loop(self: nn.Module, *args: object, **kwargs: object) -> object:
            _note(self, f"it does {_NOT_REPLAYED[name]}")
            return getattr(base, name)(self, *args, **kwargs)

        return loop

    methods = {"generate": generate, "_sample": _sample} | {n: noting(n) for n in _NOT_REPLAYED}
    return {name: functools.wraps(getattr(base, name))(ours) for name, ours in methods.items()}


def _note(model: nn.Module, reason: str) -> None:
    if patch := vars(model).get(PATCH):
        patch.ledger.note_generation(f"NOT in use: {reason}")
