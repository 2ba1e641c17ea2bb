"""What `patch` did, and how each replacement has fared since."""

from collections import Counter
from dataclasses import dataclass, field

from .trial import Trial, Verdict, describe


@dataclass(repr=False)
class Report:
    """It is live: trials happen at first use, so print it after running the model."""

    # How many modules each trial speaks for.
    trials: Counter[Trial] = field(default_factory=Counter)
    # How many modules of a class stay as they were, and why.
    left: Counter[tuple[str, str]] = field(default_factory=Counter)

    def verdicts(self) -> list[tuple[str, str, str, Verdict]]:
        """The class, the fusion, the setting and the verdict of every trial so far."""
        return [
            (trial.name, trial.fuses, describe(setting, trial.route), verdict)
            for trial in self.trials
            for setting, verdict in trial.verdicts.items()
        ]

    def __repr__(self) -> str:
        lines = [] if self.trials else ["Nothing was patched."]
        for trial, count in self.trials.items():
            unused = "" if trial.verdicts else " (not used yet)"
            lines.append(f"{count} x {trial.name}: {trial.fuses}{unused}")
            lines += [
                f"    {describe(setting, trial.route)}: {'' if used else 'NOT '}in use, {reason}"
                for setting, (used, reason) in trial.verdicts.items()
            ]
        lines += [f"{n} x {name}: left as it was, {why}" for (name, why), n in self.left.items()]
        return "\n".join(lines)
