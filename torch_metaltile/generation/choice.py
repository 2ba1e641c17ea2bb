"""Turns a step's logits into the next token, and tells when each row has ended.

Transformers' common processors and criteria run as our kernels. Any other is called as it would be.
"""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ..ops.sample import append_token, filter_logits, sample
from .request import Request

# The processors that `sample` takes in, in the order in which it applies them, with their options.
_FUSED = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: None,
    transformers.MinNewTokensLengthLogitsProcessor: None,
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def is_stock(rule: object) -> bool:
    """Whether its class is transformers', and its `__call__` has not been replaced."""
    home = getattr(type(rule).__call__, "__globals__", {}).get("__name__", "")
    return home == type(rule).__module__ and home.startswith("transformers.")


def _can_fuse(processor: Any) -> bool:
    return (
        is_stock(processor)
        and getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
    )


class Filters:
    """The logits processors. As many of the last as possible become options of `sample`."""

    def __init__(self, processors: LogitsProcessorList, may_change: bool) -> None:
        self.called = LogitsProcessorList(processors)
        self.options: dict[str, Any] = {}
        self.penalised: Any = None
        # The ids that cannot be chosen while the text is shorter than `least_length`.
        self.ends: Tensor | None = None
        self.least_length = 0
        for cls, option in reversed(_FUSED.items()):
            last: Any = self.called[-1] if self.called and not may_change else None
            if type(last) is not cls or not _can_fuse(last):
                continue
            if option and math.isinf(getattr(last, option)):
                break
            if option:
                self.options[option] = getattr(last, option)
                self.penalised = last if option == "penalty" else None
            elif self.ends is None or self.ends is last.eos_token_id:
                self.ends = last.eos_token_id
                self.least_length = max(self.least_length, _least_length(last))
            else:
                break
            self.called.pop()

    def seen(self, ids: Tensor, vocabulary: int) -> Tensor | None:
        """The tokens of the prompt that take the repetition penalty, as a mask."""
        if self.penalised is None:
            return None
        ignored = self.penalised.prompt_ignore_length
        ids = ids.long().clamp(max=vocabulary)
        if ignored is not None:
            ignored = torch.as_tensor(ignored, device=ids.device).reshape(-1, 1)
            ids = ids.masked_fill(
                torch.arange(ids.shape[1], device=ids.device) < ignored, vocabulary
            )
        seen = torch.zeros(len(ids), vocabulary + 1, dtype=torch.bool, device=ids.device)
        return seen.scatter_(1, ids, True)[:, :-1].contiguous()


def _least_length(processor: Any) -> int:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens


class Chooser:
    def __init__(
        self,
        request: Request,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        may_change: bool,
        vocabulary: int,
    ) -> None:
        config, ids = request.config, request.input_ids
        self._filters = Filters(processors, may_change)
        self._seen = self._filters.seen(ids, vocabulary)
        self._noise = None
        if config.do_sample:
            self._noise = torch.empty(len(ids), vocabulary, dtype=torch.float32, device=ids.device)
        self._unfinished = torch.ones(len(ids), dtype=torch.int64, device=ids.device)
        self._read_criteria(criteria, may_change, ids.device)
        self._pad = 0 if self._ends is None else int(config._pad_token_tensor)
        returned = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None
        self.length = ids.shape[1]
        # The text in pieces, which are joined only when someone reads it.
        self._pieces = [ids]

    def _read_criteria(
        self, criteria: StoppingCriteriaList, may_change: bool, device: torch.device
    ) -> None:
        kinds = [type(criterion) for criterion in criteria if is_stock(criterion)]
        usual = [transformers.MaxLengthCriteria, transformers.EosTokenCriteria]
        fused = not may_change and len(kinds) == len(criteria) and kinds in (usual, usual[:1])
        self._criteria = None if fused else criteria
        self._limit: Any = criteria[0] if fused else None
        self.most_length = criteria.max_length or math.inf
        # A row that has ended is padded only if some criterion has such ids, as in transformers.
        ends = [each.eos_token_id for each in criteria if hasattr(each, "eos_token_id")]
        self._ends = None
        if ends:
            self._ends = torch.as_tensor(ends[0] if fused else [], dtype=torch.int64, device=device)

    def text(self) -> Tensor:
        self._pieces = [torch.cat(self._pieces, 1)]
        return self._pieces[0]

    def choose(self, logits: Tensor, ids: Tensor, counters: Tensor) -> Tensor:
        """Puts the next token in `ids`, and advances the counters.

        Returns `[2, batch]`: the tokens, and 1 for each row that goes on.
        """
        filters = self._filters
        if filters.called or self.logits is not None:
            logits = logits.to(torch.float32, copy=True)
        if self.logits is not None:
            self.logits += (logits,)
        if filters.called:
            logits = filters.called(self.text(), logits)
        banned = filters.ends if self.length < filters.least_length else None
        noise = None if self._noise is None else self._noise.exponential_()
        if self.scores is None:
            chosen = sample(logits, noise, self._seen, banned, **filters.options)
        else:
            self.scores += (filter_logits(logits, self._seen, banned, **filters.options),)
            chosen = sample(self.scores[-1], noise)
        unfinished, ends = self._unfinished, self._ends
        status = append_token(chosen, ids, counters, unfinished, self._seen, ends, self._pad)
        self._pieces.append(status[0, :, None])
        self.length += 1
        if self._criteria is not None:
            status[1] = unfinished.mul_(~self._criteria(self.text(), self.scores))
        elif self.length - 1 == self._limit.max_position_embeddings:
            self._limit(self.text(), None)  # for its warning
        return status

    @property
    def is_full(self) -> bool:
        return self._criteria is None and self.length >= self.most_length
