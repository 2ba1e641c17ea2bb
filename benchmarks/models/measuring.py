"""What the cases of whole models share."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from torch_metaltile.timing import race

Call = Callable[[], Any]
Row = dict[str, Any]

# The relative RMS difference allowed from the stock model. In bfloat16 a random router's near ties
# fall either way, which moves the logits by some percent; a wrong answer differs by about 1.
LARGEST_DIFFERENCE = 0.25


class Options(NamedTuple):
    device: str
    rivals: Sequence[str]
    rounds: int
    tiny: bool
    # The same model, for llama.cpp.
    gguf: Path | None = None


def checked(ours: Tensor, stock: Tensor) -> float:
    difference = float((ours.float() - stock.float()).norm() / stock.float().norm())
    if not difference <= LARGEST_DIFFERENCE:
        raise AssertionError(f"the answer differs from the stock model's by {difference:.2g}")
    return float(f"{difference:.2g}")


def rounded(seconds: Iterable[float]) -> list[float]:
    """In microseconds."""
    return [float(f"{each * 1e6:.4g}") for each in seconds]


def timed(calls: dict[str, Call], options: Options, expected: Tensor | None = None) -> Row:
    """A rival other than "stock" is dropped if it raises or does not return `expected`."""
    failed = {}
    for name in calls.keys() - {"ours", "stock"}:
        try:
            result = calls[name]()
            if expected is not None:
                checked(result, expected)
        except Exception as error:
            failed[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            del calls[name]
    times = race(calls, options.device, options.rounds, seconds=0.001)
    return {
        "microseconds": {name: rounded(timing) for name, timing in times.items()},
        "failed_rivals": failed,
    }
