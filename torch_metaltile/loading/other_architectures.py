"""Hands an ordinary checkpoint of an architecture that has no layout here to transformers."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel

from ..patching import patch
from .checkpoint import bad, blaming
from .folder import Folder
from .mlx_weights import view_of

# Tensors that a language model does without: towers for images and sound, layers that draft further
# tokens, an encoder's pooling, and buffers that older checkpoints hold.
_SPARE = re.compile(
    r"(^|[._])(vision|visual|image|audio|multi_modal|mtp|pooler|seq_relationship)[._]"
    r"|\.(inv_freq|masked_bias|causal_mask|(attn|attention)\.bias)$"
)


def _is_spare(folder: Folder, name: str) -> bool:
    layers = getattr(folder.config, "num_hidden_layers", 0)
    drafts = range(layers, layers + (getattr(folder.config, "num_nextn_predict_layers", 0) or 0))
    layer = re.search(r"\.layers\.(\d+)\.", name)
    return bool(_SPARE.search(name) or (layer and int(layer[1]) in drafts))


def _built(folder: Folder, tensors: dict[str, torch.Tensor], **options: Any) -> Any:
    """Given the tensors, and not the folder, transformers opens no file of its own accord."""
    assert folder.causal_class is not None
    return folder.causal_class.from_pretrained(
        None, config=folder.whole_config, state_dict=tensors, use_kernels=False, **options
    )


def _require_fit(folder: Folder) -> None:
    """Only transformers knows how it renames and stacks tensors, so it loads their shapes alone."""
    shapes = {name: view_of(stored).to("meta") for name, stored in folder.tensors.items()}
    with blaming(folder.path, "its tensors do not fit its config"):
        _, found = _built(
            folder,
            shapes,
            device_map="meta",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise bad(
            folder.path, f"{name} has shape {list(stored)}, but the model needs {list(wanted)}"
        )
    for name in sorted(found["missing_keys"]):
        raise bad(folder.path, f"the tensor {name} is missing")
    for name in sorted(found["unexpected_keys"]):
        if not _is_spare(folder, name):
            raise bad(folder.path, f"the model has no place for the tensor {name}")


def load_other(folder: Folder, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
    _require_fit(folder)
    tensors = {name: view_of(stored) for name, stored in folder.tensors.items()}
    model = _built(folder, tensors, dtype=dtype or "auto")
    for weight in (*model.parameters(), *model.buffers()):
        weight.data = weight.data.to(device, copy=True)  # and so off the mapped file
    model.generation_config, model.load_report = folder.generation_config(), ""
    patch(model)
    return model
