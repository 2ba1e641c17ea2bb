"""Finds the blocks that are recognised, and sets their forwards."""

import re
from typing import Any

from torch import nn

from . import hub
from .families import TORCH, Family, family_and_role
from .fusion import Fusion
from .norms import GatedNorm, Norm, TorchNorm
from .report import Report
from .trial import Trial

# What a user would expect to be fused, and so should hear about if it is not.
_NOTABLE = re.compile(r"RMSNorm|MLP$|Attention$|DeltaNet$|Experts$|MoeBlock$|DecoderLayer$|LM$")


def patch(model: nn.Module, *, fused_loss: bool = True) -> Report:
    """Makes this model's recognised blocks run on the fused ops, and returns a printable report.

    Each replacement is tried against the original at its first use on a device and dtype. In
    training mode, a call with `labels` returns no logits unless `fused_loss` is false.
    """
    _require_module("patch", model)
    report = install(model, {})
    for module in model.modules():
        if report.trials:
            hub.keep_fusions(module)
        fusion: Any = vars(module).get("_metaltile")
        if hasattr(fusion, "may_withhold"):
            fusion.may_withhold = fused_loss
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every module its original forward back."""
    _require_module("unpatch", model)
    for module in model.modules():
        hub.release(module)
        if fusion := vars(module).get("_metaltile"):
            # A wrapper that was put around it since will go on calling it.
            fusion.active = False
            fusion.remove_from(module)


def _require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, but is {type(model).__name__}")


def install(model: nn.Module, trials: dict[Any, Trial]) -> Report:
    report = Report()
    heads: dict[nn.Module | None, Family] = {}
    for module in model.modules():
        cls = _class_of(module)
        if known := family_and_role(cls):
            heads[module._modules.get("lm_head")] = known[0]
        fusion = vars(module).get("_metaltile")
        if fusion is None:
            fusion = _fuse(module, cls, heads.get(module), trials)
        if isinstance(fusion, Fusion):
            report.trials.update(fusion.trials.values())
        elif fusion:
            report.left[cls.__name__, fusion] += 1
    return report


def _class_of(module: nn.Module) -> type:
    """FSDP2 derives a class from its mixin and the module's own, and leaves `forward` alone."""
    cls = type(module)
    mixin = cls.__bases__[0]
    if mixin.__name__ == "FSDPModule" and mixin.__module__.startswith("torch.distributed."):
        return cls.__bases__[-1]
    return cls


def _kind_of(cls: type, head_of: Family | None) -> tuple[Any, Family] | None:
    if cls is nn.RMSNorm:
        return TorchNorm, TORCH
    known = (head_of, "head") if head_of and cls is nn.Linear else family_and_role(cls)
    if known is None:
        return None
    # These import transformers, which a model of one of its classes has done already.
    from . import attention, feed_forward, head, layer

    kind = {
        "RMSNorm": Norm,
        "RMSNormGated": GatedNorm,
        "MLP": feed_forward.MLP,
        "Experts": feed_forward.Experts,
        "SparseMoeBlock": feed_forward.MoE,
        "Attention": attention.Attention,
        "DecoderLayer": layer.Layer,
        "head": head.Head,
        "ForCausalLM": head.Loss,
    }.get(known[1])
    return (kind, known[0]) if kind else None


def _fuse(
    module: nn.Module, cls: type, head_of: Family | None, trials: dict[Any, Trial]
) -> Fusion | str | None:
    """The module's new forward, or why it has none if that is worth reporting."""
    try:
        found = _kind_of(cls, head_of)
        if found is None:
            notable = _NOTABLE.search(cls.__name__)
            return f"since this class from {cls.__module__} is not known" if notable else None
        if "forward" in vars(module) and not hub.has_hub_kernel(module):
            return "since its forward is already replaced"
        kind, family = found
        fusion = kind(module, cls, family)
        variant = fusion.variant(module)
        for route in kind.routes:
            key = cls, variant, route
            if key not in trials:
                blueprint = fusion.blueprint(module)
                trials[key] = Trial(kind, cls, family, variant, blueprint, route, trials)
            fusion.trials[route] = trials[key]
    except (AttributeError, ImportError, StopIteration, TypeError) as error:
        return f"since it is not built as expected ({type(error).__name__}: {error})"
    fusion.add_to(module)
    return fusion
