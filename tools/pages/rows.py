"""Gathers the rows of the result files, by family and hardware."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.results import Results, speed_up
from torch_metaltile.manifest.model import Case, Entry

LIMIT = "copy"  # the plain copy: shown as a share of its speed, and not as a speed-up
RETIRED = "retired"  # stands for the family of an op that has left the manifest


@dataclass(frozen=True)
class Row:
    id: str
    case: Case | None  # None if the manifest no longer has this case
    fields: dict[str, Any]
    file: str
    run: dict[str, Any]

    @property
    def op(self) -> str:
        return self.id.partition("/")[0]

    @property
    def ratios(self) -> dict[str, float]:
        """Each rival's time over ours."""
        names = (name for name in self.fields.get("microseconds", ()) if name != "ours")
        return {name: ratio for name in names if (ratio := speed_up(self.fields, name))}


def rivals(rows: Iterable[Row]) -> list[str]:
    return [name for name in dict.fromkeys(n for row in rows for n in row.ratios) if name != LIMIT]


def gather(folder: Path, manifest: Mapping[str, Entry]) -> dict[str, dict[str, list[Row]]]:
    """The rows by family and then by hardware, in the manifest's order.

    Of two runs of a case the later counts: by date, then file name.
    """
    cases = {case.id: case for entry in manifest.values() for case in entry.cases()}
    files = {path.name: Results.load(path) for path in folder.glob("[!.]*.json")}
    latest: dict[str, dict[str, Row]] = {}
    for name in sorted(files, key=lambda name: (str(files[name].run.get("date", "")), name)):
        run = files[name].run
        if not run.get("simulated"):
            rows = {i: Row(i, cases.get(i), row, name, run) for i, row in files[name].rows.items()}
            latest.setdefault(run["hardware"], {}).update(rows)
    found: dict[str, dict[str, list[Row]]] = {}
    for hardware, rows in sorted(latest.items()):
        for row in (rows[id_] for id_ in dict.fromkeys([*cases, *sorted(rows)]) if id_ in rows):
            family = manifest[row.op].family if row.op in manifest else RETIRED
            found.setdefault(family, {}).setdefault(hardware, []).append(row)
    return found
