"""Knows a function that cannot be traced, such as eager attention, by the code that it copies."""

import importlib
import inspect
import operator
from collections.abc import Callable
from types import CodeType, FunctionType

from ..tracing import run_while_tracing
from .architectures import LLAMA, Architecture, architecture_of
from .code import author_of, code_of, names_in


def _outline(code: CodeType, doc: object) -> object:
    constants = [_outline(c, None) if isinstance(c, CodeType) else c for c in code.co_consts]
    return (
        code.co_code,
        code.co_names,
        code.co_varnames,
        [None if c is doc else c for c in constants],
    )


def _is_copy(function: object, original: object) -> bool:
    """Whether the two have the same instructions, and so have the functions that they name."""
    if function is original:
        return True
    if not isinstance(function, FunctionType) or not isinstance(original, FunctionType):
        return False
    ours, theirs = (
        (_outline(f.__code__, f.__doc__), f.__defaults__, f.__closure__)
        for f in (function, original)
    )
    named = names_in(original.__code__) & original.__globals__.keys() - {original.__name__}
    return ours == theirs and all(
        _is_copy(function.__globals__.get(name), original.__globals__[name]) for name in named
    )


def _described(subject: Callable[..., object], folder: str, path: str) -> Architecture | None:
    code = code_of(subject)
    author = code.stock.__module__ if isinstance(subject, type) else author_of(subject)
    if (own := architecture_of(author)) is not None:
        return own if code.refusal is None else None
    home = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    original = operator.attrgetter(path)(home)
    if code_of(original).refusal is not None:
        return None
    if not isinstance(subject, type):
        return LLAMA if _is_copy(subject, original) else None
    return LLAMA if _is_copy(code.function, inspect.unwrap(original.forward)) else None


@run_while_tracing
def eager_obeys(function: Callable[..., object]) -> tuple[str, ...] | None:
    """The further keywords that an eager attention function obeys. None if it is not known."""
    described = _described(function, "llama", "eager_attention_forward")
    return described.eager_obeys if described else None


@run_while_tracing
def rotary_tables(cls: type) -> tuple[bool, bool] | None:
    """Whether a rotary embedding's tables are float32, and whether half. None if unknown."""
    described = _described(cls, "llama", "LlamaRotaryEmbedding")
    return (described.float32_tables, described.half_tables) if described else None


@run_while_tracing
def has_usual_loop(experts: type) -> bool:
    """Whether the eager forward of these experts computes what transformers' other functions do."""
    in_library = code_of(experts).stock.__module__.startswith("transformers.")
    return in_library or _described(experts, "mixtral", "MixtralExperts") is not None
