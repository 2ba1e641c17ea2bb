"""`patch` and `unpatch`."""

import warnings

from torch import nn

from .admit.ledger import Ledger, PatchWarning
from .classes import attach, detach
from .read.code import PATCH, code_of
from .report import Report
from .run.route import MAY_BE_OVERWRITTEN


def patch(model: nn.Module, *, fused_loss: bool = True) -> Report:
    """Makes this model's recognised blocks run on the fused ops, and returns a printable report.

    Each fusion is tried against the original at its first use on a device and dtype. In training
    mode, a call with `labels` computes its logits only when they are read, unless `fused_loss` is
    false.
    """
    _require_module("patch", model)
    fresh = Ledger()
    for module in model.modules():
        earlier = vars(module).get(PATCH)
        attach(module, earlier.ledger if earlier else fresh, fused_loss)
    for module in filter(_may_write_in_place, model.modules()):
        for inner in module.modules():
            if PATCH in vars(inner):
                vars(inner)[MAY_BE_OVERWRITTEN] = True
    patches = [patch for module in model.modules() if (patch := vars(module).get(PATCH))]
    if not any(patch.routes for patch in patches):
        rest = "only `generate` is faster, by replay" if patches else "it runs as before"
        message = f"patch found nothing to fuse in this {type(model).__name__}; {rest}"
        warnings.warn(f"torch_metaltile: {message}", PatchWarning, stacklevel=2)
    return Report(model)


def unpatch(model: nn.Module) -> None:
    """Gives every module its original class back."""
    _require_module("unpatch", model)
    for module in model.modules():
        detach(module)


def _may_write_in_place(module: nn.Module) -> bool:
    """Transformers' own models train in float32 too, where a norm's input must be left as it is."""
    code = code_of(type(module))
    return code.writes and not code.stock.__module__.startswith(
        ("transformers.", "torch.", "peft.")
    )


def _require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, but is {type(model).__name__}")
