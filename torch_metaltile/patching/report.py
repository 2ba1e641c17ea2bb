"""The report that `patch` returns: what runs fused, and why the rest does not."""

import re
import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from .admit.ledger import Ledger, Subject, subject_of
from .admit.setting import Setting
from .admit.trial import Verdict
from .generating import has_loop
from .read.blocks import Refusal
from .read.code import OUR_FORWARD, PATCH, author_of, notice_replaced_code, wrappers_of
from .read.modules import ALL_ARE_CALLED, all_must_be_called, from_hub, own_code
from .run.route import Block, Patch, Route
from .run.routes import routes_of

# The names of classes that a user would expect to be fused. The report lists those that are not.
_NOTABLE = re.compile(r"RMSNorm|LayerNorm|MLP$|Attention$|DeltaNet$|Experts$|DecoderLayer$|LM$")
# Those of these packages wrap other modules, or run our ops already.
_NOT_LEFT = ("peft.", "torch_metaltile.nn")
_NO_WRAPPERS = {"torch", "torch_metaltile", "transformers", "functools"}


@dataclass
class Row:
    """One fusion, for the modules of one class and variant."""

    name: str
    fuses: str
    when: str
    modules: int = 0
    # For each reason, how many of the modules cannot use it as they are now.
    refusals: Counter[str] = field(default_factory=Counter)
    # Who has wrapped the modules' forward, and so decides which calls reach ours.
    wrappers: set[str] = field(default_factory=set)
    verdicts: dict[Setting, Verdict] = field(default_factory=dict)

    def state(self) -> str:
        used = {verdict.used for verdict in self.verdicts.values()}
        if self.refusals.total() == self.modules or used == {False}:
            return "off"
        return "used" if used else "ready"

    def lines(self) -> list[str]:
        lines = [f"NOT in use on {count}: {reason}" for reason, count in self.refusals.items()]
        if self.refusals.total() < self.modules:
            # Settings that differ only in their form have one line, unless their verdicts differ.
            tried = {(str(setting), used): why for setting, (used, why) in self.verdicts.items()}
            lines += [
                f"{name}: {'' if used else 'NOT '}in use, {why}"
                for (name, used), why in tried.items()
            ]
            if not self.verdicts:
                wrapped = (
                    f"; none has come through the forward of {' and '.join(sorted(self.wrappers))}"
                )
                when = self.when or "calls that reach this module"
                lines.append(f"ready, for {when}{wrapped if self.wrappers else ''}")
        return [f"{self.modules} x {self.name}: {self.fuses}", *(f"    {line}" for line in lines)]


class Report:
    """What is fused in a model, and why the rest is not.

    It is live: each printing looks at the modules anew, and shows the trials that have run by then.
    """

    def __init__(self, model: nn.Module) -> None:
        # Weak references, so that a report does not keep the weights of a deleted model.
        self._patched: list[tuple[weakref.ref[nn.Module], Patch, list[Subject]]] = []
        # How many modules stay as they were, by their class's name and the reason.
        self.left: Counter[tuple[str, str]] = Counter()
        # What `mt.load` could not keep as small as it was stored.
        self._loading: str = getattr(model, "load_report", "")
        self._generators: list[tuple[str, Ledger]] = []
        for module in model.modules():
            cls = type(module)
            if patch := vars(module).get(PATCH):
                subjects = [subject_of(route, module) for route in patch.routes]
                self._patched.append((weakref.ref(module), patch._replace(kept={}), subjects))
                if has_loop(cls):
                    self._generators.append((cls.__name__, patch.ledger))
            is_served = cls.__module__.startswith(_NOT_LEFT) or "experts" in module._modules
            if not (patch and patch.routes) and not is_served and _NOTABLE.search(cls.__name__):
                self.left[cls.__name__, _why_left(module)] += 1

    def rows(self) -> list[Row]:
        notice_replaced_code()
        rows: dict[Subject, Row] = {}
        for reference, earlier, subjects in self._patched:
            module = reference()
            ledger = (earlier if module is None else vars(module).get(PATCH) or earlier).ledger
            for subject, route in zip(subjects, earlier.routes, strict=True):
                if not (route.concerns(module) or subject in ledger.verdicts):
                    continue
                row = rows.setdefault(subject, Row(subject.name, route.fuses, route.when))
                row.modules += 1
                row.verdicts |= ledger.verdicts.get(subject, {})
                if module is not None and (reason := _refusal(module, route)):
                    row.refusals[reason] += 1
                elif module is not None and "forward" in vars(module):
                    authors = (author_of(each) for each in wrappers_of(module.forward))
                    row.wrappers |= {author.partition(".")[0] for author in authors} - _NO_WRAPPERS
        return list(rows.values())

    def _summary(self, rows: list[Row]) -> str:
        states = Counter(row.state() for row in rows)
        counts = ", ".join(f"{states[state]} {state}" for state in ("used", "ready", "off"))
        return f"Fusions: {counts}. Modules left as they were: {self.left.total()}."

    def __repr__(self) -> str:
        rows = self.rows()
        lines = [self._summary(rows)] if rows else []
        lines += [line for row in rows for line in row.lines()]
        for name, ledger in self._generators:
            lines.append(f"1 x {name}: generate, with its step recorded and replayed")
            outcomes = ledger.generations or ("ready, for greedy choice and sampling",)
            lines += [f"    earlier: {outcome}" for outcome in outcomes[:-1]]
            lines.append(f"    {outcomes[-1]}")
        lines = lines or ["Nothing was patched."]
        lines += [
            f"{count} x {name}: left as it was, since {reason}"
            for (name, reason), count in self.left.items()
        ]
        return "\n".join(lines + self._loading.splitlines())


def _why_left(module: nn.Module) -> str:
    try:
        routes_of(module)
    except Refusal as refusal:
        return str(refusal)
    return "it was not like this when the model was patched"


def _refusal(module: nn.Module, route: Route[Block]) -> str | None:
    ours = getattr(module, OUR_FORWARD, None)
    if not vars(module).get(PATCH):
        return "it has been unpatched"
    if ours is None:
        return f"its class has been changed to {type(module).__name__}"
    if "forward" in vars(module) and ours not in wrappers_of(module.forward):
        author = "the Hub" if from_hub(module) else author_of(module.forward)
        return f"it has its own forward, from {author}"
    if all_must_be_called():
        return ALL_ARE_CALLED
    try:
        route.read(module, own_code(module, "it"))
    except Refusal as refusal:
        return str(refusal)
    return None
