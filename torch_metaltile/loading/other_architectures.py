"""Hands an ordinary checkpoint of an architecture that `patch` does not know to transformers."""

import torch
from transformers import PreTrainedModel

from ..patching import patch
from .checkpoint import bad
from .folder import Folder
from .mlx_weights import view_of


def load_other(folder: Folder, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
    """Given the tensors, and not the folder, transformers opens no file of its own accord."""
    assert folder.causal_class is not None
    model, found = folder.causal_class.from_pretrained(
        None,
        config=folder.whole_config,
        state_dict={name: view_of(stored) for name, stored in folder.tensors.items()},
        dtype=dtype or "auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise bad(
            folder.path, f"{name} has shape {list(stored)}, but the model needs {list(wanted)}"
        )
    for name in sorted(found["missing_keys"]):
        raise bad(folder.path, f"the tensor {name} is missing")
    for weight in (*model.parameters(), *model.buffers()):
        weight.data = weight.data.to(device, copy=True)  # and so off the mapped file
    model.generation_config, model.load_report = folder.generation_config(), ""
    patch(model)
    return model
