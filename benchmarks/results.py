"""Result files. docs/benchmarks/index.md describes the format."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1


class ResultsError(ValueError):
    """A file that is not a result file that this version can read."""


@dataclass
class Results:
    """One run: where it was made, and a row for each case id."""

    run: dict[str, Any]
    rows: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        """A row a line, so that a new run reads well as a diff. The file is replaced whole."""
        rows = ",\n".join(f"{json.dumps(id_)}: {json.dumps(row)}" for id_, row in self.rows.items())
        text = f'{{"format": {FORMAT},\n"run": {json.dumps(self.run)},\n"rows": {{\n{rows}\n}}}}\n'
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            data = json.loads(path.read_bytes())
            version = data["format"]
            if version == FORMAT:
                results = cls(dict(data["run"]), dict(data["rows"]))
                results.run["hardware"], [median(row, "ours") for row in results.rows.values()]
                return results
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ResultsError(f"{path} is not a benchmark result file: {error!r}") from None
        raise ResultsError(f"{path} has format {version!r}, and this version reads format {FORMAT}")


def median(row: dict[str, Any], rival: str) -> float | None:
    """In microseconds; None if that rival was not timed."""
    timing = row.get("microseconds", {}).get(rival)
    return float(timing[0]) if timing else None


def speed_up(row: dict[str, Any], rival: str) -> float | None:
    """The rival's time over ours."""
    ours, theirs = median(row, "ours"), median(row, rival)
    return theirs / ours if ours and theirs else None


def spread(row: dict[str, Any]) -> float:
    """From our fastest round to our slowest, as a share of the median."""
    middle, fastest, slowest = row["microseconds"]["ours"]
    return float((slowest - fastest) / middle)


def summary(row: dict[str, Any]) -> str:
    if "error" in row:
        return f"FAILED: {row['error']}"
    ratios = (
        f"{speed_up(row, name):.2f}x {name}" for name in row["microseconds"] if name != "ours"
    )
    failures = (f"{name} failed ({why})" for name, why in row["failed_rivals"].items())
    return "  ".join(
        [f"{median(row, 'ours'):9.1f} us", f"±{spread(row) / 2:3.0%}", *ratios, *failures]
    )


def comparison(old: Results, new: Results) -> list[str]:
    """A line for each case in either file."""
    lines = [
        f"{name}: {r.run['hardware']}, commit {r.run.get('commit')}"
        for name, r in (("old", old), ("new", new))
    ]
    width = max(map(len, old.rows | new.rows), default=0)
    for id_ in old.rows | new.rows:
        before, after = old.rows.get(id_), new.rows.get(id_)
        if before is None or after is None:
            verdict = f"only in the {'new' if before is None else 'old'} file"
        elif (was := median(before, "ours")) and (now := median(after, "ours")):
            noise = abs(was / now - 1) <= max(spread(before), spread(after))
            change = "within the spread" if noise else "faster" if now < was else "SLOWER"
            verdict = f"{was:9.1f} us -> {now:9.1f} us  {was / now:.2f}x  {change}"
        else:
            verdict = f"old: {before.get('error', 'ran')}; new: {after.get('error', 'ran')}"
        lines.append(f"{id_:{width}}  {verdict}")
    return lines
