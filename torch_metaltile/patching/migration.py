"""Opens the patched models that were pickled in format 1.

There, a module's `forward` was an object of one of our classes, named in the pickle. Those names
now lead to the stand-in `_Old`, which patches its module in today's way as it is loaded.
"""

import functools
import sys
import weakref
from types import ModuleType
from typing import Any

from torch import nn

from .admit.ledger import Ledger
from .classes import attach

_OLD_NAMES = {
    "attention": ["Attention"],
    "families": ["Family"],
    "feed_forward": ["Experts", "MLP", "MoE"],
    "head": ["Head", "Loss"],
    "hub": ["_ThenOurs"],
    "layer": ["Layer"],
    "norms": ["GatedNorm", "Norm", "TorchNorm"],
    "trial": ["Trial", "Verdict"],
}


class _Old:
    """Stands in for every class in `_OLD_NAMES`, and so takes any arguments and any state."""

    def __new__(cls, *arguments: object) -> "_Old":
        return super().__new__(cls)

    def __init__(self, model: object = None, method: object = None) -> None:
        # Only `_ThenOurs` was pickled as a call: it stood in for one of the model's methods.
        if isinstance(model, nn.Module):
            _convert_when_loaded(model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state.pop("module", None)
        self.state = state
        if module is not None:
            self.module = weakref.ref(module)
            _convert_when_loaded(module)

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Runs the module's forward, for a pickled wrapper that still calls this object."""
        module = self.module()
        return type(module).forward(module, *args, **kwargs)  # type: ignore[union-attr]

    def replicate(self) -> None:
        """Never called. It exists because an old pickle looks this method up."""


def _convert_when_loaded(module: nn.Module) -> None:
    """Has `_convert` fill the still empty module, when pickle calls its `__setstate__`."""
    vars(module)["__setstate__"] = functools.partial(_convert, module)


def _convert(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    fusion = state.get("_metaltile")
    state.pop("_replicate_for_data_parallel", None)
    module.__setstate__({k: v for k, v in state.items() if not isinstance(v, _Old)})
    if fusion is not None:
        # In format 1 all of a model's trials shared the dict `peers`. Keeping the ledger in it
        # gives all the model's modules the same one.
        shared = next(iter(fusion.state["trials"].values())).state["peers"]
        attach(module, shared.setdefault(Ledger, Ledger()), fusion.state.get("may_withhold", True))


def register() -> None:
    for name, classes in _OLD_NAMES.items():
        module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
        vars(module).update(dict.fromkeys(classes, _Old))
