"""Runs the selected cases, and gathers their rows."""

import datetime
import importlib.metadata
import itertools
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_metaltile import machine
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.model import Case

from .isolation import in_processes
from .measure import measure
from .results import Results, summary


def commit() -> str:
    """The commit being measured. `METALTILE_COMMIT` names it where the checkout has no history."""
    command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        described = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except OSError:
        described = ""
    return os.environ.get("METALTILE_COMMIT") or described.strip() or "unknown"


def describe_run(device: str) -> dict[str, Any]:
    versions = machine.versions()
    for package in ("triton", "liger_kernel", "helion", "mlx", "transformers", "fla_core"):
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return {
        "device": device,
        "hardware": machine.describe(device),
        "simulated": machine.is_simulated(device),
        "versions": versions,
        "commit": commit(),
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
    }


@dataclass
class Suite:
    device: str
    rivals: Sequence[str]
    rounds: int
    seconds: float
    isolate: str  # what gets a process of its own: an op, a case or the whole run

    def measure(self, case_id: str) -> dict[str, Any]:
        case = next(c for c in entries()[case_id.partition("/")[0]].cases() if c.id == case_id)
        return measure(case, self.device, self.rivals, self.rounds)

    def run(self, cases: Sequence[Case], path: Path) -> Results:
        """Saves after each case. This process never touches the device, so that it can fork."""
        [(_, description)] = in_processes(describe_run, [self.device], self.seconds)
        if "error" in description:
            raise SystemExit(f"{self.device} cannot be used: {description['error']}")
        results = Results(description, {})
        print(
            description["hardware"]
            + (": all times are simulated" if description["simulated"] else "")
        )
        width = max(len(case.id) for case in cases)
        batches = itertools.groupby(
            cases, lambda c: {"case": c.id, "op": c.entry.name}.get(self.isolate)
        )
        for _, batch in batches:
            for case_id, row in in_processes(
                self.measure, [case.id for case in batch], self.seconds
            ):
                results.rows[case_id] = row
                results.save(path)
                print(
                    f"[{len(results.rows):3}/{len(cases)}] {case_id:{width}} {summary(row)}",
                    flush=True,
                )
        return results
