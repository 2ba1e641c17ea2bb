"""Choosing the next token, as transformers' logits processors and `torch.multinomial` do.

Nothing is sorted, and nothing waits for the device.
"""

import torch
from torch import Tensor

from .._native import ops
from . import as_dtype

__all__ = ["filter_logits", "sample"]


def filter_logits(
    logits: Tensor,
    seen: Tensor | None = None,
    banned: Tensor | None = None,
    *,
    penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """The float32 scores of `[B, V]` logits, with `-inf` for each token that is removed.

    The steps come in transformers' order. Tokens marked in `seen` take the repetition `penalty`.
    The few ids in `banned` are removed; one outside the vocabulary is ignored. Then come
    `temperature`, `top_k`, `top_p` and `min_p`, whose defaults do nothing.

    `top_k` keeps ties, and ranks a NaN with `+inf`. `top_p` always keeps one token, and
    removes equal scores from the lowest id up, where transformers leaves the choice to an unstable
    sort. `top_p` and `min_p` leave a row with NaN or `+inf` alone. There is no gradient.
    """
    return ops().filter_logits(
        logits,
        seen,
        banned,
        penalty=penalty,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )


def sample(
    logits: Tensor,
    noise: Tensor | None = None,
    seen: Tensor | None = None,
    banned: Tensor | None = None,
    *,
    penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """A token for each row, from the scores that `filter_logits` gives.

    Without `noise` it is their `argmax`. With
    `noise = torch.empty(logits.shape, device=logits.device).exponential_()` it is a draw from
    their softmax: the one that `torch.multinomial` makes from the same state of the generator.
    A row with NaN or `+inf`, or with nothing left, cannot be drawn from. That raises at once on
    the CPU, and from a later call on a GPU, where the row's token is 0. There is no gradient,
    so call it under `torch.no_grad()`.
    """
    return ops().sample(
        logits,
        noise,
        seen,
        banned,
        penalty=penalty,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )


def append_token(
    chosen: Tensor,
    ids: Tensor,
    counters: Tensor,
    unfinished: Tensor,
    seen: Tensor | None,
    ends: Tensor | None,
    pad: int,
) -> Tensor:
    """Ends a step of generation in place. Returns the rows' tokens above the new `unfinished`.

    A row's token is its `chosen` one, or `pad` if there are `ends` and the row has finished. It is
    written to `ids` and marked in `seen`, and finishes the row if it is one of `ends`. Every
    element of `counters`, `[n, B]`, goes up by one. The tensors must not overlap.
    """
    return ops().append_token(chosen, ids, counters, unfinished, seen, ends, pad)


def filter_logits_reference(
    logits: Tensor,
    seen: Tensor | None = None,
    banned: Tensor | None = None,
    *,
    penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    scores, size = as_dtype(logits, torch.float32), logits.shape[1]
    if seen is not None:
        scores = scores.where(~seen, torch.where(scores < 0, scores * penalty, scores / penalty))
    if banned is not None:
        ids = torch.arange(size, device=logits.device)
        scores = scores.masked_fill((ids[:, None] == banned).any(1), -torch.inf)
    scores = scores / temperature
    if 0 < top_k < size:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        rising, order = scores.sort(stable=True)
        removed = rising.softmax(1).cumsum(1) <= 1 - top_p
        removed[:, -1] = False
        scores = scores.masked_fill(removed.scatter(1, order, removed), -torch.inf)
    if min_p > 0:
        probs = scores.softmax(1)
        scores = scores.masked_fill(probs < min_p * probs.amax(1, keepdim=True), -torch.inf)
    return scores


def sample_reference(
    logits: Tensor,
    noise: Tensor | None = None,
    seen: Tensor | None = None,
    banned: Tensor | None = None,
    *,
    penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    scores = filter_logits_reference(
        logits,
        seen,
        banned,
        penalty=penalty,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
    )
    return (scores if noise is None else scores.softmax(1) / noise).argmax(1)
