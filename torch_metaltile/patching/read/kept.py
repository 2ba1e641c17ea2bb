"""Caches what was read from the modules, from one step of `generate` to the next.

Reading them anew takes a fifth of a step's time in Python. The cached readings hold weights, so
none is kept once `generate` has returned.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from .code import author_of
from .modules import has_hook, is_recording

T = TypeVar("T")

# The arguments of `generate` that run the caller's code between steps, which may change the model.
_CALLBACKS = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "custom_generate",
)


class _Readings(dict[Hashable, Any]):
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @functools.cached_property
    def may_be_kept(self) -> bool:
        """Found when it is first asked, which a replay never does."""
        return not any(map(has_hook, self._model.modules()))


_kept: ContextVar[_Readings | None] = ContextVar("kept readings", default=None)


@contextlib.contextmanager
def keeping_readings(model: nn.Module, arguments: Mapping[str, object]) -> Iterator[None]:
    """Turns the cache on for one `generate`, unless a callback or hook could change the model."""
    streamer = arguments.get("streamer")
    has_callbacks = any(map(arguments.get, _CALLBACKS)) or (
        streamer is not None and not author_of(streamer).startswith("transformers.")
    )
    token = _kept.set(None if has_callbacks else _Readings(model))
    try:
        yield
    finally:
        _kept.reset(token)


def may_change() -> bool:
    """Whether the caller's code may run between the steps of this call of `generate`."""
    return _kept.get() is None


def kept(key: Hashable, read: Callable[[], T]) -> T:
    """What `read` returns, or returned earlier in this call of `generate`."""
    readings = None if is_dynamo_compiling() else _kept.get()
    if readings is None or is_recording() or not readings.may_be_kept:
        return read()
    if key not in readings:
        readings[key] = read()
    return readings[key]
