"""What the trial of a recorded step needs: to leave no trace, and to compare two results."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .._native import CompilerError
from ..replay import NotRecordable
from .request import Outside

# The relative RMS difference allowed between a replay's logits and those of the model on its own
# cache. In 16 bits a router's near tie can fall either way; a wrong mask gives about 1.
_TOLERANCE_IN_FLOAT32, _TOLERANCE_IN_16_BITS = 5e-4, 0.3


class Effects:
    """What steps do besides their results, from now on."""

    def __init__(self, model: PreTrainedModel, outside: Outside, device: torch.device) -> None:
        self._generator = torch if device.type == "cpu" else torch.get_device_module(device)
        self._device = () if device.type == "cpu" else (device,)
        self._random_state = self._generator.get_rng_state(*self._device)
        self._restore = outside.saved(model)
        # Assumed, until a tape shows otherwise.
        self.are_random = True
        self.wrote_tensor = False

    def take_back(self) -> None:
        # Not needlessly, since another thread may be drawing too.
        if self.are_random:
            self._generator.set_rng_state(self._random_state, *self._device)
        self.wrote_tensor |= self._restore()


@contextlib.contextmanager
def effects_taken_back(
    model: PreTrainedModel, outside: Outside, device: torch.device
) -> Iterator[Effects]:
    """An error of the model's in the block becomes `NotRecordable`."""
    effects = Effects(model, outside, device)
    try:
        yield effects
    except (NotRecordable, CompilerError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise NotRecordable(
            f"its code fails on a cache of fixed size, with {type(error).__name__}: {cause}"
        ) from error
    finally:
        effects.take_back()


def compare(got: Tensor, expected: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    got, expected = (logits.float().nan_to_num(0, 0, 0) for logits in (got, expected))
    difference = float((got - expected).norm() / expected.norm().clamp(min=1e-30))
    exact = set(dtypes) == {torch.float32} and torch.backends.cuda.matmul.fp32_precision != "tf32"
    if not difference <= (_TOLERANCE_IN_FLOAT32 if exact else _TOLERANCE_IN_16_BITS):
        raise NotRecordable(f"a replay's logits differ from the model's by {difference:.1e}")
