"""Remembers which fusions of one patched model passed their trials, and starts missing trials.

A trial (trial.py) compares a fusion with the module's own code.
"""

import itertools
import warnings
import weakref
from typing import NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..read import code
from ..tracing import run_while_tracing
from . import trial
from .setting import Setting
from .trial import Fusion, Verdict


class PatchWarning(UserWarning):
    """A fusion failed its trial and the original runs in its place, or there is nothing to fuse."""


class Subject(NamedTuple):
    """What a verdict is about: one fusion, for all modules of one original class and variant."""

    stock: type
    variant: str
    fusion: type[Fusion]

    @property
    def name(self) -> str:
        return f"{self.stock.__name__} ({self.variant})" if self.variant else self.stock.__name__


def subject_of(fusion: Fusion, module: nn.Module) -> Subject:
    return Subject(code.code_of(type(module)).stock, fusion.specimen.variant(module), type(fusion))


_numbers = itertools.count()
_ledgers: "weakref.WeakValueDictionary[str, Ledger]" = weakref.WeakValueDictionary()


class Ledger:
    def __init__(self) -> None:
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.verdicts: dict[Subject, dict[Setting, Verdict]] = {}
        # How the last calls of `generate` ran, each way once, the latest last.
        self.generations: tuple[str, ...] = ()
        self._warned: set[Subject] = set()
        self._for_code = code.known
        # `_admits_while_tracing` finds the ledger by this name: Dynamo can pass it only constants.
        self._name = f"ledger {next(_numbers)}"
        _ledgers[self._name] = self

    def admits(self, fusion: Fusion, module: nn.Module, stock: type, setting: Setting) -> bool:
        """Whether the fusion may run."""
        subject = stock, fusion.specimen.variant(module), type(fusion)
        if is_dynamo_compiling():
            return _admits_while_tracing(self._name, *subject, *setting)
        if self._for_code is code.known:
            known = self.verdicts.get(subject)  # type: ignore[call-overload]
            if known is not None and (verdict := known.get(setting)) is not None:
                return verdict.used
        return self._decide(Subject(*subject), setting, module, rehearse=True)

    def _decide(self, subject: Subject, setting: Setting, real: nn.Module, rehearse: bool) -> bool:
        """Holds the trial if there is no verdict yet.

        `rehearse` lets it also run on the weights of `real`, which is not done while Dynamo traces.
        A fusion that has to be timed on those weights is then left unused, with no verdict.
        """
        if self._for_code is not code.known:
            self._for_code, self.verdicts = code.known, {}
        known = self.verdicts.setdefault(subject, {})
        if setting in known:
            return known[setting].used
        if not trial.ops_take(setting):
            known[setting] = Verdict(False, "the ops do not take this device or dtype")
            return False
        if setting.tokens and not rehearse and trial.must_be_faster(setting.device):
            return False
        if setting.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False  # a trial reads the device, which a capture forbids
        trial.raise_earlier_errors(setting)
        try:
            known[setting] = trial.hold(subject.fusion(), real, setting, rehearse)
        except trial.NO_VERDICT:
            raise
        except Exception as error:
            known[setting] = Verdict(False, trial.in_a_line(error))
            self._warn(subject, setting, known[setting].reason)
        return known[setting].used

    def note_generation(self, outcome: str) -> None:
        earlier = [each for each in self.generations if each != outcome]
        self.generations = (*earlier[-3:], outcome)

    def _warn(self, subject: Subject, setting: Setting, reason: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            message = f"{subject.name} runs without '{subject.fusion.fuses}' on {setting}: {reason}"
            warnings.warn(f"torch_metaltile: {message}", PatchWarning, stacklevel=2)


@run_while_tracing
def _admits_while_tracing(
    name: str, stock: type, variant: str, fusion: type[Fusion], *setting: object
) -> bool:
    ledger, subject, specimen = _ledgers[name], Subject(stock, variant, fusion), fusion().specimen
    alike = (m for m in ledger.modules if code.code_of(type(m)).stock is stock)
    real = next((m for m in alike if specimen.variant(m) == variant), None)
    return real is not None and ledger._decide(subject, Setting._make(setting), real, False)
