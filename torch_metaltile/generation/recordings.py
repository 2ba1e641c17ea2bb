"""The recorded steps that a model keeps between calls of `generate`."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

from ..replay import NotRecordable
from .request import Knowledge, Request
from .snapshot import Snapshot
from .step import Step, setting_of

# Enough for a few batch sizes, or for adapters that take turns.
_MOST_STEPS = 4


@dataclass
class _Recordings:
    # Those that no thread is using, the latest first, each with its setting.
    idle: list[tuple[Hashable, Step]] = field(default_factory=list)
    # The last attempt that failed, which is not made again while all stays the same.
    refused: tuple[Hashable, Snapshot, str] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_by_model: "weakref.WeakKeyDictionary[nn.Module, _Recordings]" = weakref.WeakKeyDictionary()


def forget(model: nn.Module) -> None:
    _by_model.pop(model, None)


@contextlib.contextmanager
def step_for(model: PreTrainedModel, request: Request, knowledge: Knowledge) -> Iterator[Step]:
    """Lends a step for the model as it is now. One that an error interrupts is not kept."""
    recordings, setting = _by_model.setdefault(model, _Recordings()), setting_of(request)
    with recordings.lock:
        fitting = (pair for pair in recordings.idle if pair[0] == setting and pair[1].fits(model))
        if pair := next(fitting, None):
            recordings.idle.remove(pair)
    step = pair[1] if pair else _new_step(recordings, setting, model, request, knowledge)
    yield step
    if step.is_stale:
        return
    with recordings.lock:
        for _, latest in recordings.idle[:1]:
            latest.cache.reserve(0)
        recordings.idle = [(setting, step), *recordings.idle][:_MOST_STEPS]


def _new_step(
    recordings: _Recordings,
    setting: Hashable,
    model: PreTrainedModel,
    request: Request,
    knowledge: Knowledge,
) -> Step:
    outside = knowledge.audit(model)
    if recordings.refused:
        then, snapshot, reason = recordings.refused
        if then == setting and snapshot.is_still(Snapshot([model, outside.values()])):
            raise NotRecordable(reason)
    try:
        return Step(model, request, knowledge, outside)
    except NotRecordable as refusal:
        recordings.refused = setting, Snapshot([model, outside.values()]), str(refusal)
        raise
