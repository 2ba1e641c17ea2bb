"""The page of whole models, and its chart, which the README shows."""

from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.results import Results, median, spread

from .markdown import code, page, table, text
from .rows import Row, rivals
from .timings import WORDS, failures, number, ratio_text, run_cells, size_text

CHART = "charts/models.png"
ABOUT = """\
A model after `mt.patch`, beside the stock model in the same run: `python -m benchmarks.models`.
A ratio is the rival's time over ours. [The method](../benchmarks.md#whole-models) describes each
case and rival."""


def gather(folder: Path) -> list[Row]:
    """Every row of every file, since ratios hold only within a run."""
    files = {path.name: Results.load(path) for path in sorted(folder.glob("[!.]*.json"))}
    return [
        Row(id_, None, fields, name, results.run)
        for name, results in files.items()
        if not results.run.get("simulated")
        for id_, fields in results.rows.items()
    ]


def headline(rows: Sequence[Row]) -> list[Row]:
    """The latest run of each model on each machine: by date, then file name."""
    whole = (r for r in rows if "stock" in r.ratios and "read_sum" not in r.ratios)
    ordered = sorted(whole, key=lambda row: (str(row.run.get("date", "")), row.file))
    latest = {(row.run["hardware"], row.id): row for row in ordered}
    return [latest[key] for key in sorted(latest)]


def _each(row: Row, field: str, form: Callable[[float], str]) -> str:
    values = row.fields.get(field, {}).items()
    return ", ".join(f"{text(name)} {form(value)}" for name, value in values if value is not None)


def _cells(row: Row, names: Sequence[str]) -> dict[str, str]:
    shown = {name: ratio_text(name, ratio) for name, ratio in row.ratios.items()}
    return {
        "Case": code(row.id),
        "Time, ms": number((median(row.fields, "ours") or 0) / 1e3),
        "Spread": f"{spread(row.fields):.0%}",
        **{f"vs {text(name)}": shown.get(name, "") for name in names},
        "Launches a layer": _each(row, "launches_a_layer", str),
        "Of read bandwidth": _each(row, "share_of_read_bandwidth", "{:.0%}".format),
        "Peak": _each(row, "peak_bytes", size_text),
        "Note": text(row.fields.get("note") or ""),
    }


def models_page(rows: Sequence[Row]) -> str:
    blocks = [f"![Speed-ups over the stock model]({CHART})"] if headline(rows) else []
    for file in dict.fromkeys(row.file for row in rows):
        own = [row for row in rows if row.file == file]
        blocks += [
            f"## {text(own[0].run['hardware'])}",
            table([run_cells(own[0], "")]),
            table([_cells(row, rivals(own)) for row in own if "error" not in row.fields], WORDS),
            table(list(failures(own))),
        ]
    return page("Whole models", ABOUT, *blocks)
