"""The benchmark page of a family."""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.results import median, spread
from torch_metaltile.manifest.model import Case

from .markdown import code, page, table, text
from .rows import LIMIT, RETIRED, Row, rivals

COMPUTE_HEAVY = 16  # FLOPs a byte, from which a case also shows its TFLOP/s
NOTABLE_PEAK = 0.05  # a rival's peak is shown when it is this far from ours
WORDS = ("Case", "Shapes", "Dtypes", "Ran", "Rivals' peaks", "Note", "Against", "Lowest case")
LEGEND = """\
A ratio is the rival's time over ours: above 1, ours is faster. Time is the median of the rounds,
and the spread runs from the fastest round to the slowest. GB/s counts the least that a call must
read and write, and the copy limit is the speed of a plain copy that moves as many bytes. Peak is
the most memory that a call holds beyond its inputs; a rival's is given where it differs."""


def chart_paths(family: str, hardware: Sequence[str]) -> dict[str, str]:
    """The path of each hardware's chart, relative to the family's page."""
    paths: dict[str, str] = {}
    for name in hardware:
        stem = "-".join([family, *re.findall("[a-z0-9]+", name.lower())[:8]])
        while f"charts/{stem}.png" in paths.values():
            stem += "-2"
        paths[name] = f"charts/{stem}.png"
    return paths


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def size_text(count: float | None) -> str:
    if count is None:
        return ""
    power = sum(count >= 1024**n for n in (1, 2, 3))
    return f"{count / 1024**power:.4g}\N{NO-BREAK SPACE}{('B', 'KiB', 'MiB', 'GiB')[power]}"


def ratio_text(rival: str, ratio: float) -> str:
    return f"{ratio:.0%}" if rival == LIMIT else f"{ratio:.2f}×"


def _inputs(case: Case | None) -> dict[str, str]:
    """Each distinct shape and dtype once, in the order of the inputs."""
    if case is None:
        return {"Shapes": "", "Dtypes": ""}
    specs = case.inputs.values()
    shapes = dict.fromkeys("×".join(map(str, case.shape(spec))) or "scalar" for spec in specs)
    dtypes = dict.fromkeys(spec.dtype(case.values) for spec in specs)
    return {"Shapes": ", ".join(shapes), "Dtypes": ", ".join(dtypes)}


def _route(row: Row) -> str:
    """For an op that has a choice of routes, the first kernel that it launched."""
    kernels = row.fields.get("kernels")
    return code(kernels[0]) if kernels and row.case and "route" in row.case.values else ""


def _rates(row: Row, microseconds: float) -> dict[str, str]:
    size, flops = row.fields.get("bytes"), row.fields.get("flops") or 0
    # Both counts are of the forward pass, and only forward cases are timed beside a copy.
    is_forward = not row.case.backward if row.case else LIMIT in row.ratios
    if not (size and is_forward):
        return {"GB/s": "", "TFLOP/s": ""}
    return {
        "GB/s": number(size / microseconds / 1e3),
        "TFLOP/s": number(flops / microseconds / 1e6) if flops >= COMPUTE_HEAVY * size else "",
    }


def _memory(row: Row) -> dict[str, str]:
    peaks = row.fields.get("peak_bytes", {})
    ours = peaks.get("ours")
    notable = (
        f"{text(name)} {size_text(peak)}"
        for name, peak in peaks.items()
        if None not in (peak, ours) and abs(peak - ours) > NOTABLE_PEAK * ours
    )
    return {
        "Peak": size_text(ours),
        "Outputs": size_text(row.fields.get("output_bytes")),
        "Rivals' peaks": ", ".join(notable),
    }


def _cells(row: Row, names: Sequence[str], run: str) -> dict[str, str]:
    microseconds, ratios = median(row.fields, "ours"), row.ratios
    assert microseconds
    shown = dict.fromkeys(row.fields.get("failed_rivals", ()), "failed")
    shown |= {name: ratio_text(name, ratio) for name, ratio in ratios.items()}
    notes = [
        "with backward" if row.case and row.case.backward else "",
        "" if row.case else "no longer in the manifest",
        text(row.fields.get("note") or ""),
    ]
    return {
        "Case": code(row.id),
        **_inputs(row.case),
        "Ran": _route(row),
        "Time, µs": number(microseconds),
        "Spread": f"{spread(row.fields):.0%}",
        **_rates(row, microseconds),
        "Of copy limit": shown.get(LIMIT, ""),
        **{f"vs {text(name)}": shown.get(name, "") for name in names},
        **_memory(row),
        "Run": run,
        "Note": "; ".join(filter(None, notes)),
    }


def _overall(rows: Sequence[Row], rival: str) -> dict[str, str]:
    ratios = {row.id: row.ratios[rival] for row in rows if rival in row.ratios}
    lowest = min(ratios, key=ratios.__getitem__)
    return {
        "Against": "the copy limit" if rival == LIMIT else text(rival),
        "Cases": str(len(ratios)),
        "Geometric mean": ratio_text(rival, statistics.geometric_mean(ratios.values())),
        "Minimum": ratio_text(rival, ratios[lowest]),
        "Lowest case": code(lowest),
    }


def run_cells(row: Row, number: str) -> dict[str, str]:
    versions = row.run.get("versions", {}).items()
    return {
        "Run": number,
        "File": code(row.file),
        "Date": text(row.run.get("date", "unknown")),
        "Commit": code(row.run.get("commit", "unknown")),
        "Versions": text(", ".join(f"{name} {version}" for name, version in versions)),
    }


def failures(rows: Sequence[Row]) -> Iterator[dict[str, str]]:
    for row in rows:
        ours = {"ours": row.fields["error"]} if "error" in row.fields else {}
        for name, error in (ours | row.fields.get("failed_rivals", {})).items():
            note = text(row.fields.get("note") or "") if ours else ""
            yield {"Case": code(row.id), "Failed": text(name), "Error": text(error), "Note": note}


def _section(hardware: str, rows: Sequence[Row], chart: str) -> Iterator[str]:
    files = {row.file: row for row in rows}
    numbers = {file: str(i) if len(files) > 1 else "" for i, file in enumerate(files, 1)}
    timed, names = [row for row in rows if "error" not in row.fields], rivals(rows)
    yield f"## {text(hardware)}"
    yield table([run_cells(row, numbers[file]) for file, row in files.items()])
    if present := [name for name in (*names, LIMIT) if any(name in row.ratios for row in rows)]:
        yield table([_overall(rows, name) for name in present], WORDS)
        yield f"![The ratios of the table below, on {text(hardware)}]({chart})"
    yield table([_cells(row, names, numbers[row.file]) for row in timed], WORDS)
    yield table(list(failures(rows)))


def family_page(family: str, results: Mapping[str, Sequence[Row]]) -> str:
    about = f"Measure [these ops](../api/{family}.md) with `python -m benchmarks --op {family}`."
    charts = chart_paths(family, list(results))
    return page(
        f"{text(family)} benchmarks",
        "These ops are no longer in the manifest." if family == RETIRED else about,
        LEGEND if results else "No results are recorded.",
        *(block for name, rows in results.items() for block in _section(name, rows, charts[name])),
    )
