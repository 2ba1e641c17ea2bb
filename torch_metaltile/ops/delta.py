"""The gated delta rule: the linear attention of Qwen3.5 and Qwen3-Next."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from . import as_dtype

__all__ = ["gated_delta_rule", "gated_delta_step"]

# The largest key size that the ops take.
WIDEST_KEY: int = torch.ops.metaltile_host.widest_delta_key()


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(o, state)`: each token makes `S = e^g S`, then `S += k (beta (v - S^T k))^T`, `o = S^T q`.

    First `q` and `k` are multiplied by `rsqrt(sum(x^2) + 1e-6)`, and `q` also by `DK^-0.5`. Value
    head `h` uses key head `h // (VH // KH)`. `state` is the first `S`, or else that is zeros.

    With `cu_seqlens`, the rows of the batch lie end to end and are cut into sequences there, each
    with a state of its own. It must rise from 0 to `B * S`; on a GPU, one that does not raises at a
    later call. [The gated delta rule](../delta.md) gives the method and the memory that it needs.
    """
    return ops().gated_delta_rule(q, k, v, g, beta, state, cu_seqlens=cu_seqlens)


def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    """All that lies between a Gated DeltaNet's projections, for one token, in two launches.

    The channels of `q`, `k` and `v`, in that order, go through `causal_conv1d` and SiLU. Then comes
    `gated_delta_rule`, with `g = -exp(a_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`. The
    result is `rms_norm(o, norm_weight, eps) * silu(z)`.

    Both states change in place. `conv_state` holds the last `W` inputs, as transformers' cache
    does. They must share no memory with another argument.
    """
    return ops().gated_delta_step(
        q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm_weight, conv_state, state, eps
    )


def _prepared(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Normalised, scaled, and repeated for each value head."""
    q, k = (as_dtype(x, torch.float32) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    return q * q.shape[-1] ** -0.5, k


def gated_delta_rule_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if cu_seqlens is not None:
        rows = [x.flatten(0, 1)[None] for x in (q, k, v, g, beta)]
        apart = [
            gated_delta_rule_reference(
                *(x[:, begin:end] for x in rows),  # type: ignore[misc]
                state=None if state is None else state[i : i + 1],
            )
            for i, (begin, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
        ]
        return torch.cat([o for o, _ in apart], 1).view(v.shape), torch.cat([s for _, s in apart])
    (B, _, heads, width), dtype = v.shape, v.dtype
    q, k = _prepared(q, k, heads)
    v, g, beta = (as_dtype(x, torch.float32) for x in (v, g, beta))
    # The empty sums give the gradients of a call without tokens.
    S = (k[:, :0, ..., None] * v[:, :0, :, None]).sum(1) if state is None else state
    outputs = [v[:, :0]]
    for query, key, value, decay, rate in zip(
        *(x.unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True
    ):
        S = S * decay[..., None, None]
        u = rate[..., None] * (value - (S * key[..., None]).sum(-2))
        S = S + key[..., None] * u[..., None, :]
        outputs.append((S * query[..., None]).sum(-2)[:, None])
    return torch.cat(outputs, 1).to(dtype), S.expand(B, heads, -1, width)


def gated_delta_rule_eager(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunk: int = 64
) -> tuple[Tensor, Tensor]:
    """The chunked form, in which each step is a matrix product."""
    (B, T, heads, width), dtype = v.shape, v.dtype

    def in_chunks(x: Tensor) -> Tensor:
        x = F.pad(x.float().transpose(1, 2), (0, 0, 0, -T % chunk))
        return x.unflatten(2, (-1, chunk))

    q, k, v, g, beta = map(in_chunks, (*_prepared(q, k, heads), v, g[..., None], beta[..., None]))
    G = g.cumsum(-2)
    later = torch.ones(chunk, chunk, dtype=torch.bool, device=v.device).triu(1)
    L = (G - G.mT).masked_fill(later, -torch.inf).exp()
    given = beta * torch.cat((v, G.exp() * k), -1)
    solved = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * L, given, upper=False, unitriangular=True
    )
    steps = solved, G.exp() * q, q @ k.mT * L, (G[..., -1:, :] - G).exp() * k, G[..., -1:, :].exp()
    S, outputs = v.new_zeros(B, heads, k.shape[-1], width), []
    for parts, queries, scores, keys, decay in zip(*(x.unbind(2) for x in steps), strict=True):
        U = parts[..., :width] - parts[..., width:] @ S
        outputs.append(queries @ S + scores @ U)
        S = decay * S + keys.mT @ U
    return torch.cat(outputs, 2)[:, :, :T].transpose(1, 2).to(dtype), S


def gated_delta_step_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    (B, key_heads, key_width), heads, dtype = q.shape, len(a_log), q.dtype
    inputs = torch.cat([x.flatten(1) for x in (q, k, v)], 1)
    conv_state.copy_(torch.cat((conv_state[..., 1:], inputs[..., None]), 2))
    mixed = F.silu((as_dtype(conv_state, torch.float32) * conv_weight).sum(-1))
    q, k = mixed[:, None, : 2 * key_heads * key_width].unflatten(2, (2, key_heads, -1)).unbind(2)
    v = mixed[:, None, 2 * key_heads * key_width :].unflatten(2, (heads, -1))
    a, b = (as_dtype(x, torch.float32).reshape(B, 1, heads) for x in (a, b))
    g = -as_dtype(a_log, torch.float32).exp() * F.softplus(a + dt_bias)
    o, last = gated_delta_rule_reference(q, k, v, g, b.sigmoid(), state)
    state.copy_(last)
    o = o.view(z.shape)
    normed = o * torch.rsqrt(o.square().mean(-1, keepdim=True) + eps)
    return (normed * norm_weight * F.silu(as_dtype(z, torch.float32))).to(dtype)
