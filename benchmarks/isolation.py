"""Runs work in other processes, so that a crash or a hang costs only the item that caused it."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

Outcome = dict[str, Any]

# Forking saves importing torch again, but is not safe on a Mac.
CONTEXT: Any = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "fork")


def _serve(work: Callable[[str], Outcome], items: Sequence[str], pipe: Connection) -> None:
    for item in items:
        try:
            pipe.send(work(item))
        except Exception as error:
            # A device may be left unusable, so the next item gets a new process.
            pipe.send({"error": f"{type(error).__name__}: {str(error).strip()[:300]}"})
            return


def _receive(process: Any, pipe: Connection, seconds: float) -> Outcome:
    if not pipe.poll(seconds):
        return {"error": f"no result after {seconds:g} seconds"}
    try:
        return dict(pipe.recv())
    except EOFError:
        process.join()
        code = process.exitcode
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        return {"error": f"the process ended with {cause}"}


def in_processes(
    work: Callable[[str], Outcome], items: Sequence[str], seconds: float
) -> Iterator[tuple[str, Outcome]]:
    """Each item with its outcome, or with {"error": ...}. Items share a process until one fails."""
    waiting = list(items)
    while waiting:
        receiver, sender = CONTEXT.Pipe(duplex=False)
        process = CONTEXT.Process(target=_serve, args=(work, list(waiting), sender))
        process.start()
        sender.close()
        try:
            outcome: Outcome = {}
            while waiting and "error" not in outcome:
                outcome = _receive(process, receiver, seconds)
                yield waiting.pop(0), outcome
        finally:
            process.kill()
            process.join()
