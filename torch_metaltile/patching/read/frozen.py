"""Whether a model's Python may be frozen in a recording of its step."""

import sys

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ...generation.media import media_of
from .blocks import Refusal
from .code import author_of, code_of, notice_replaced_code, stock_class, wrappers_of
from .modules import ALL_ARE_CALLED, all_must_be_called, forward_is_its_class, from_hub
from .outside import is_library

# Transformers' loop calls these in every step, and ours does not.
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
# Accelerate's mixed precision wraps a model's forward in code from the first two.
_HARMLESS_WRAPPERS = (
    "accelerate.utils.operations",
    "torch.amp.",
    "torch_metaltile.",
    "transformers.",
)


def _other_author(method: object) -> str | None:
    """Who has replaced or wrapped one of `GenerationMixin`'s methods, if anyone."""
    usual = GenerationMixin.__module__, "transformers.utils."
    return next((a for a in map(author_of, wrappers_of(method)) if not a.startswith(usual)), None)


def require_usual_loop(model: PreTrainedModel, prompt_length: int, most_length: int | None) -> None:
    if all_must_be_called():
        raise Refusal(ALL_ARE_CALLED)
    if author := _other_author(stock_class(type(model))._sample):  # type: ignore[attr-defined]
        raise Refusal(f"it has its own loop, from {author}")
    for name in _LOOP_METHODS:
        author = _other_author(getattr(model, name))
        if author == type(model).__module__ and media_of(model).only_drops:
            author = _other_author(getattr(GenerationMixin, name))
        if not author:
            continue
        # Phi-3's only runs the whole text again when that outgrows its short RoPE.
        switch = getattr(model.config, "original_max_position_embeddings", None)
        if not (switch and author.startswith("transformers.models.phi")):
            raise Refusal(f"it has its own {name}, from {author}")
        if prompt_length <= switch < (most_length or sys.maxsize):
            raise Refusal(f"it may start again with other positions at {switch} tokens")


def _require_nothing_attached(name: str, module: nn.Module) -> None:
    hooks = module._forward_pre_hooks, module._forward_hooks
    for hook in (hook for table in hooks for hook in table.values()):
        for_training = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
        author = author_of(hook)
        if not author.startswith("transformers.") and not (for_training and is_library(author)):
            raise Refusal(f"{name} has a hook, from {author}")
    if module._compiled_call_impl is not None:
        raise Refusal(f"{name} is compiled")
    if "forward" in vars(module) and not forward_is_its_class(module) and not from_hub(module):
        for author in map(author_of, wrappers_of(module.forward)):
            if not author.startswith(_HARMLESS_WRAPPERS):
                raise Refusal(f"{name} has its own forward, from {author}")


def audit(model: nn.Module) -> None:
    """Raises `Refusal` if the model has Python that has to run in every step."""
    notice_replaced_code()
    for name, module in model.named_modules():
        _require_nothing_attached(name or "the model", module)
        if is_library(type(module).__module__) and (refusal := code_of(type(module)).refusal):
            raise Refusal(refusal)
