"""The charts: for a family, a dot for each case and rival; for whole models, bars."""

import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from benchmarks.rivals import NAMES
from torch_metaltile._build.files import replacing

from .rows import LIMIT, Row, rivals

MOST_LINES = 40  # with more cases, those of an op share a line
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000"]
MARKERS = "oDs^vP"
STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "ytick.left": False,
}

Lines = dict[str, list[Row]]


def _lines(rows: Sequence[Row]) -> Lines:
    if len(rows) <= MOST_LINES:
        return {row.id: [row] for row in rows}
    return {op: [r for r in rows if r.op == op] for op in dict.fromkeys(row.op for row in rows)}


def _dots(axes: Any, lines: Lines, rival: str, shift: float = 0, **style: Any) -> None:
    points = [
        (row.ratios[rival], y + shift)
        for y, rows in enumerate(lines.values())
        for row in rows
        if rival in row.ratios
    ]
    axes.scatter(*zip(*points, strict=True), s=26, alpha=0.8, linewidths=0, zorder=3, **style)


def _ratio_ticks(low: float, high: float) -> list[float]:
    if high / low < 5:
        ticks = list(MaxNLocator(10, steps=[1, 2, 5, 10]).tick_values(low, high))
    else:
        steps = (1, 1.5, 2, 3, 5) if high / low < 10 else (1, 2, 5) if high / low < 500 else (1,)
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [step * 10.0**power for power in powers for step in steps]
    return [tick for tick in ticks if low <= tick <= high]


def _speed_ups(axes: Any, lines: Lines, names: Sequence[str]) -> None:
    # A rival looks the same in every chart.
    known = [name for name in dict.fromkeys([*NAMES, *names]) if name != LIMIT]
    styles = dict(zip(known, zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS)), strict=False))
    for i, name in enumerate(names):
        colour, marker = styles[name]
        shift = (i - (len(names) - 1) / 2) * 0.5 / len(names)
        _dots(axes, lines, name, shift, color=colour, marker=marker, label=f"vs {name}")
    ratios = [row.ratios.get(name, 1) for rows in lines.values() for row in rows for name in names]
    low, high = min(0.95, *ratios) / 1.08, max(1.05, *ratios) * 1.08
    axes.set(
        xscale="log", xlim=(low, high), xlabel="Rival's time over ours (above 1×, ours is faster)"
    )
    ticks = _ratio_ticks(low, high)
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderaxespad=0)


def _shares(axes: Any, lines: Lines) -> None:
    _dots(axes, lines, LIMIT, color="#555555")
    axes.set(xlim=(0, max(1.1, axes.get_xlim()[1] * 1.03)), xlabel="Of a copy")
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _save(figure: Figure, path: Path) -> None:
    full_colour = io.BytesIO()
    figure.savefig(full_colour, format="png", dpi=110)
    image = Image.open(full_colour).convert("RGB")
    with replacing(path) as partial:
        image.quantize(128, Image.Quantize.MAXCOVERAGE).save(partial, "png", optimize=True)


def draw_family(title: str, rows: Sequence[Row], path: Path) -> None:
    rows = [row for row in rows if row.ratios]
    lines, names = _lines(rows), rivals(rows)
    has_limit = any(LIMIT in row.ratios for row in rows)
    widths = [2] * bool(names) + [1] * has_limit
    with rc_context(STYLE):
        line_height = 0.2 if len(lines) > 20 else 0.3
        figure = Figure(figsize=(8.5, 1.2 + line_height * len(lines)), layout="constrained")
        [panels] = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)
        if names:
            _speed_ups(panels[0], lines, names)
        if has_limit:
            _shares(panels[-1], lines)
        for axes in panels:
            axes.axvline(1, color="#333333", linewidth=1)
            axes.grid(axis="x", color="#dddddd", linewidth=0.6)
            for y in range(0, len(lines), 2):
                axes.axhspan(y - 0.5, y + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
        panels[0].set_yticks(range(len(lines)), list(lines))
        panels[0].set_ylim(len(lines) - 0.5, -0.5)
        figure.suptitle(title + " (a dot for each case)" * (len(lines) < len(rows)), weight="bold")
        _save(figure, path)


def draw_models(rows: Sequence[Row], path: Path) -> None:
    """Each rival's speed, and ours, as a multiple of the stock model's."""
    with rc_context(STYLE):
        bars = sum(len(row.ratios) + 0.6 for row in rows)
        figure = Figure(figsize=(7.5, 0.8 + 0.27 * bars), layout="constrained")
        axes, y, ticks = figure.subplots(), 0.0, {}
        for row in rows:
            ours = row.ratios["stock"]
            others = {name: ours / ratio for name, ratio in row.ratios.items() if name != "stock"}
            label = row.id.removeprefix("model/").removesuffix("/bfloat16")
            ticks[y + len(others) / 2] = f"{label}\n{row.run['hardware']}"
            for name, speed in {"mt.patch": ours, **others}.items():
                bar = axes.barh(y, speed, color=COLOURS[0] if name == "mt.patch" else "#bbbbbb")
                axes.bar_label(bar, [f"{speed:.1f}×  {name}"], padding=4)
                y += 1
            y += 0.6
        axes.axvline(1, color="#333333", linewidth=1)
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.set_xlabel("Speed over the stock model in the same run, in bfloat16")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.margins(x=0.22)
        axes.invert_yaxis()
        _save(figure, path)
