"""Checks that a fusion may skip a module's call: no hook, adapter or foreign code would be lost."""

import sys
import weakref
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from ...nn import PackedWeight
from .blocks import Refusal
from .code import Code, author_of, code_of

# The report's reason when `all_must_be_called`.
ALL_ARE_CALLED = "there is a hook on all modules, or a function mode is on"
_RECORDERS = "transformers.utils.output_capturing"
_HARMLESS_MODES = ("torch.utils._device", "torch_metaltile.replay.recorder")
LORA = "peft.tuners.lora.layer"
# The modules that had a hook at their last forward call with gradients.
_hooked_in_training: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def all_must_be_called() -> bool:
    """Whether `torch.func`, `jit.trace`, a function mode or a global hook has to see every call."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or (not is_dynamo_compiling() and torch._C._len_torch_function_stack() and _in_a_mode())
    )


def _in_a_mode() -> bool:
    """A function mode may change what torch's functions do, unless it sets a device or is ours."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ not in _HARMLESS_MODES for mode in modes)


def own_code(module: nn.Module, name: str) -> Code:
    """The code of a module whose class's forward is being called, if that may be skipped."""
    code = code_of(type(module))
    if code.refusal is not None:
        raise Refusal(code.refusal)
    for method in code.methods:
        if method in module.__dict__:
            raise Refusal(f"{name} has its own {method}")
    return code


def bypass(parent: nn.Module, name: str, origin: str | None) -> tuple[nn.Module, Code]:
    """A submodule that may go uncalled, from under its LoRA adapters while those add nothing.

    Its class must be from the Python module `origin`, if that is given.
    """
    module = parent._modules.get(name)
    if module is None or name in parent.__dict__:
        raise Refusal(f"{name} is no submodule")
    state, source = module.__dict__, type(module).__module__
    adapted = source == LORA and type(module).__name__ in ("Linear", "ParamWrapper")
    # `merged` must be set and `disable_adapters` not, or the reverse. With both set, PEFT unmerges
    # the adapter at the next call.
    if adapted and module.merged == module.disable_adapters:
        raise Refusal(f"{name} has a LoRA adapter that is not merged")
    if source != origin and origin is not None and not adapted:
        raise unexpected(module, name)
    if not is_bare(state) or (torch.is_grad_enabled() and _may_have_had_hook(module)):
        _require_harmless(module, name)
    code = own_code(module, name)
    if not adapted:
        return module, code
    try:
        return bypass(module, "base_layer", origin)
    except Refusal as refusal:
        raise Refusal(refusal.args[0].replace("base_layer", name)) from None


def is_bare(state: Mapping[str, object]) -> bool:
    """Whether the module with this `__dict__` has no hook, and no forward of its own."""
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


def has_hook(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(module._forward_hooks) and not _only_idle_recorders(module)


def _may_have_had_hook(module: nn.Module) -> bool:
    return not is_dynamo_compiling() and module in _hooked_in_training


def _had_hook(module: nn.Module) -> bool:
    """A checkpointed layer must run again as it ran first, though the hook has gone or is idle."""
    found = has_hook(module)
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return found
    if torch._C._current_graph_task_id() != -1:
        return found or module in _hooked_in_training
    (_hooked_in_training.add if found else _hooked_in_training.discard)(module)
    return found


def _require_harmless(module: nn.Module, name: str) -> None:
    if _had_hook(module):
        raise Refusal(f"{name} has a hook")
    if "forward" in module.__dict__ and not forward_is_its_class(module) and not from_hub(module):
        raise Refusal(f"{name} has its own forward, from {author_of(module.forward)}")


def unexpected(module: nn.Module, name: str) -> Refusal:
    return Refusal(f"{name} is a {type(module).__name__} from {type(module).__module__}")


def parameter(module: nn.Module, name: str, own_name: str = "weight") -> Tensor:
    """The module's parameter, dense or a `PackedWeight`. Raises `Refusal` for any other kind."""
    value = module._parameters.get(own_name)
    if value is None:
        raise Refusal(f"the {own_name} of {name} is not one of its parameters")
    if type(value) is PackedWeight:
        return value
    # While FSDP or `functional_call` is at work, a parameter may be a mere tensor.
    if type(value) is not nn.Parameter and type(value) is not Tensor:
        raise Refusal(f"the {own_name} of {name} is a {type(value).__name__}")
    if value.layout is not torch.strided:
        raise Refusal(f"the {own_name} of {name} is sparse")
    return value


def forward_is_its_class(module: nn.Module) -> bool:
    """Whether `module.forward` is just its class's method, bound to it.

    Accelerate undoes a wrapper by setting that bound method on the instance.
    """
    forward = module.forward
    if type(forward) is not MethodType or forward.__self__ is not module:
        return False
    stock: type[nn.Module] = code_of(type(module)).stock
    return forward.__func__ is type(module).forward or forward.__func__ is stock.forward


def from_hub(module: nn.Module) -> bool:
    """Whether the forward is a kernel from the Hub, which computes what the class's does."""
    return "_kernel_repo" in module.__dict__ and type(module.forward) is MethodType


def _only_idle_recorders(module: nn.Module) -> bool:
    """Whether all forward hooks are transformers' output recorders, and those are not recording.

    Transformers leaves them behind after one call with `output_hidden_states`.
    """
    if torch.compiler.is_compiling() or any(
        getattr(hook, "__module__", None) != _RECORDERS for hook in module._forward_hooks.values()
    ):
        return False
    return not any(is_recording(_recorded_by(hook)) for hook in module._forward_hooks.values())


def _recorded_by(hook: Any) -> str | None:
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    return cells["key"].cell_contents if "key" in cells else None


def is_recording(key: str | None = None) -> bool:
    """Whether this call of a transformers model collects that output, or without a key any."""
    collector = getattr(sys.modules[_RECORDERS], "_active_collector", None)
    if collector is None:
        return True
    return key in (collector.get() or ()) if key else bool(collector.get())
