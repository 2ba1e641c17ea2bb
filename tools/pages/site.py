"""The generated files of a checkout: what they should be, and writing them."""

from pathlib import Path

from torch_metaltile._build.files import replacing
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.model import Entry

from . import api, models, timings
from .markdown import MARK
from .rows import Row, gather


class Site:
    def __init__(self, root: Path) -> None:
        self.root, self.docs = root, root / "docs"
        families: dict[str, list[Entry]] = {}
        for entry in sorted(entries().values(), key=lambda entry: entry.family):
            families.setdefault(entry.family, []).append(entry)
        results = gather(root / "benchmarks" / "results", entries())
        self.pages = {self.docs / name: text for name, text in api.pages(families).items()}
        # Each chart's title and rows. The title is None for the chart of whole models.
        self.charts: dict[Path, tuple[str | None, list[Row]]] = {}
        folder = self.docs / "benchmarks"
        if whole := models.gather(root / "benchmarks" / "results" / "models"):
            self.pages[folder / "models.md"] = models.models_page(whole)
        if headline := models.headline(whole):
            self.charts[folder / models.CHART] = None, headline
        for family in {**families, **results}:
            found = results.get(family, {})
            self.pages[folder / f"{family}.md"] = timings.family_page(family, found)
            for hardware, name in timings.chart_paths(family, list(found)).items():
                if any(row.ratios for row in found[hardware]):
                    self.charts[folder / name] = f"{family} on {hardware}", found[hardware]

    def leftovers(self) -> list[Path]:
        """Generated files on disk that this checkout no longer generates."""
        pages = (path for path in self.docs.glob("*/*.md") if MARK in read(path))
        charts = self.docs.glob("benchmarks/charts/*.png")
        return sorted({*pages, *charts} - {*self.pages, *self.charts})

    def write(self) -> None:
        for path in self.leftovers():
            path.unlink()
        for path, text in self.pages.items():
            with replacing(path) as partial:
                partial.write_text(text, encoding="utf-8", newline="\n")
        for path, (title, rows) in self.charts.items():
            from . import charts  # checking needs no matplotlib

            if title:
                charts.draw_family(title, rows, path)
            else:
                charts.draw_models(rows, path)


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")
