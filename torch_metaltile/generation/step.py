"""One step of a model, from a token to the next one's logits: recorded, tried, and replayed."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from .._native import catalogue
from ..replay import NotRecordable, Tape, record
from . import trial
from .cache import StepCache, outline, twin
from .request import Knowledge, Outside, Request
from .snapshot import Snapshot

# Between calls, a cache larger than this is freed.
_MOST_IDLE_BYTES = 32 << 20


def setting_of(request: Request) -> Hashable:
    """What a recording depends on, besides the model."""
    kind = request.device.type
    return (
        request.input_ids.shape[0],
        outline(request.cache),
        request.positions is None,
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.backends.cuda.matmul.fp32_precision,
        kind == "cuda" and torch.cuda.current_stream(request.device).cuda_stream,
    )


class _Call(NamedTuple):
    model: PreTrainedModel
    request: Request
    knowledge: Knowledge


class Step:
    """For one thread at a time. Between `begin` and `end` alone it refers to the model."""

    def __init__(
        self, model: PreTrainedModel, request: Request, is_known: bool, outside: Outside
    ) -> None:
        batch = request.input_ids.shape[0]
        config = model.config.get_text_config(decoder=True)
        self.cache = StepCache(request.cache, config, batch, request.device)
        self.cache.knows_masks = is_known
        with torch.inference_mode(False):
            self.ids = torch.zeros(batch, dtype=torch.int64, device=request.device)
        self._is_known, self._outside = is_known, outside
        # A step that ran ahead past this could index a table of positions out of range.
        self._most_positions = getattr(config, "max_position_embeddings", None) or math.inf
        # By the cache's `layout`.
        self._tapes: dict[Hashable, Tape] = {}
        self._tape: Tape | None = None
        self._snapshot: Snapshot | None = None
        self._call: _Call | None = None
        # The tokens in the cache.
        self.length = 0
        # Why this call has gone back to the model's Python and its own cache, if it has.
        self.left_because: str | None = None
        # Whether a step draws random numbers, or writes to a tensor that is not the cache's.
        self._has_effects = False

    def fits(self, model: PreTrainedModel) -> bool:
        """Whether the model is as it was recorded."""
        return self._snapshot is not None and self._snapshot.is_still(self._look_at(model))

    def _look_at(self, model: PreTrainedModel, *more: object) -> Snapshot:
        return Snapshot(model, self._outside.values(), *more)

    def other_ops(self) -> list[str]:
        return next(iter(self._tapes.values())).other_ops()

    def begin(self, model: PreTrainedModel, request: Request, knowledge: Knowledge) -> None:
        """Takes over from the prompt. If it raises `NotRecordable`, the request is as it was."""
        self._call, position = _Call(model, request, knowledge), self.cache.position
        self.length = int(request.cache.get_seq_length()) if self.cache.key_layers else 0
        if not self.cache.key_layers or (
            request.mask is not None and request.mask.shape[1] != self.length
        ):
            raise NotRecordable("its cache does not hold a key for each token")
        position.lengths.fill_(self.length)
        if request.positions is not None:
            # Of several axes the last, since after the prompt they are equal.
            position.positions.copy_(torch.atleast_2d(request.positions[..., -1])[-1])
        if request.starts is None:
            position.starts.zero_()
        else:
            position.starts.copy_(request.starts)
        if not self._has_tape():
            if request.input_ids.shape[1]:
                self.ids.copy_(request.input_ids[:, -1])
            position.counters.add_(1)
            self._admit()
            position.counters.sub_(1)
            self._snapshot = self._look_at(model)
        self._load(consume=not request.cache_is_callers)
        self._resume()

    @property
    def may_run_ahead(self) -> bool:
        """Whether the next step would leave no more behind than a key, which `end` can drop."""
        assert self._call is not None
        return (
            not (self._has_effects or self.left_because)
            and self.length < min(self.cache.room, self._most_positions)
            and not (self.cache.states and self._call.request.cache_is_seen)
        )

    def run(self) -> Tensor:
        """The logits after `ids`, which the next step overwrites."""
        assert self._call is not None
        if self.length >= self.cache.room and not self.left_because:
            self._grow()
        # Counted first, since Ctrl-C during a replay is raised only once that is complete.
        self.length += 1
        if self._tape:
            return self._tape.replay()[0]
        return self._stock_step(self._call.request.cache, self.length)

    def leave(self, reason: str) -> None:
        """Has the rest of the call run the model's Python, on transformers' cache."""
        assert self._call is not None
        if not self.left_because:
            self._pause(free=True)
            self.cache.store(self._call.request.cache, self.length, consume=True)
            self.left_because = reason

    def show(self) -> None:
        """Lets the request's cache see the tokens so far, for the caller's code to look at."""
        assert self._call is not None
        if not self.left_because:
            self.cache.store(self._call.request.cache, self.length, as_views=True)

    def end(self, length: int) -> None:
        """Gives the first `length` tokens back to the request's cache, if anyone can see that."""
        assert self._call is not None
        request, self._call = self._call.request, None
        large = sum(t.nbytes for t in self.cache.tensors()) > _MOST_IDLE_BYTES
        self._pause(free=large)
        if request.cache_is_seen and not self.left_because:
            # A recurrent state cannot go back, and has not run ahead.
            self.cache.store(request.cache, self.length if self.cache.states else length, large)
        if large:
            self.cache.reserve(0)

    def rest(self) -> None:
        """Frees all that a later call can make again without the model's Python."""
        self.cache.reserve(0)
        for tape in self._tapes.values():
            tape.free_plan()

    def _capacity(self) -> int:
        return self.cache.capacity_for(self.length + 1, self._is_known)

    def _has_tape(self) -> bool:
        tape = self._tapes.get(self.cache.layout(self._capacity()))
        return tape is not None and tape.wake()

    def _load(self, consume: bool) -> None:
        assert self._call is not None
        self.cache.load(self._call.request.cache, self.length, self._capacity(), consume)

    def _resume(self) -> None:
        self._tape = self._tapes[self.cache.layout(self._capacity())]
        self._tape.bind(self.cache.tensors())

    def _pause(self, free: bool) -> None:
        if self._tape:
            self._tape.pause()
            if free:
                self._tape.free_plan()
        self._tape = None

    def _grow(self) -> None:
        assert self._call is not None
        self._pause(free=True)  # so that each layer's old tensors are freed in turn
        if self._has_tape():
            self.cache.reserve(self._capacity(), kept=self.length)
        else:
            self.cache.store(self._call.request.cache, self.length, consume=True)
            try:
                self._admit()
            except NotRecordable as refusal:
                self.left_because = str(refusal)
                self.cache.reserve(0)
                return
            self._load(consume=not self._call.request.cache_is_callers)
        self._resume()

    def _forward(self) -> list[Tensor]:
        assert self._call is not None
        (model, request, _), position = self._call, self.cache.position
        try:
            ids, positions = self.ids[:, None], position.positions[:, None]
            given = request.step_arguments(ids, self.cache, self.cache.mask(), positions)
            return [model(**given).logits[:, -1]]
        finally:
            position.derived.clear()

    def _stock_step(self, cache: DynamicCache, length: int) -> Tensor:
        assert self._call is not None
        model, request, _ = self._call
        mask = request.mask
        if mask is not None:
            mask = torch.cat((mask, mask.new_ones(len(mask), length - mask.shape[1])), 1)
        ids, positions = self.ids[:, None].clone(), self.cache.position.positions[:, None].clone()
        return model(**request.step_arguments(ids, cache, mask, positions)).logits[:, -1]

    def _admit(self) -> None:
        """Records the next step, and compares a replay with the model on the request's cache.

        That cache, the model and the random state stay as they are. Raises `NotRecordable`.
        """
        assert self._call is not None
        model, request, knowledge = self._call
        with trial.effects_taken_back(model, self._outside, request.device) as effects:
            # A first run holds the trials of `patch`, and sets whatever the model sets lazily.
            self._load(consume=False)
            self._forward()
            self._load(consume=False)
            before, substitutes = self._look_at(model, self.cache), knowledge.substitutes()
            if request.device.type == "cpu":
                catalogue.prepare_cpu_for([lambda: record(self._forward, [], substitutes)])
            tape, _ = record(self._forward, self.cache.tensors(), substitutes)
            effects.are_random = tape.is_random
            if not before.is_still(self._look_at(model, self.cache)):
                raise NotRecordable("its step changes an attribute, which a replay would not")

            self._load(consume=False)
            self.cache.spoil_vacant(self.length)
            effects.take_back()
            got = tape.replay()[0]
            effects.take_back()
            expected = self._stock_step(twin(request.cache), self.length + 1)
            dtypes = [model.dtype, *(t.dtype for t in self.cache.tensors())]
            if torch.is_autocast_enabled(kind := request.device.type):
                dtypes.append(torch.get_autocast_dtype(kind))
            trial.compare(got, expected, dtypes)
        self._has_effects |= effects.are_random or effects.wrote_tensor
        self._tapes[self.cache.layout(self._capacity())] = tape
