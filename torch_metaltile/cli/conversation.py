"""A conversation with a model, which keeps its cache from one turn to the next."""

import copy
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedModel, PreTrainedTokenizerBase
from transformers.cache_utils import DynamicLayer

# Before transformers 5.27, `generate` knew its cache by the second name.
_ARGUMENTS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
_CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    tokens: int
    # After the first token, which the prompt gives. None if there was no other.
    tokens_a_second: float | None
    prompt_tokens: int
    cached_tokens: int
    # How many of the oldest turns were forgotten, to fit the model's context.
    forgotten: int
    # Why it ended before the model had finished.
    cut: str | None


class _Streamer:
    """Runs between the model's steps, so it decodes only the last few tokens."""

    def __init__(self, conversation: "Conversation", show: Callable[[str], object]) -> None:
        self.conversation, self.show = conversation, show
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.text = ""
        self._had_prompt = False
        # A token's text can depend on the one before it, so decoding starts at an earlier piece.
        self._start = self._shown = 0

    def put(self, ids: Tensor) -> None:
        if not self._had_prompt:
            self._had_prompt = True
            return
        self.tokens += ids.flatten().tolist()
        self.times[1:] = [time.perf_counter()]
        if self.tokens[-1] not in self.conversation.stops:
            self._flush(len(self.tokens), whole_characters=True)
        if self.conversation.should_stop:
            raise _Stopped

    def end(self) -> None:
        has_stop = bool(self.tokens) and self.tokens[-1] in self.conversation.stops
        self._flush(len(self.tokens) - has_stop, whole_characters=False)

    def _flush(self, end: int, whole_characters: bool) -> None:
        before, after = (
            self.conversation.tokenizer.decode(
                self.tokens[self._start : stop],
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
            for stop in (self._shown, end)
        )
        # A character has up to four bytes, and each may be a token.
        waits = whole_characters and after.endswith("\N{REPLACEMENT CHARACTER}")
        if (piece := after[len(before) :]) and not (waits and end - self._shown < 16):
            self._start, self._shown = self._shown, end
            self.text += piece
            self.show(piece)


def _shared(a: list[int], b: list[int]) -> int:
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class Conversation:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        most_tokens: int,
        sampling: dict[str, Any],
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.most_tokens, self.sampling = most_tokens, sampling
        self.system = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[dict[str, str]] = []
        listed = model.generation_config.eos_token_id
        stops = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
        self.stops = list(dict.fromkeys(stop for stop in stops if stop is not None))
        self.context = getattr(model.config.get_text_config(), "max_position_embeddings", 1 << 30)
        # Set it, as from a signal handler, to end the answer at its next token.
        self.should_stop = False
        self._forget()

    def _forget(self) -> None:
        self._cache = DynamicCache(config=self.model.config)
        self._cached: list[int] = []
        # A sliding window or a recurrent state cannot drop its last tokens. So these are copies of
        # such layers, by their index, as they were after `_saved_length` tokens.
        self._saved: dict[int, object] = {}
        self._saved_length = 0

    def _encode(self, messages: list[dict[str, str]], *, for_answer: bool) -> list[int]:
        messages = self.system + messages
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode("".join(each["content"] for each in messages)))
        return list(
            self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=for_answer, return_dict=False
            )
        )

    def _fitted(self, question: str) -> tuple[list[dict[str, str]], list[int]]:
        """The latest turns that leave the answer some room, and their tokens."""
        messages = [*self.messages, {"role": "user", "content": question}]
        room = min(self.most_tokens, self.context // 4)
        while len(prompt := self._encode(messages, for_answer=True)) + room > self.context:
            if len(messages) == 1:
                break
            messages = messages[2:]
        if not 0 < len(prompt) < self.context:
            limit = f"the model takes from 1 to {self.context - 1:,}"
            raise ValueError(f"the prompt has {len(prompt):,} tokens, and {limit}")
        return messages, prompt

    def _fixed_layers(self) -> dict[int, object]:
        layers = enumerate(self._cache.layers)
        return {index: layer for index, layer in layers if type(layer) is not DynamicLayer}

    def _rewind(self, length: int) -> None:
        """Keeps as many of the cache's tokens as it can, up to `length`."""
        if length == len(self._cached):
            return
        if self._fixed_layers():
            length = self._saved_length if self._saved_length <= length else 0
        if length == 0:
            return self._forget()
        for index, layer in enumerate(self._cache.layers):
            if index in self._saved:
                self._cache.layers[index] = copy.deepcopy(self._saved[index])
            else:
                layer.crop(length - len(self._cached))
        del self._cached[length:]

    def _generate(self, prompt: list[int], **options: Any) -> None:
        ids = torch.tensor([prompt], device=self.model.device)
        self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            **{_CACHE: self._cache},
            cache_implementation=None,
            use_cache=True,
            num_beams=1,
            max_length=None,
            eos_token_id=self.stops or None,
            pad_token_id=self.stops[0] if self.stops else None,
            **options,
        )

    def _save_after_question(self, messages: list[dict[str, str]], prompt: list[int]) -> None:
        """A template may rewrite an answer at the next turn, but leaves what came before it."""
        length = _shared(self._encode(messages, for_answer=False), prompt[:-1])
        if self._fixed_layers() and length > len(self._cached):
            self._generate(prompt[:length], max_new_tokens=1, do_sample=False)
            self._saved, self._saved_length = copy.deepcopy(self._fixed_layers()), length

    def ask(self, question: str, show: Callable[[str], object]) -> Answer:
        """Passes the answer's text to `show` as it comes."""
        messages, prompt = self._fitted(question)
        # The last token must run, to give the logits.
        self._rewind(_shared(self._cached, prompt[:-1]))
        cached, streamer = len(self._cached), _Streamer(self, show)
        most = min(self.most_tokens, self.context - len(prompt))
        cut = None
        try:
            try:
                self._save_after_question(messages, prompt)
                self._generate(prompt, max_new_tokens=most, streamer=streamer, **self.sampling)
            except _Stopped:
                cut = "interrupted"
            self._cached = (prompt + streamer.tokens)[: self._cache.get_seq_length()]
        except BaseException as error:
            self._forget()  # It may have come between two layers.
            if not isinstance(error, KeyboardInterrupt):
                raise
            cut = "interrupted"
        streamer.end()
        count, times = len(streamer.tokens), streamer.times
        if cut is None and streamer.tokens[-1] not in self.stops:
            cut = "the context is full" if most < self.most_tokens else "stopped by --tokens"
        forgotten = (len(self.messages) + 1 - len(messages)) // 2
        self.messages = [*messages, {"role": "assistant", "content": streamer.text}]
        rate = (count - 1) / (times[1] - times[0]) if count > 1 else None
        return Answer(count, rate, len(prompt), cached, forgotten, cut)
