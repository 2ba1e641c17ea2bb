"""One step of a model, from a token to the next one's logits: recorded, tried, and replayed."""

import contextlib
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .._native import CompilerError, catalogue
from ..replay import NotRecordable, Substitutes, Tape, record
from .cache import StepCache, outline, twin
from .request import Knowledge, Outside, Request
from .snapshot import Snapshot

# The relative RMS difference allowed between a replay's logits and those of the model on its own
# cache. In 16 bits a router's near tie can fall either way; a wrong mask gives about 1.
_TOLERANCE_IN_FLOAT32, _TOLERANCE_IN_16_BITS = 5e-4, 0.3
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


def _random_state(device: torch.device) -> Callable[[], None]:
    """A function that puts the device's generator back as it is now."""
    if device.type == "cpu":
        state = torch.get_rng_state()
        return lambda: torch.set_rng_state(state)
    module = torch.get_device_module(device)
    state = module.get_rng_state(device)
    return lambda: module.set_rng_state(state, device)


class Step:
    """For one thread at a time. Between `begin` and `end` alone it refers to the model.

    Making one records the step and tries it, which changes neither the request nor the random
    state, and raises `NotRecordable` if a replay would differ from the model.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        request: Request,
        knowledge: Knowledge,
        outside: Outside,
    ) -> None:
        self._outside = outside
        batch = request.input_ids.shape[0]
        config = model.config.get_text_config(decoder=True)
        self.cache = StepCache(request.cache, config, batch, request.device)
        with torch.inference_mode(False):
            self.ids = torch.zeros(batch, dtype=torch.int64, device=request.device)
        self._is_known = knowledge.is_known
        self._substitutes: Substitutes = {}
        self._tapes: list[Tape] = []
        self._tape: Tape | None = None
        self._call: tuple[PreTrainedModel, Request] | None = model, request
        # The tokens in the cache.
        self.length = 0
        # Whether the model has changed in this call, and so runs its Python from then on.
        self.is_stale = False
        # Whether a step draws random numbers, or writes to a tensor that is not the cache's.
        self.has_effects = False
        with self._as_a_trial(model, request.device) as rewind:
            self._admit(model, request, knowledge, rewind)
        self.snapshot = self._look_at(model)
        self._call = None

    def _look_at(self, model: PreTrainedModel) -> Snapshot:
        return Snapshot([model, self._outside.values()])

    def fits(self, model: PreTrainedModel) -> bool:
        return self.snapshot.is_still(self._look_at(model))

    def other_ops(self) -> list[str]:
        return self._tapes[0].other_ops()

    @contextlib.contextmanager
    def _as_a_trial(
        self, model: PreTrainedModel, device: torch.device
    ) -> Iterator[Callable[[], None]]:
        """Gives a function that takes back the effects of the steps so far."""
        restore_generator, restore_state = _random_state(device), self._outside.saved(model)

        def rewind() -> None:
            is_random = any(tape.is_random for tape in self._tapes)
            # Not needlessly, since another thread may be drawing too.
            if is_random or not self._tapes:
                restore_generator()
            self.has_effects |= restore_state() or is_random

        try:
            yield rewind
        except (NotRecordable, CompilerError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise NotRecordable(
                f"its code fails on a cache of fixed size, with {type(error).__name__}: {cause}"
            ) from error
        finally:
            rewind()

    def _admit(
        self,
        model: PreTrainedModel,
        request: Request,
        knowledge: Knowledge,
        rewind: Callable[[], None],
    ) -> None:
        def start() -> None:
            self._load(request, consume=False)
            self.cache.position.counters.add_(1)

        if request.input_ids.shape[1]:
            self.ids.copy_(request.input_ids[:, -1])
        # A first run holds the trials of `patch`, and sets whatever the model sets lazily.
        start()
        self._forward()
        self._substitutes = knowledge.substitutes()
        start()
        before = Snapshot([model, self._outside.values(), self.cache])
        if request.device.type == "cpu":
            catalogue.prepare_cpu_for([lambda: record(self._outputs, [], self._substitutes)])
        self._record()
        if not before.is_still(Snapshot([model, self._outside.values(), self.cache])):
            raise NotRecordable("its step changes an attribute, which a replay would not")

        start()
        self.cache.spoil_vacant(self.length)
        rewind()
        got = self._tapes[0].replay()[0].float().nan_to_num(0, 0, 0)
        rewind()
        mask = request.mask
        mask = None if mask is None else torch.cat((mask, torch.ones_like(mask[:, :1])), 1)
        positions = self.cache.position.positions[:, None]
        given = request.step_arguments(self.ids[:, None], twin(request.cache), mask, positions)
        expected = model(**given).logits[:, -1].float().nan_to_num(0, 0, 0)
        difference = float((got - expected).norm() / expected.norm().clamp(min=1e-30))
        exact = (
            all(t.dtype == torch.float32 for t in self.cache.tensors())
            and model.dtype == torch.float32
            and torch.backends.cuda.matmul.fp32_precision != "tf32"
        )
        if not difference <= (_TOLERANCE_IN_FLOAT32 if exact else _TOLERANCE_IN_16_BITS):
            raise NotRecordable(f"a replay's logits differ from the model's by {difference:.1e}")

    def _load(self, request: Request, consume: bool) -> None:
        cache, position = self.cache, self.cache.position
        self.length = int(request.cache.get_seq_length()) if cache.key_layers else 0
        if cache.key_layers and request.mask is not None and request.mask.shape[1] != self.length:
            raise NotRecordable("its attention_mask is not as long as its cache")
        capacity = cache.capacity_for(self.length + 1, self._is_known)
        cache.load(request.cache, self.length, capacity, consume)
        position.lengths.fill_(self.length)
        if request.positions is not None:
            position.positions.copy_(request.positions[:, -1])
        if request.starts is None:
            position.starts.zero_()
        else:
            position.starts.copy_(request.starts)

    def _forward(self) -> Tensor:
        assert self._call is not None
        (model, request), position = self._call, self.cache.position
        try:
            ids, positions = self.ids[:, None], position.positions[:, None]
            given = request.step_arguments(ids, self.cache, self.cache.mask(), positions)
            return model(**given).logits[:, -1]
        finally:
            position.derived.clear()

    def _outputs(self) -> list[Tensor]:
        return [self._forward()]

    def _record(self) -> Tensor:
        self._tape, (logits,) = record(self._outputs, self.cache.tensors(), self._substitutes)
        self._tapes.append(self._tape)
        return logits

    def _resume(self) -> None:
        if self._tape:
            self._tape.pause()
        tensors, self._tape = self.cache.tensors(), None
        for tape in self._tapes:
            if tape.resume(tensors):
                self._tape = tape
                return
            tape.pause()

    def begin(self, model: PreTrainedModel, request: Request) -> None:
        """Takes over from the prompt."""
        self._load(request, consume=not request.cache_is_callers)
        self._call = model, request
        self._resume()

    def run(self) -> Tensor:
        """The logits after `ids`, which the next step overwrites."""
        if self.length >= self.cache.room:
            capacity = self.cache.capacity_for(self.length + 1, self._is_known)
            if self._tape:
                self._tape.pause()  # so that each layer's old tensors are freed in turn
            self.cache.reserve(capacity, kept=self.length)
            self._resume()
        if self.is_stale:
            logits = self._forward()
        else:
            logits = self._tape.replay()[0] if self._tape else self._record()
        self.length += 1
        return logits

    def end(self, length: int) -> None:
        """Gives the first `length` tokens back to the request's cache, if anyone can see that."""
        assert self._call is not None
        request, self._call = self._call[1], None
        if self._tape:
            self._tape.pause()
        large = sum(t.nbytes for t in self.cache.tensors()) > _MOST_IDLE_BYTES
        if request.cache_is_seen:
            self.cache.store(request.cache, length, consume=large)
        if large:
            self.cache.reserve(0)
