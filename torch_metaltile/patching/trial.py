"""Tries a replacement against the original, at its first use in each setting."""

import contextlib
import uuid
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from .. import machine, timing
from . import specimens
from .families import Family

# Device, dtype, the weights' dtype, autocast's dtype, whether gradients are on, and the tokens
# of a decode route (otherwise 0). A bare tuple, since one is made at every call.
Setting = tuple[torch.device, torch.dtype, torch.dtype, torch.dtype | None, bool, int]

DECODE_ROUTES = ("attention", "feed_forward", "decode")
DEVICES = ("cpu", "cuda", "mps")
# Relative RMS difference. In 16 bits it is six epsilons: the original rounds after every step.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 6 * 2.0**-10, torch.bfloat16: 6 * 2.0**-7}


class PatchWarning(UserWarning):
    """A replacement failed its trial, and the original runs in its place."""


class Verdict(NamedTuple):
    used: bool
    reason: str


class Disagreement(Exception):
    pass


def setting_of(x: Tensor, weight_dtype: torch.dtype) -> Setting:
    device = x.device
    autocast = None
    if torch._C._is_any_autocast_enabled() or x.is_mps:  # which leaves out MPS
        kind = device.type
        if kind in DEVICES and torch.is_autocast_enabled(kind):
            autocast = torch.get_autocast_dtype(kind)
    return device, x.dtype, weight_dtype, autocast, torch.is_grad_enabled(), 0


def describe(setting: Setting, route: str) -> str:
    device, dtype, weight_dtype, autocast, grad, tokens = setting
    parts = [
        f"{device} {dtype}",
        f"{weight_dtype} weights" if weight_dtype != dtype else "",
        f"autocast to {autocast}" if autocast else "",
        "with gradients" if grad else "",
        f"{tokens} token{'s' * (tokens > 1)}" if tokens else "",
        "prompts" if route in DECODE_ROUTES and not tokens else "",
    ]
    return ", ".join(filter(None, parts)).replace("torch.", "")


_TRIALS: "weakref.WeakValueDictionary[str, Trial]" = weakref.WeakValueDictionary()


def _passed_while_tracing(token: str, *setting: Any) -> bool:
    return _TRIALS[token].decide(setting, None)


