"""The recorded steps that a model keeps between calls of `generate`."""

import contextlib
import threading
from collections.abc import Hashable, Iterator

from transformers import PreTrainedModel

from ..replay import NotRecordable
from .request import Knowledge, Request
from .snapshot import Snapshot
from .step import Step, setting_of

# Enough for a few batch sizes, or for adapters that take turns.
_MOST_STEPS = 4


class Recordings:
    def __init__(self) -> None:
        # Those that no thread is using, the latest first, each with its setting.
        self._idle: list[tuple[Hashable, Step]] = []
        # The last attempt that failed, which is not made again while all stays the same.
        self._refused: tuple[Hashable, Snapshot, str] | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def begun(
        self, model: PreTrainedModel, request: Request, knowledge: Knowledge
    ) -> Iterator[Step]:
        """Lends a step that has taken over from the prompt. One that an error ends is not kept."""
        setting = setting_of(request)
        with self._lock:
            fitting = (pair for pair in self._idle if pair[0] == setting and pair[1].fits(model))
            if pair := next(fitting, None):
                self._idle.remove(pair)
        if pair:
            step = pair[1]
            step.begin(model, request, knowledge)
        else:
            step = self._begin_new(setting, model, request, knowledge)
        yield step
        if step.left_because:
            return
        with self._lock:
            for _, latest in self._idle[:1]:
                latest.rest()
            self._idle = [(setting, step), *self._idle][:_MOST_STEPS]

    def _begin_new(
        self, setting: Hashable, model: PreTrainedModel, request: Request, knowledge: Knowledge
    ) -> Step:
        outside = knowledge.audit(model)
        if self._refused:
            then, snapshot, reason = self._refused
            if then == setting and snapshot.is_still(Snapshot(model, outside.values())):
                raise NotRecordable(reason)
        try:
            step = Step(model, request, knowledge.is_known, outside)
            step.begin(model, request, knowledge)
        except NotRecordable as refusal:
            self._refused = setting, Snapshot(model, outside.values()), str(refusal)
            raise
        return step
