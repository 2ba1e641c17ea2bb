"""Whether a replayed step may take attention's length, padding and window from its cache.

The code that makes a model's masks is not traced, so it must be transformers' own, and plain.
"""

from torch import nn
from transformers import PreTrainedModel

from ..read.code import PATCH, code_of
from .route import MixerRoute

_USUAL = {
    "attention_mask",
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_recurrent_attention_mask",
}


def _has_usual_masks(module: nn.Module) -> bool:
    code = code_of(type(module))
    if code.architecture is not None or isinstance(module, nn.ModuleList):
        return True
    if not code.stock.__module__.startswith("transformers.") or code.function is None:
        return False
    words = code.names.union(code.function.__code__.co_consts)
    return _USUAL.issuperset(
        w for w in words if isinstance(w, str) and w.isidentifier() and "mask" in w
    )


def _is_ours(module: nn.Module) -> bool | None:
    """None for a module in which no tokens are mixed."""
    patch = vars(module).get(PATCH)
    if patch and patch.routes and isinstance(patch.routes[0], MixerRoute):
        return True
    found = {_is_ours(child) for child in module.children()} - {None}
    if not found:
        return False if isinstance(module, nn.Conv1d) else None
    return found == {True} and _has_usual_masks(module)


def is_known(model: PreTrainedModel) -> bool:
    decoder = model.get_decoder()
    # Between them is the model that adds a vision tower, if there is one.
    outer = model, *(child for child in model.children() if decoder in child.children())
    return all(map(_has_usual_masks, outer)) and bool(_is_ours(decoder))
