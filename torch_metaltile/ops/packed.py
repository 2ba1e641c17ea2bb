"""Quantised weights.

`linear`, `multi_linear`, `gated_linear`, `moe_gate_up`, `moe_down`, `embedding_gather`,
`linear_cross_entropy` and `linear_log_probs` take a `Packed` in place of a weight, and then call
these ops, which take its fields. Activations are never quantised, and a packed weight has no
gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ops
from .embedding import embedding_gather_reference
from .linear import Activation, gated_linear_reference, linear_reference, multi_linear_reference
from .loss import Reduction, linear_cross_entropy_reference, linear_log_probs_reference
from .moe import moe_down_reference, moe_gate_up_reference
from .packed_format import Kind, Packed, unpack_reference

__all__ = [
    "packed_embedding_gather",
    "packed_gated_linear",
    "packed_linear",
    "packed_linear_cross_entropy",
    "packed_linear_log_probs",
    "packed_moe_down",
    "packed_moe_gate_up",
    "packed_multi_linear",
    "packed_to_dense",
    "unpack",
]

Tensors = Sequence[Tensor]


def unpack(packed: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights that a `Packed` stands for, computed in float32 and rounded once.

    Its tensors may be views, such as some rows of a matrix or some experts of a stack.
    """
    return ops().packed_to_dense(*packed, dtype=dtype)


