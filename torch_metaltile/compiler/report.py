"""Counts what the torch.compile backend fused, and what it left alone and why."""

from collections import Counter
from dataclasses import dataclass, field


# Compared by identity: Dynamo reuses compiled code when the options are equal, which would leave a
# new report empty.
@dataclass(eq=False)
class Report:
    """`fused` counts the ops put in, by name; `left` the near misses, by name and reason."""

    graphs: int = 0
    fused: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, other: "Report") -> None:
        self.graphs += other.graphs
        self.fused += other.fused
        self.left += other.left

    def __str__(self) -> str:
        lines = [f"metaltile: {self.fused.total()} fused in {self.graphs} graph(s)"]
        lines += [f"{count:5} {name}" for name, count in sorted(self.fused.items())]
        if self.left:
            lines.append("left alone:")
            lines += [f"{n:5} {name}: {why}" for (name, why), n in sorted(self.left.items())]
        return "\n".join(lines)
