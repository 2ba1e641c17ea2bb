"""Has torch.compile run a function on real objects while it traces, in place of tracing it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])
Argument = TypeVar("Argument")
Result = TypeVar("Result")

_results = SimpleNamespace()
_names: dict[object, str] = {}


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, without the second that importing Dynamo takes.

    The tracer calls the function, whose arguments must be constants, and keeps its result.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def is_exporting() -> bool:
    """Torch's, which its 2.11 tracer would take to be true under torch.compile too."""
    return torch.compiler.is_exporting()


def guarded_result(function: Callable[[Argument], Result], argument: Argument) -> Result:
    """Calls the function for real. Unlike with a constant, Dynamo guards on the result's parts."""
    return getattr(_results, _store(function, argument))


def _key_of(part: object) -> object:
    return id(part) if isinstance(part, type) else part


@run_while_tracing
def _store(function: Callable[[Argument], Result], argument: Argument) -> str:
    # Each result is an attribute, and not an item of a dict, whose size Dynamo would guard on.
    key = tuple(map(_key_of, argument)) if isinstance(argument, tuple) else id(argument)
    name = _names.setdefault((function, key), f"{function.__name__}_{len(_names)}")
    setattr(_results, name, function(argument))
    return name
