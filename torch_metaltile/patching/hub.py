"""Living beside the Hub's kernels, which transformers sets anew at each `train` and `eval`.

Doing so replaces or deletes the `forward` of every module that could have one. Turning them off
would also take them from the blocks that are not fused here, such as linear attention.
"""

import weakref
from types import MethodType
from typing import Any

from torch import nn

_SETTERS = ("set_use_kernels", "reset_kernels")


def has_hub_kernel(module: Any) -> bool:
    """Such a forward computes what its class's does, so it may be replaced or bypassed."""
    return "_kernel_repo" in module.__dict__ and type(module.forward) is MethodType


class _ThenOurs:
    """One of the model's methods, after which the fusions are put back."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model: Any = weakref.ref(model)
        self.name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model()
        result = getattr(type(model), self.name)(model, *args, **kwargs)
        for module in model.modules():
            attributes = vars(module)
            fusion = attributes.get("_metaltile")
            if fusion and ("forward" not in attributes or has_hub_kernel(module)):
                fusion.add_to(module)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return _ThenOurs, (self.model(), self.name)


def keep_fusions(model: nn.Module) -> None:
    for name in _SETTERS:
        if hasattr(type(model), name):
            vars(model).setdefault(name, _ThenOurs(model, name))


def release(model: nn.Module) -> None:
    for name in _SETTERS:
        if isinstance(vars(model).get(name), _ThenOurs):
            del vars(model)[name]
