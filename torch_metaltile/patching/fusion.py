"""What stands in for a module's forward, and the checks for when it may."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from . import specimens
from .families import Family
from .hub import has_hub_kernel
from .trial import Setting, Trial, setting_of

Arguments = dict[str, Any]
Rivals = dict[str, Callable[[], object]]

# The most that the matrix-vector kernels take in one launch.
DECODE_TOKENS = 8


class Fusion:
    """A module's `forward`, set on that instance alone.

    A subclass says when it `applies`, what it computes (`fused`), and how to build and call the
    specimen on which each of its `routes` is tried.
    """

    routes: ClassVar[dict[str, str]]

    def __init__(self, module: nn.Module, cls: Any, family: Family) -> None:
        # A cycle would keep the weights of a deleted model until the next collection.
        self.module: Callable[[], Any] = weakref.ref(module)
        self.cls = cls
        self.family = family
        self.names = tuple(
            name
            for name, parameter in inspect.signature(cls.forward).parameters.items()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        )[1:]
        self.active = True
        self.hub_forward: Any = None
        self.trials: dict[str, Trial] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if self.active and len(args) <= len(self.names) and not _all_step_aside():
            given = dict(kwargs)
            for index, value in enumerate(args):
                given[self.names[index]] = value
            result = self.call(module, given)
            if result is not None:
                return result
        return self.cls.forward(module, *args, **kwargs)

    def call(self, module: Any, given: Arguments) -> Any:
        """The result, or None to leave this call to the original."""
        x = given.pop(self.names[0], None)
        if (
            type(x) is Tensor
            and self.applies(module, x, given)
            and self.trials["general"].passed(self.setting(module, x))
        ):
            return self.fused(module, x, given)
        return None

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        return True

    def setting(self, module: Any, x: Tensor) -> Setting:
        return setting_of(x, x.dtype)

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Any:
        raise NotImplementedError

    def variant(self, module: Any) -> str:
        """Modules of one class and variant share their trials."""
        return ""

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        """The arguments that build a specimen: a small module like this one."""
        raise NotImplementedError

    @classmethod
    def specimen(cls, original: Any, blueprint: tuple[Any, ...]) -> nn.Module:
        return original(*blueprint)

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        """The first argument of a call, and the others."""
        raise NotImplementedError

    def theirs(self, module: Any, x: Tensor, given: Arguments, route: str) -> Any:
        return self.cls.forward(module, x, **given)

    def ours(self, module: Any, x: Tensor, given: Arguments, route: str) -> Any:
        return self.fused(module, x, given)

    def rivals(self, module: Any, draw: specimens.Draw, route: str) -> Rivals:
        """A decode route on the real weights, as "ours" and through "torch"."""
        raise NotImplementedError

    def replicate(self) -> nn.Module:
        """A replica for `nn.DataParallel` runs the original: this object knows one module only."""
        replica = nn.Module._replicate_for_data_parallel(self.module())
        self.remove_from(replica)
        vars(replica).pop("forward", None)
        return replica

    def add_to(self, module: nn.Module) -> None:
        self.hub_forward = vars(module).get("forward")
        vars(module).update(
            forward=self, _metaltile=self, _replicate_for_data_parallel=self.replicate
        )

    def remove_from(self, module: nn.Module) -> None:
        attributes = vars(module)
        del attributes["_metaltile"], attributes["_replicate_for_data_parallel"]
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.hub_forward is not None:
                attributes["forward"] = self.hub_forward

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.cls.forward.__get__(self.module()))

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return inspect.unwrap(self.cls.forward).__code__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=weakref.ref(state["module"]))


def _all_step_aside() -> bool:
    """Under `torch.func`'s transforms, and while every module is hooked."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def hooked(module: Any) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(module._forward_hooks) and not _only_idle_recorders(module)


def _only_idle_recorders(module: nn.Module) -> bool:
    """Transformers leaves its recording hooks behind after one `output_hidden_states`."""
    recorders = "transformers.utils.output_capturing"
    if torch.compiler.is_compiling() or any(
        getattr(hook, "__module__", None) != recorders for hook in module._forward_hooks.values()
    ):
        return False
    from transformers.utils import output_capturing

    collector = getattr(output_capturing, "_active_collector", None)
    return collector is not None and not collector.get()


def bare(module: Any, kind: type) -> bool:
    """Whether a fusion of this kind is all that a call of the module would run."""
    return type(module.forward) is kind and not hooked(module)


def untouched(module: Any) -> bool:
    """Whether its class's forward is all that a call of the module would run."""
    return ("forward" not in module.__dict__ or has_hub_kernel(module)) and not hooked(module)


def plain(module: Any, name: str = "weight") -> Any:
    """That parameter; None if it is sharded, quantised, sparse, parametrised or missing."""
    parameter = module._parameters.get(name)
    # While FSDP or `functional_call` is at work, a parameter may be a mere tensor.
    ordinary = type(parameter) is nn.Parameter or type(parameter) is Tensor
    return parameter if ordinary and parameter.layout is torch.strided else None


def matrix(module: Any, dtype: torch.dtype) -> Any:
    """The weight of a linear layer that may be bypassed, or None."""
    if type(module) is not nn.Linear or not untouched(module):
        return None
    weight = plain(module)
    if weight is None or weight.dtype != dtype or "bias" not in module._parameters:
        return None
    return weight


def is_prompt(x: Tensor) -> bool:
    return x.numel() > DECODE_TOKENS * x.shape[-1]


def decode_setting(module: Any, x: Tensor, setting: Setting) -> Setting | None:
    """None unless our linear ops are for this call. For a few tokens it has their count."""
    device, dtype, weight_dtype, autocast, grad, _ = setting
    if grad or autocast is not None or x.numel() == 0:
        return None
    if is_prompt(x):
        # On many CPUs they take a 16-bit prompt several times as fast as torch does.
        return setting if x.is_cpu and dtype.itemsize == 2 and not module.training else None
    # A compiler's count may be a symbol.
    tokens = 1 if torch.compiler.is_compiling() else x.numel() // x.shape[-1]
    return device, dtype, weight_dtype, None, False, tokens
