"""A trial: runs a fusion and the module's original code on the same inputs, and compares them.

Both run on a specimen, a small module of the same class that shares nothing with the model.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ... import machine, timing
from ..._native import CompilerError, catalogue
from ...ops import DEVICES
from ...ops.unary import neg
from ..read.blocks import Refusal
from ..read.code import Code, code_of
from .draw import Draw, fill
from .setting import Setting
from .specimens import Arguments, Specimen

# The relative RMS difference allowed. In 16 bits it is six epsilons, since the original rounds
# after every step.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 6 * 2.0**-10, torch.bfloat16: 6 * 2.0**-7}

# These errors say nothing about a fusion: they reach the caller, and the next call tries again.
NO_VERDICT = (CompilerError, torch.OutOfMemoryError, MemoryError)

Forward = Callable[[nn.Module, Tensor, Arguments], object]


class Rivals(NamedTuple):
    """Two calls that do the same work, to be timed against each other."""

    ours: Callable[[], object]
    torch: Callable[[], object]


class Fusion(Protocol):
    """What a trial needs to know of a fusion."""

    fuses: str

    @property
    def specimen(self) -> Specimen: ...

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> object: ...

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals | None:
        """For the matrix-vector kernels: the work on the real weights, and torch's way to do it."""


class Verdict(NamedTuple):
    used: bool
    reason: str


class Disagreement(Exception):
    """The fusion's results are not the original's."""


def in_a_line(error: Exception) -> str:
    cause = "" if isinstance(error, Disagreement | Refusal) else f"{type(error).__name__}: "
    return cause + " ".join(str(error).split())[:300]


def ops_take(setting: Setting) -> bool:
    dtypes = {setting.dtype, setting.weight_dtype}
    return setting.device.type in DEVICES and dtypes <= TOLERANCES.keys()


def must_be_faster(device: torch.device) -> bool:
    """Whether the matrix-vector kernels must beat torch's time: on Apple GPUs they are untuned."""
    return device.type == "mps" and not machine.is_simulated("mps")


def raise_earlier_errors(setting: Setting) -> None:
    """Raises any error that the GPU met in earlier work, such as a bad target of a loss.

    Such an error comes from our next launch, and inside a trial would be blamed on the fusion.
    """
    if setting.device.type != "cpu":
        with _apart(setting):
            x = torch.zeros(1, device=setting.device, dtype=setting.dtype)
            x.cpu()  # waits for this stream alone: another thread may be capturing a graph
            neg(x)


def hold(fusion: Fusion, real: nn.Module, setting: Setting, rehearse: bool) -> Verdict:
    """Holds the trial, and raises if the fusion disagrees or fails.

    With `rehearse` the fusion also runs on the weights of `real`, and is timed if it must be
    faster.
    """
    with _apart(setting):
        code = code_of(type(real))
        try:
            expected = _outcome(fusion, _original, real, code, setting)
        except NO_VERDICT:
            raise
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            reason = "its own code needs other arguments than a trial gives"
            return Verdict(False, f"{reason} ({in_a_line(error)})")
        if setting.device.type == "cpu":
            catalogue.prepare_cpu_for([lambda: _outcome(fusion, fusion.ours, real, code, setting)])
        verdict = Verdict(True, f"agrees to {_compare(fusion, real, setting, expected):.0e}")
        # The real shapes may need other kernels than the specimen's, and decide the speed.
        rivals = fusion.rivals(real, Draw(setting)) if rehearse else None
        if rivals is None:
            return verdict
        if not must_be_faster(setting.device):
            rivals.ours()
            return verdict
        times = timing.race(rivals._asdict(), setting.device.type, rounds=5, seconds=0.004)
    ours, theirs = times["ours"].median, times["torch"].median
    figures = f"ours takes {ours * 1e6:.0f} us, torch's route {theirs * 1e6:.0f} us"
    return Verdict(ours <= theirs, f"{verdict.reason}; {figures}")


def _original(module: nn.Module, x: Tensor, given: Arguments) -> object:
    # Transformers would warn that the model runs on its slow code, which only this specimen does.
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    was, logger.disabled = logger.disabled, True
    try:
        return module.forward(x, **given)
    finally:
        logger.disabled = was


def _compare(fusion: Fusion, real: nn.Module, setting: Setting, expected: list[object]) -> float:
    code, tolerance = code_of(type(real)), _tolerance(setting)

    ours = _outcome(fusion, fusion.ours, real, code, setting)
    if _outline(ours) != _outline(expected):
        raise Disagreement("its results or calls differ in form from the original's")
    difference = _difference(ours, expected)
    if not difference <= tolerance and setting.device.type == "mps":
        # Several of torch's own MPS ops have been wrong, so the CPU decides.
        on_cpu = setting._replace(device=torch.device("cpu"))
        difference = _difference(ours, expected := _outcome(fusion, _original, real, code, on_cpu))
    is_rounded = setting.autocast is not None or setting.dtype != torch.float32
    if not difference <= tolerance and is_rounded and setting.gradients:
        # A few sums, such as the gradient of the heads' decays, do not average rounding out.
        wide = setting._replace(dtype=torch.float32, weight_dtype=torch.float32, autocast=None)
        _compare(fusion, real, wide, _outcome(fusion, _original, real, code, wide))
        difference = _difference(ours, expected, vectors=False)
    if not difference <= tolerance:
        raise Disagreement(f"differs from the original by {difference:.1e}, over {tolerance:.1e}")
    return difference


def _outcome(
    fusion: Fusion, forward: Forward, real: nn.Module, code: Code, setting: Setting
) -> list[object]:
    """The results of one call of a specimen, the arguments that its mocks got, and gradients."""
    with torch.device("meta"):
        specimen = fusion.specimen.build(real, setting)
    fill(specimen, setting, unpacked=forward is _original)
    draw = Draw(setting)
    x, given = fusion.specimen.example(specimen, code, draw)
    autocast = setting.autocast
    with torch.autocast(setting.device.type, autocast, autocast is not None, cache_enabled=False):
        results = tree_leaves([forward(specimen, x, given), draw.calls])
    outputs = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
    if outputs:
        leaves = [*draw.inputs, *(each for each in specimen.parameters() if each.requires_grad)]
        drawn = [draw.normal(*y.shape).to(y.dtype) for y in outputs]
        # Those of losses are positive: two that happened to cancel would leave only rounding.
        incoming = [each if each.dim() else 1 + each.tanh() / 2 for each in drawn]
        results += torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)
    return [y.detach().cpu() if isinstance(y, Tensor) else y for y in results]


@contextlib.contextmanager
def _apart(setting: Setting) -> Iterator[None]:
    """Shields the block from the caller's checkpointing, autocast, inference and dispatch modes."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.set_grad_enabled(setting.gradients),
        torch.autocast(setting.device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def _tolerance(setting: Setting) -> float:
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(setting.device.type)
    products = backend.matmul.fp32_precision if backend else ""
    reduced = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(products)
    dtypes = setting.dtype, setting.weight_dtype, setting.autocast, reduced
    return max(TOLERANCES[dtype] for dtype in dtypes if dtype)


def _outline(values: list[object]) -> list[object]:
    return [(y.dtype, tuple(y.shape)) if isinstance(y, Tensor) else y for y in values]


def _difference(ours: list[object], theirs: list[object], vectors: bool = True) -> float:
    """The largest relative RMS difference, or NaN."""
    errors = [
        (got.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
        for got, expected in zip(ours, theirs, strict=True)
        if isinstance(got, Tensor) and isinstance(expected, Tensor) and (vectors or got.dim() > 1)
    ]
    return float(torch.stack(errors).max())