# As `torch.compiler.assume_constant_result`, without its second spent importing the compiler:
# the tracer runs the function for real, so a first use under torch.compile is tried too.
_passed_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Trial:
    """One route of one class's replacement, and its verdict in each setting met so far."""

    def __init__(
        self,
        kind: Any,
        cls: type,
        family: Family,
        variant: str,
        blueprint: tuple[Any, ...],
        route: str,
        peers: dict[Any, "Trial"],
    ) -> None:
        self.kind = kind
        self.cls = cls
        self.family = family
        self.blueprint = blueprint
        self.route = route
        self.peers = peers
        self.name = f"{cls.__name__} ({variant})" if variant else cls.__name__
        self.fuses: str = kind.routes[route]
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.verdicts: dict[Setting, Verdict] = {}
        self.warned = False
        self.token = uuid.uuid4().hex
        _TRIALS[self.token] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may be loaded on another machine."""
        vars(self).update(state)
        self._start_afresh()

    def passed(self, setting: Setting, real: Any = None) -> bool:
        """A decode route also takes the `real` fusion, to run on its weights."""
        if torch.compiler.is_dynamo_compiling():
            return _passed_while_tracing(self.token, *setting)
        verdict = self.verdicts.get(setting)
        return self.decide(setting, real) if verdict is None else verdict.used

    def decide(self, setting: Setting, real: Any) -> bool:
        if setting in self.verdicts:
            return self.verdicts[setting].used
        device, dtype, weight_dtype, _, _, tokens = setting
        if device.type not in DEVICES or not {dtype, weight_dtype} <= TOLERANCES.keys():
            self.verdicts[setting] = Verdict(False, "the ops do not take this device or dtype")
            return False
        if tokens and real is None and must_be_faster(device):
            return False
        try:
            with _apart(setting):
                verdict = Verdict(True, f"agrees to {self._compare(setting):.0e}")
                if real is not None:
                    verdict = self._rehearse(real, setting, verdict)
        except Exception as error:
            cause = "" if isinstance(error, Disagreement) else f"{type(error).__name__}: "
            verdict = Verdict(False, cause + " ".join(str(error).split())[:300])
        else:
            self.verdicts[setting] = verdict
            return verdict.used
        self.verdicts[setting] = verdict
        if not self.warned:
            self.warned = True
            warnings.warn(
                f"torch_metaltile: {self.name} runs without '{self.fuses}' on "
                f"{describe(setting, self.route)}: {verdict.reason}",
                PatchWarning,
                stacklevel=2,
            )
        return False

    def _compare(self, setting: Setting) -> float:
        """The largest difference on a specimen, which shares nothing with the model."""
        from .install import install

        device, dtype, weight_dtype, autocast, _, tokens = setting
        with torch.device("meta"):
            specimen = self.kind.specimen(self.cls, self.blueprint)
        specimens.fill(specimen, device, weight_dtype)
        fusion = self.kind(specimen, self.cls, self.family)

        def outcome(forward: Any) -> list[Any]:
            draw = specimens.Draw(device, dtype, tokens)
            x, given = fusion.example(specimen, draw)
            with torch.autocast(device.type, autocast, autocast is not None, cache_enabled=False):
                result = forward(specimen, x, given, self.route)
            return _with_gradients(tree_leaves([result, draw.calls]), specimen, draw)

        theirs = outcome(fusion.theirs)
        for child in specimen.children():
            install(child, self.peers)
        return _difference(outcome(fusion.ours), theirs, _tolerance(setting))

    def _rehearse(self, real: Any, setting: Setting, verdict: Verdict) -> Verdict:
        """The real shapes may need other kernels than the specimen's, and decide the speed."""
        device, dtype, *_, tokens = setting
        rivals = real.rivals(real.module(), specimens.Draw(device, dtype, tokens), self.route)
        if not must_be_faster(device):
            rivals["ours"]()
            return verdict
        times = timing.race(rivals, device.type, rounds=5, seconds=0.004)
        ours, theirs = times["ours"].median, times["torch"].median
        figures = f"ours takes {ours * 1e6:.0f} us, torch's route {theirs * 1e6:.0f} us"
        return Verdict(ours <= theirs, f"{verdict.reason}; {figures}")


def must_be_faster(device: torch.device) -> bool:
    """The matrix-vector kernels are not tuned on Apple GPUs, so there they have to win a race."""
    return device.type == "mps" and not machine.is_simulated("mps")


@contextlib.contextmanager
def _apart(setting: Setting) -> Iterator[None]:
    """Out of sight of the caller's checkpointing, inference mode and dispatch modes."""
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.set_grad_enabled(setting[4]),
        torch.autocast(setting[0].type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def _with_gradients(results: list[Any], specimen: nn.Module, draw: specimens.Draw) -> list[Any]:
    outputs = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
    if not outputs:
        return results
    leaves = [*draw.inputs, *specimen.parameters()]
    incoming = [draw.normal(*y.shape).to(y.dtype) for y in outputs]
    return [*results, *torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)]


def _tolerance(setting: Setting) -> float:
    device, dtype, weight_dtype, autocast, *_ = setting
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    products = backend.matmul.fp32_precision if backend else ""
    reduced = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(products)
    return max(TOLERANCES[each] for each in (dtype, weight_dtype, autocast, reduced) if each)


def _difference(ours: list[Any], theirs: list[Any], tolerance: float) -> float:
    def outline(values: list[Any]) -> list[Any]:
        return [(y.dtype, tuple(y.shape)) if isinstance(y, Tensor) else y for y in values]

    if outline(ours) != outline(theirs):
        raise Disagreement("its results or calls differ in form from the original's")
    largest = 0.0
    for got, expected in zip(ours, theirs, strict=True):
        if isinstance(got, Tensor):
            got, expected = got.detach().cpu().float(), expected.detach().cpu().float()
            error = float((got - expected).norm() / expected.norm().clamp(min=1e-30))
            if not error <= tolerance:
                raise Disagreement(
                    f"differs from the original by {error:.1e}, over {tolerance:.0e}"
                )
            largest = max(largest, error)
    return largest
