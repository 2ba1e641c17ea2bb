"""Deferred logits under torch.compile, whose graphs cannot return a tensor without values.

The graph returns a `Placeholder` with what is needed to compute them, and the output turns it into
`Logits` when they are read.
"""

from typing import NoReturn

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ..tracing import guarded_result
from .logits import Recipe, Unavailable, deferred

_BY_NAME = "under torch.compile that must be by name or index, as `output.logits`"


class Placeholder:
    """Using it as a tensor raises, since an autograd function would silently drop its gradient."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.resolved: Tensor | None = None
        # Accelerate reads `dtype`, and calls `float`, on every output.
        self.dtype = recipe.dtype

    def float(self) -> "Placeholder":
        return Placeholder(self.recipe.then(torch.float32))

    def tensor(self) -> Tensor:
        if self.resolved is None and torch.compiler.is_compiling():
            self.resolved = self.recipe.logits()
        elif self.resolved is None:
            # Whichever mode they are first read in, they have a gradient if the loss has one.
            tracked = self.recipe.hidden.requires_grad
            with torch.inference_mode(False), torch.set_grad_enabled(tracked):
                self.resolved = logits = deferred(self.recipe)
                logits.tap.possible = False
                if self.recipe.dtype != logits.dtype:
                    self.resolved = logits.to(self.recipe.dtype)
        return self.resolved

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise Unavailable(_BY_NAME)

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise Unavailable(_BY_NAME)

    def __getattr__(self, name: str) -> object:
        if not name.startswith("_") and hasattr(Tensor, name):
            self.refuse()
        raise AttributeError(name)

    __getitem__ = __len__ = __eq__ = __ne__ = __neg__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = refuse
    __hash__ = object.__hash__


def _resolved(value: object) -> object:
    return value.tensor() if type(value) is Placeholder else value


_classes: dict[type, type[ModelOutput]] = {}


def _resolving(base: type[ModelOutput]) -> type[ModelOutput]:
    members = {
        "__module__": __name__,
        # Setting an attribute of a ModelOutput sets the item too, which is all that this needs.
        "logits": property(lambda self: _resolved(self.get("logits")), lambda self, value: None),
        "__getitem__": lambda self, key: _resolved(base.__getitem__(self, key)),
    }
    if base not in _classes:
        _classes[base] = type(base.__name__, (base,), members)
    return _classes[base]


def resolving(output: ModelOutput, logits: Placeholder) -> ModelOutput:
    """With those in the place of its logits, which the compiler then need not compute."""
    result = guarded_result(_resolving, type(output))()
    # One by one, since the constructor may read the logits.
    for name, value in output.items():
        result[name] = logits if name == "logits" else value
    return result
