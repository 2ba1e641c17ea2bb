"""For work that has to happen for real while torch.compile traces a patched model."""

from collections.abc import Callable
from typing import TypeVar

F = TypeVar("F", bound=Callable[..., object])


def run_while_tracing(function: F) -> F:
    """As `torch.compiler.assume_constant_result`, without the second that importing Dynamo takes.

    The tracer calls the function, whose arguments must be constants, and keeps its result.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
