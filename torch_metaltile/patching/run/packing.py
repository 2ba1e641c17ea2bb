"""Keeps apart the sequences that are packed into the rows of a model with linear attention.

Transformers' attention finds them by `position_ids`, and its linear attention by `seq_idx` and
`cu_seq_lens_q`. A call may have any of the three, so the others are added before the model runs.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...generation.request import CACHE_NAMES
from ..admit.specimens import Arguments, Specimen
from ..read.code import Code
from ..read.modules import ALL_ARE_CALLED, all_must_be_called
from .route import Patch, Route

# About the fewest tokens for which a run of sequences is worth its states.
_LEAST_RUN = 128


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """Multimodal positions are `[3, B, T]`, or `[4, B, T]` with those of the text in front."""
    if positions is None or positions.dim() == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


def _marked_starts(given: Arguments, rows: Tensor) -> Tensor | None:
    """True at each sequence's first token, by `cu_seq_lens_q` or `seq_idx`."""
    (B, T), ends, ids = rows.shape[:2], given.get("cu_seq_lens_q"), given.get("seq_idx")
    if ids is not None and tuple(ids.shape) not in ((B, T), (1, T)):
        raise ValueError(f"seq_idx must have the shape {(B, T)}, but has {tuple(ids.shape)}")
    if ends is not None:
        if not is_compiling():
            cuts = ends.tolist()
            if (
                cuts != sorted(cuts)
                or not {*range(0, B * T + 1, T)} <= {*cuts}
                or cuts[0]
                or cuts[-1] != B * T
            ):
                raise ValueError(
                    f"cu_seq_lens_q must rise from 0 to {B * T}, by way of each row's end"
                )
        tokens = torch.arange(B * T, device=rows.device, dtype=ends.dtype)
        ids = torch.searchsorted(ends.to(rows.device), tokens, right=True).view(B, T)
    return None if ids is None else F.pad(ids.diff() != 0, (1, 0), value=True).expand(B, T)


def _wants_cache(model: Any, given: Arguments) -> bool:
    """As the model will decide."""
    asked = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
    return bool(asked) and not (model.training and model.gradient_checkpointing)


def _starts_by_position(model: nn.Module, given: Arguments, rows: Tensor) -> Tensor | None:
    """Without a cache, as for transformers' attention: at each break in the positions."""
    positions = _text_positions(given.get("position_ids"))
    if positions is None or any(given.get(n) is not None for n in ("attention_mask", *CACHE_NAMES)):
        return None
    wants_cache = _wants_cache(model, given)
    if wants_cache and given.get("use_cache"):
        return None
    if wants_cache and is_compiling():  # which cannot choose by the positions
        rises = (positions.diff() > 0).all().cpu()
        torch._assert_async(rises, "under torch.compile, packed rows need use_cache=False")
        return None
    # With a cache that was not asked for, a gap is still within one sequence, as it is for stock.
    breaks = positions.diff() <= 0 if wants_cache else positions.diff() != 1
    if not is_compiling() and not breaks.any():
        return None
    return F.pad(breaks, (1, 0), value=True).expand(rows.shape[:2])


def _require_plain(given: Arguments) -> None:
    mask = given.get("attention_mask")
    if any(given.get(name) is not None for name in CACHE_NAMES):
        raise ValueError("packed rows cannot go on from a cache, which has one state for each row")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()):
        raise ValueError("packed rows take no attention_mask; make the padding a sequence instead")


class PackingRoute(Route[nn.Module]):
    fuses = "packed rows, kept apart"
    when = "calls that mark them by position_ids, cu_seq_lens_q or seq_idx"
    specimen = Specimen()
    steps_aside = False

    def read(self, module: nn.Module, code: Code) -> nn.Module:
        """The original runs, with more arguments, so there is nothing to read or to try."""
        return module

    def recognises(self, module: nn.Module, code: Code) -> None:
        """Its architecture has told."""

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> object:
        rows = given.get("inputs_embeds" if given.get("input_ids") is None else "input_ids")
        if rows is None or rows.shape[1] < 2:
            return None
        starts = _marked_starts(given, rows)
        if starts is not None:
            _require_plain(given)
        elif (starts := _starts_by_position(module, given, rows)) is None:
            return None

        if all_must_be_called():
            raise ValueError(f"packed rows need the fused linear attention, but {ALL_ARE_CALLED}")

        (B, T), positions = starts.shape, given.get("position_ids")
        ids = starts.cumsum(1, dtype=torch.int32) - 1
        within = torch.arange(T, device=ids.device) - torch.searchsorted(ids, ids)
        if positions is None or not hasattr(module.rotary_emb, "mrope_section"):
            # RoPE depends only on distances, which stay as they were within a sequence.
            given["position_ids"] = within
        else:
            axes = positions[-3:] if positions.dim() == 3 else positions
            given["position_ids"] = torch.cat((within[None], axes.expand(3, B, T)))
        # Runs of sequences go side by side, each with states of its own. A compiled call has one.
        given.pop("cu_seq_lens_q", None)
        if not is_compiling():
            firsts = starts.flatten().nonzero()[:, 0].int()
            is_far = F.pad((firsts // _LEAST_RUN).diff() != 0, (1, 0), value=True)
            given["cu_seq_lens_q"] = F.pad(firsts[is_far | (firsts % T == 0)], (0, 1), value=B * T)
            given.pop("cu_seq_lens_k", None)  # so that flash attention goes by the positions
        given.update(seq_idx=ids, attention_mask=None, use_cache=False)
        return cast(Any, code.stock).forward(module, **given)
