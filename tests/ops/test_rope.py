"""RoPE's forms, against the models that have them."""

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.glm4 import modeling_glm4
from transformers.models.gpt_oss import modeling_gpt_oss

import torch_metaltile as mt

from ..helpers import assert_same_bits, kernels_of
from .test_layer_ops import agree


def heads(width=32):
    return torch.randn(2, 4, 5, width), torch.randn(2, 2, 5, width)


@pytest.mark.parametrize(
    ("model", "given", "taken", "forms"),
    [
        (modeling_glm4, 16, 8, {"interleaved": True, "half_tables": True}),
        (modeling_gpt_oss, 16, 16, {"half_tables": True}),
        (modeling_cohere, 32, 32, {"interleaved": True}),
    ],
    ids=["glm4", "gpt_oss", "cohere"],
)
def test_a_models_rotation_is_one_launch(model, given, taken, forms, device):
    tensors = *heads(), *torch.randn(2, 1, 5, given)
    q, k, cos, sin = (t.to(device) for t in tensors)
    arguments = q, k, cos[..., :taken], sin[..., :taken]
    assert len(kernels_of(lambda: mt.rope(*arguments, **forms))) == 1
    expected = model.apply_rotary_pos_emb(*tensors)
    torch.testing.assert_close(mt.rope(*arguments, **forms), expected, check_device=False)


@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_without_a_batch_and_norms_without_weights(interleaved, device):
    tensors = [*heads(), *torch.randn(2, 5, 8)]
    agree("rope", tensors, device, interleaved=interleaved, half_tables=True)
    q, k, cos, sin = (t.to(device).requires_grad_() for t in tensors)
    results = []
    for weight in (None, torch.ones(32, device=device)):
        y = mt.qk_norm_rope(q, k, weight, weight, cos, sin, interleaved=interleaved)
        results.append([*y, *torch.autograd.grad([t.sin().sum() for t in y], (q, k, cos, sin))])
    torch.testing.assert_close(*results)


def test_float32_tables_give_16_bit_results_in_one_launch(device):
    q, k = (t.to(device, torch.bfloat16) for t in heads())
    cos, sin = torch.randn(2, 5, 32).to(device)
    assert len(kernels_of(lambda: mt.rope(q, k, cos, sin, out_dtype=q.dtype))) == 1
    wide = mt.rope(q, k, cos, sin)
    for got, expected in zip(mt.rope(q, k, cos, sin, out_dtype=q.dtype), wide, strict=True):
        assert_same_bits(got, expected.bfloat16())
