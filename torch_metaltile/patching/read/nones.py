"""Notices a traced forward's `is None` on a result, which no stand-in is told of.

A child may return None, or a tuple that holds it, and the forward would then take another branch.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from .blocks import Refusal
from .symbols import Symbol, instruction_in, instructions


@functools.lru_cache(1024)
def _tested(code: CodeType) -> frozenset[str | int]:
    """The variables that it tests, and the offsets of other instructions whose results it tests."""
    found, steps = set[str | int](), [s for s in instructions(code) if s.opname != "EXTENDED_ARG"]
    for step, test, last in zip(steps, steps[1:], steps[2:], strict=False):
        if test.opname.endswith("_NONE") or last.opname == "IS_OP":
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            found.add(name if "_FAST" in step.opname or "_DEREF" in step.opname else step.offset)
    return frozenset(found)


def _require_sure(value: object) -> None:
    node = value._node if type(value) is Symbol else None
    if node and node.op in ("call", "untupled", "getitem", "update") and node.kind != "linear":
        raise Refusal("tests whether a result is None")


def _at_each_line(frame: FrameType, event: str, result: object) -> Any:
    for name in frame.f_locals.keys() & _tested(frame.f_code):
        _require_sure(frame.f_locals[name])
    return _at_return(frame, event, result) and _at_each_line


def _at_return(frame: FrameType, event: str, result: object) -> Any:
    caller = frame.f_back
    if event == "return" and caller and instruction_in(caller).offset in _tested(caller.f_code):
        _require_sure(result)
    return _at_return


@contextlib.contextmanager
def refusing_tests_for_none(is_traced: Callable[[FrameType], bool]) -> Iterator[None]:
    def at_call(frame: FrameType, event: str, _: object) -> Any:
        if is_traced(frame):
            return _at_each_line
        return _at_return if frame.f_back and is_traced(frame.f_back) else None

    before = sys.gettrace()
    sys.settrace(at_call)
    try:
        yield
    finally:
        sys.settrace(before)