def packed_to_dense(
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`unpack`, of a matrix or a stack of them."""
    return ops().packed_to_dense(codes, scales, offsets, bits, kind, factor, dtype=dtype)


def packed_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear` with a packed weight, in one launch for up to 32 tokens.

    The width is a multiple of 32. More tokens, and the gradient of `x`, go through torch's matrix
    product, for which a slice of the weight is unpacked at a time: 2^26 weights on a GPU and 2^20
    on a CPU, or else 128 rows or columns. Only the packed tensors are saved for the backward pass.

    Matrix tiles take the tokens that they take in `linear`, except for codes of under 4 bits and
    for 4-bit integers in groups of 16.
    """
    return ops().packed_linear(x, codes, scales, offsets, bits, kind, factor, bias, residual)


def packed_multi_linear(
    x: Tensor,
    codes: Tensors,
    scales: Tensors,
    offsets: Tensors | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factors: Tensors | None = None,
    biases: Tensors | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> list[Tensor]:
    """`multi_linear` with 1 to 3 packed matrices that share a group size and a dtype of scales.

    Given matrices of several formats, `multi_linear` makes one call for each format.
    """
    return ops().packed_multi_linear(
        x,
        codes,
        scales,
        offsets,
        bits,
        kind,
        factors,
        biases,
        norm_weight,
        eps,
        weight_offset=weight_offset,
    )


def packed_gated_linear(
    x: Tensor,
    codes: Tensors,
    scales: Tensors,
    offsets: Tensors | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factors: Tensors | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """`gated_linear` with a packed gate and then up, of one group size and dtype of scales.

    Given two formats, `gated_linear` computes the products and the activation apart.
    """
    return ops().packed_gated_linear(
        x,
        codes,
        scales,
        offsets,
        bits,
        kind,
        factors,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        alpha=alpha,
        limit=limit,
    )


def packed_moe_gate_up(
    x: Tensor,
    ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """`moe_gate_up` with packed experts.

    When a gradient is wanted, the host reads `ids`, and each chosen expert is unpacked for one
    product with all of its tokens, and again in the backward pass.
    """
    return ops().packed_moe_gate_up(
        x,
        ids,
        codes,
        scales,
        offsets,
        bits,
        kind,
        factor,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        alpha=alpha,
        limit=limit,
        bias=bias,
        interleaved=interleaved,
    )


def packed_moe_down(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    shared_hidden: Tensor | None = None,
    shared_codes: Tensor | None = None,
    shared_scales: Tensor | None = None,
    shared_offsets: Tensor | None = None,
    shared_factor: Tensor | None = None,
    shared_gate: Tensor | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """`moe_down` with packed experts, and gradients as in `packed_moe_gate_up`.

    The shared expert has the format of the others. Given another, `moe_down` computes it apart.
    """
    return ops().packed_moe_down(
        hidden,
        ids,
        weights,
        codes,
        scales,
        offsets,
        bits,
        kind,
        factor,
        residual,
        shared_hidden,
        shared_codes,
        shared_scales,
        shared_offsets,
        shared_factor,
        shared_gate,
        bias=bias,
    )


def packed_embedding_gather(
    ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    scale: float = 1.0,
) -> Tensor:
    """`embedding_gather` from a packed table. Only the chosen rows are unpacked."""
    return ops().packed_embedding_gather(
        ids, codes, scales, offsets, bits, kind, factor, out_dtype=out_dtype, scale=scale
    )


def packed_linear_cross_entropy(
    hidden: Tensor,
    target: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """`linear_cross_entropy` with a packed head, of which each pass unpacks a slice at a time."""
    return ops().packed_linear_cross_entropy(
        hidden,
        target,
        codes,
        scales,
        offsets,
        bits,
        kind,
        factor,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        softcap=softcap,
        z_loss=z_loss,
        bias=bias,
    )


def packed_linear_log_probs(
    hidden: Tensor,
    target: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """`linear_log_probs` with a packed head, of which each pass unpacks a slice at a time."""
    return ops().packed_linear_log_probs(
        hidden,
        target,
        codes,
        scales,
        offsets,
        bits,
        kind,
        factor,
        bias=bias,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
    )


def _dense(
    dtype: torch.dtype,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    bits: int,
    kind: Kind,
    factor: Tensor | None,
) -> Tensor:
    # A row of one word may have any stride, which a view of its bytes would refuse.
    codes = codes.clone(memory_format=torch.contiguous_format)
    return unpack_reference(Packed(codes, scales, offsets, bits, kind, factor), dtype)


def _matrices(
    dtype: torch.dtype,
    codes: Tensors,
    scales: Tensors,
    offsets: Tensors | None,
    bits: int,
    kind: Kind,
    factors: Tensors | None,
) -> list[Tensor]:
    absent = [None] * len(codes)
    parts = zip(codes, scales, offsets or absent, factors or absent, strict=True)
    return [_dense(dtype, c, s, o, bits, kind, f) for c, s, o, f in parts]


def packed_to_dense_reference(
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    wide = torch.float64 if scales.dtype == torch.float64 else dtype
    return _dense(wide, codes, scales, offsets, bits, kind, factor)


def packed_linear_reference(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    return linear_reference(
        x,
        _dense(x.dtype, codes, scales, offsets, bits, kind, factor),
        bias,
        residual,
    )


def packed_multi_linear_reference(
    x: Tensor,
    codes: Tensors,
    scales: Tensors,
    offsets: Tensors | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factors: Tensors | None = None,
    biases: Tensors | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> list[Tensor]:
    weights = _matrices(x.dtype, codes, scales, offsets, bits, kind, factors)
    return multi_linear_reference(x, weights, biases, norm_weight, eps, weight_offset=weight_offset)


def packed_gated_linear_reference(
    x: Tensor,
    codes: Tensors,
    scales: Tensors,
    offsets: Tensors | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factors: Tensors | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    gate, up = _matrices(x.dtype, codes, scales, offsets, bits, kind, factors)
    return gated_linear_reference(
        x,
        gate,
        up,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        alpha=alpha,
        limit=limit,
    )


def packed_moe_gate_up_reference(
    x: Tensor,
    ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    gate_up = _dense(x.dtype, codes, scales, offsets, bits, kind, factor)
    return moe_gate_up_reference(
        x,
        gate_up,
        ids,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        alpha=alpha,
        limit=limit,
        bias=bias,
        interleaved=interleaved,
    )


def packed_moe_down_reference(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    shared_hidden: Tensor | None = None,
    shared_codes: Tensor | None = None,
    shared_scales: Tensor | None = None,
    shared_offsets: Tensor | None = None,
    shared_factor: Tensor | None = None,
    shared_gate: Tensor | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    down = _dense(hidden.dtype, codes, scales, offsets, bits, kind, factor)
    shared_down = None
    if shared_codes is not None and shared_scales is not None:
        shared_down = _dense(
            hidden.dtype, shared_codes, shared_scales, shared_offsets, bits, kind, shared_factor
        )
    return moe_down_reference(
        hidden, down, ids, weights, residual, shared_hidden, shared_down, shared_gate, bias=bias
    )


def packed_embedding_gather_reference(
    ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    scale: float = 1.0,
) -> Tensor:
    wide = torch.promote_types(scales.dtype, torch.float32)
    table = _dense(wide, codes, scales, offsets, bits, kind, factor)
    return embedding_gather_reference(table, ids, out_dtype=out_dtype, scale=scale)


def packed_linear_cross_entropy_reference(
    hidden: Tensor,
    target: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    **options: Any,
) -> Tensor:
    weight = _dense(hidden.dtype, codes, scales, offsets, bits, kind, factor)
    return linear_cross_entropy_reference(hidden, weight, target, **options)


def packed_linear_log_probs_reference(
    hidden: Tensor,
    target: Tensor,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    bits: int = 4,
    kind: Kind = "affine",
    factor: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    weight = _dense(hidden.dtype, codes, scales, offsets, bits, kind, factor)
    return linear_log_probs_reference(hidden, weight, target, **options)
