"""Result files: writing, reading and comparing them."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from torch_metaltile._build.files import replacing

FORMAT = 1

_Size = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)] | None
_Time = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class _Run(msgspec.Struct):
    hardware: str
    versions: dict[str, object] = {}


class _Row(msgspec.Struct):
    """The fields that the pages and comparisons read. A row may hold others."""

    microseconds: dict[str, tuple[_Time, _Time, _Time]] = {}
    failed_rivals: dict[str, object] = {}
    peak_bytes: dict[str, _Size] = {}
    launches_a_layer: dict[str, _Size] = {}
    share_of_read_bandwidth: dict[str, _Size] = {}
    bytes: _Size = None
    flops: _Size = None
    output_bytes: _Size = None
    kernels: list[object] = []
    error: str | None = None


class _File(msgspec.Struct):
    run: _Run
    rows: dict[str, object]


class ResultsError(ValueError):
    """A result file cannot be read or written."""


@dataclass
class Results:
    """One run: where it was made, and a row for each case id."""

    run: dict[str, Any]
    rows: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        """Replaces the file whole. Each row gets a line, so that a new run reads well as a diff."""
        rows = ",\n".join(f"{json.dumps(id_)}: {json.dumps(row)}" for id_, row in self.rows.items())
        text = f'{{"format": {FORMAT},\n"run": {json.dumps(self.run)},\n"rows": {{\n{rows}\n}}}}\n'
        with replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            data = json.loads(path.read_bytes())
            _require(isinstance(data, dict) and "format" in data, "it has no format number")
            if data["format"] == FORMAT:
                _check_rows(msgspec.convert(data, _File).rows)
                return cls(data["run"], data["rows"])
        except OSError as error:
            raise ResultsError(f"{path} cannot be read: {error.strerror}") from None
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise ResultsError(f"{path} is not a benchmark result file: {error}") from None
        raise ResultsError(
            f"{path} has format {data['format']!r}, and this version reads format {FORMAT}"
        )


def prepare_path(path: Path, replace: bool) -> None:
    """Refuses, before a run, a place where its results should not or cannot be saved."""
    try:
        if path.is_dir():
            raise ResultsError(f"{path} is a folder; --out takes the name of a file")
        if path.exists() and not replace:
            raise ResultsError(f"{path} exists; name another file, or replace it with --force")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ResultsError(f"{path} cannot be written: {error.strerror}") from None


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _check_rows(rows: dict[str, object]) -> None:
    """Checks each row apart, since msgspec's messages would not name the case id."""
    for id_, given in rows.items():
        try:
            row = msgspec.convert(given, _Row)
        except msgspec.ValidationError as error:
            raise ValueError(f"{id_}: {error}") from None
        has_outcome = "ours" in row.microseconds or row.error is not None
        _require(has_outcome, f"{id_} has neither our time nor an error")


def median(row: dict[str, Any], rival: str) -> float | None:
    """The median time under that name ("ours", "eager", ...) in microseconds, if it was timed."""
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
    if any(r.run.get("simulated") for r in (old, new)):
        lines.append("Simulated times say nothing about real hardware.")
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
