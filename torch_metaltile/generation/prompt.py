"""Runs the prompt. A long one goes in pieces, since a mask for all of it would be quadratic."""

from typing import Any

from transformers import PreTrainedModel

from .media import is_text, media_of
from .request import Knowledge, Request

PIECE = 1024


def run_prompt(model: PreTrainedModel, request: Request, knowledge: Knowledge) -> Any:
    """The output for the prompt's end. Raises `NotRecordable` before it changes anything."""
    request.require_plain_steps(media_of(model))
    arguments = dict(request.arguments)
    embeddings = arguments.get("inputs_embeds")
    tokens = request.input_ids if embeddings is None else embeddings
    if (
        tokens.shape[1] > PIECE
        and is_text(request.extras)
        and _goes_in_pieces(model, request, knowledge)
    ):
        knowledge.audit(model)
        return _in_pieces(model, request)
    return model._prefill(request.input_ids, request.config, arguments, is_first_iteration=True)


def _goes_in_pieces(model: PreTrainedModel, request: Request, knowledge: Knowledge) -> bool:
    config, cache = model.config.get_text_config(), request.cache
    # These frequencies depend on the last position of a call.
    rope = str(getattr(config, "rope_parameters", ""))
    # With "vision", only the tokens of an image see each other.
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    causal = getattr(config, "is_causal", True) and not both_ways
    if request.config.prefill_chunk_size or "dynamic" in rope or "longrope" in rope or not causal:
        return False
    # Older architectures, and some with a recurrent state, cannot go on by several tokens at once.
    usual = model._can_compile_fullgraph and model._supports_attention_backend
    if not knowledge.is_known and (not usual or any(cache.is_linear)):
        return False
    needs_no_mask = (
        knowledge.is_known
        and config._attn_implementation == "sdpa"
        and request.starts is None
        and not any(cache.is_sliding)
        and cache.get_seq_length() == 0
    )
    return not needs_no_mask


def _in_pieces(model: PreTrainedModel, request: Request) -> Any:
    arguments, past = request.arguments, request.cache.get_seq_length()
    name = "input_ids" if arguments.get("inputs_embeds") is None else "inputs_embeds"
    tokens = request.input_ids if name == "input_ids" else arguments[name]
    # As in transformers, the tokens include those of the cache if the mask is no longer than they.
    mask_length = getattr(request.config, "_mask_length", -1)
    if name == "inputs_embeds" or tokens.shape[1] == (
        mask_length if request.mask is None else request.mask.shape[1]
    ):
        tokens = tokens[:, past:]
    count = tokens.shape[1]
    for start in range(0, count, PIECE):
        end = min(start + PIECE, count)
        mask, positions = (
            None if t is None else t[..., : t.shape[-1] - count + end]
            for t in (request.mask, request.positions)
        )
        own = tokens if positions is None else positions[..., start - end :]
        given = request.step_arguments(request.input_ids, request.cache, mask, own)
        output = None  # frees the last piece's logits
        output = model(**given | {"input_ids": None, name: tokens[:, start:end]})
    return output
