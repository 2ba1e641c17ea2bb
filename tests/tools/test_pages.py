"""`python -m tools.pages`, on folders of its own."""

import html
import re

import markdown
import pytest
from PIL import Image

import torch_metaltile as mt
from benchmarks.results import Results
from tools.pages import public
from tools.pages.__main__ import main
from tools.pages.site import Site
from torch_metaltile.manifest.loader import entries

from ..helpers import ENTRIES, ROOT, python

DECODE, PREFILL = "rms_norm/moe-decode/bfloat16", "rms_norm/moe-prefill/bfloat16"


def row(ours=10.0, **rivals):
    times = {name: [t, t * 0.9, t * 1.1] for name, t in {"ours": ours, **rivals}.items()}
    sizes = {"bytes": 2_000_000, "flops": 1000, "output_bytes": 4096}
    return sizes | {"microseconds": times, "peak_bytes": {"ours": 8192, "eager": 3 << 20}}


def save(root, rows, name="a.json", **run):
    about = {
        "hardware": "Chip",
        "versions": {"torch": "9.9"},
        "commit": "abc",
        "date": "2026-01-02",
    }
    Results(about | run, rows).save(root / "benchmarks" / "results" / name)


def rendered(root, name="benchmarks/norm.md"):
    return Site(root).pages[root / "docs" / name]


def table_rows(page):
    """The rows of every table as a reader sees them, each by its column names."""
    found = []
    for table in markdown.markdown(page, extensions=["tables"]).split("<table>")[1:]:
        names, *lines = (
            [
                html.unescape(re.sub("</?code>", "", cell)).replace("\xa0", " ")
                for cell in re.findall(r"<t[hd]\b.*?>(.*?)</t[hd]>", line)
            ]
            for line in table.split("<tr>")[1:]
        )
        found += [dict(zip(names, line, strict=True)) for line in lines]
    return found


def cases(page):
    return {cells["Case"]: cells for cells in table_rows(page) if "Time, µs" in cells}


@pytest.fixture
def pages(tmp_path, capsys):
    def run(*arguments):
        return main(["--root", str(tmp_path), *arguments]), capsys.readouterr().err

    return run


def test_the_reference_gives_the_contract(tmp_path):
    page = rendered(tmp_path, "api/norm.md")
    assert "mt.rms_norm(x,weight=None,eps=1e-6,*,weight_offset=0.0," in "".join(page.split())
    assert public.docstring(mt.rms_norm) in page
    assert "| `weight` | input, optional | `[H]` | `W`: bfloat16, float16, float32 |" in page
    assert '| `rounding` | `"once"` | `"once"`, `"gemma"`, `"llama"` |' in page
    assert "`eps >= 0`" in page and "Tolerance: `rounded`" in page


def test_ops_with_one_contract_share_a_table(tmp_path):
    page = rendered(tmp_path, "api/unary.md")
    assert "| `mt.recip` | `1 / x`. | `unary` |" in page
    assert "## gelu" in page and "## recip" not in page


def test_other_public_names_are_found(tmp_path, monkeypatch):
    def novel(model, *, deep=True):
        """Does something new."""

    novel.__module__ = "torch_metaltile.novelties"
    monkeypatch.setattr(mt, "novel", novel, raising=False)
    page = rendered(tmp_path, "api/index.md")
    assert "mt.novel(model, *, deep=True)\n```\n\nDoes something new." in page
    assert "mt.record_launches()" in page
    assert "mt.nn.RMSNorm(...)" in page  # torch's own arguments vary with its version


def test_the_figures_of_a_case(tmp_path):
    first = row(eager=40, novel=5, copy=8) | {"note": "cold"}
    save(tmp_path, {DECODE: first, PREFILL: row(eager=10) | {"flops": 10**9}})
    page = rendered(tmp_path)
    assert cases(page)[DECODE] == {
        "Case": DECODE,
        "Shapes": "1×2048, 2048",
        "Dtypes": "bfloat16",
        "Time, µs": "10.0",
        "Spread": "20%",
        "GB/s": "200",
        "TFLOP/s": "",
        "Of copy limit": "80%",
        "vs eager": "4.00×",
        "vs novel": "0.50×",
        "Peak": "8 KiB",
        "Outputs": "4 KiB",
        "Rivals' peaks": "eager 3 MiB",
        "Note": "cold",
    }
    assert cases(page)[PREFILL]["TFLOP/s"] == "100"
    assert f"| eager | 2 | 2.00× | 1.00× | `{PREFILL}` |" in page
    assert "| `a.json` | 2026-01-02 | `abc` | torch 9.9 |" in page


def test_a_case_with_backward_has_no_bandwidth(tmp_path):
    case = next(case for case in entries()["rms_norm"].cases() if case.backward)
    save(tmp_path, {case.id: row(eager=20), DECODE: row()})
    shown = cases(rendered(tmp_path))[case.id]
    assert (shown["GB/s"], shown["Note"]) == ("", "with backward")


def test_files_for_one_machine_merge_and_the_later_run_counts(tmp_path):
    save(tmp_path, {DECODE: row(1)}, "a.json", date="2026-02-01", commit="newer")
    save(tmp_path, {DECODE: row(2), PREFILL: row(3)}, "b.json", commit="older")
    page = rendered(tmp_path)
    commits = {cells["Run"]: cells["Commit"] for cells in table_rows(page) if "Commit" in cells}
    shown = [(cells["Time, µs"], commits[cells["Run"]]) for cells in cases(page).values()]
    assert shown == [("1.00", "newer"), ("3.00", "older")]
    assert page.count("## Chip") == 1


def test_an_op_with_routes_names_the_kernel_that_ran(tmp_path):
    case, ran = next(iter(entries()["xsa"].cases())), {"kernels": ["first", "second"]}
    save(tmp_path, {case.id: row() | ran, DECODE: row() | ran})
    assert cases(rendered(tmp_path, "benchmarks/attention.md"))[case.id]["Ran"] == "first"
    assert "Ran" not in cases(rendered(tmp_path))[DECODE]


def test_whole_models_have_a_page_and_a_chart_of_their_latest_runs(tmp_path, pages):
    id_, launches = "model/a-decode/bfloat16", {"launches_a_layer": {"ours": 8, "stock": 40}}
    save(tmp_path, {id_: row(2000, stock=5000) | launches}, "models/a.json", date="2026-02-01")
    save(tmp_path, {id_: row(stock=10), "model/b": {"error": "planted"}}, "models/b.json")
    save(tmp_path, {id_: row(stock=70)}, "models/c.json", simulated=True)
    _, newer, _, older, failed = table_rows(rendered(tmp_path, "benchmarks/models.md"))
    assert newer == {
        "Case": id_,
        "Time, ms": "2.00",
        "Spread": "20%",
        "vs stock": "2.50×",
        "Launches a layer": "ours 8, stock 40",
        "Peak": "ours 8 KiB, eager 3 MiB",
    }
    assert (older["vs stock"], failed["Error"]) == ("1.00×", "planted")
    [(chart, (_, [drawn]))] = Site(tmp_path).charts.items()
    assert drawn.file == "a.json" and pages() == (0, "") and chart.is_file()


def test_simulated_results_are_never_published(tmp_path):
    without = Site(tmp_path).pages
    save(tmp_path, {DECODE: row(eager=20)}, simulated=True)
    assert Site(tmp_path).pages == without and not Site(tmp_path).charts


def test_a_case_that_left_the_manifest_is_shown_by_its_id(tmp_path):
    save(tmp_path, {"rms_norm/old/float32": row(), "old_op/old/float32": row()})
    assert list(cases(rendered(tmp_path))) == ["rms_norm/old/float32"]
    assert list(cases(rendered(tmp_path, "benchmarks/retired.md"))) == ["old_op/old/float32"]


def test_failures_are_shown_and_text_stays_text(tmp_path):
    odd = r"a|b *c* _d_ `e` <b>f</b> [g](h) &amp; \ $i$"
    rival_failed = row() | {"failed_rivals": {odd: odd}, "note": odd}
    save(tmp_path, {DECODE: {"error": f"{odd}\n# j"}, f"rms_norm/{odd}": rival_failed}, commit=odd)
    page = rendered(tmp_path)
    run, timed, ours, theirs = table_rows(page)
    assert run["Commit"] == odd and timed["Note"].endswith(odd)
    assert ours == {"Case": DECODE, "Failed": "ours", "Error": f"{odd} # j"}
    assert theirs == {"Case": f"rms_norm/{odd}", "Failed": odd, "Error": odd}
    assert not re.search("<b>|<em>", markdown.markdown(page, extensions=["tables"]))


def test_charts_stay_small_and_go_with_their_results(tmp_path, pages):
    unary = [case for entry in ENTRIES if entry.family == "unary" for case in entry.cases()]
    save(
        tmp_path, {c.id: row(eager=9 + i % 7, copy=8) for i, c in enumerate(unary)}, hardware="$^$"
    )
    assert pages() == pages("--check") == (0, "")
    [chart] = tmp_path.rglob("*.png")
    assert f"(charts/{chart.name})" in rendered(tmp_path, "benchmarks/unary.md")
    with Image.open(chart) as image:
        assert image.height < 1200 and chart.stat().st_size < 60_000
    chart.write_bytes(b"drawn by another matplotlib")
    assert pages("--check") == (0, "")
    (tmp_path / "benchmarks/results/a.json").unlink()
    assert f"{chart.name}: is left over" in pages("--check")[1]
    assert pages() == (0, "") and not chart.exists()


def test_check_names_stale_pages_and_writes_nothing(tmp_path, pages):
    assert pages("--check")[0] == 1 and not list(tmp_path.iterdir())
    pages()
    path = tmp_path / "docs/api/unary.md"
    edited = re.sub(r"\| `mt.exp` .*\n", "", path.read_text(encoding="utf-8"))
    path.write_text(edited, encoding="utf-8")
    status, printed = pages("--check")
    assert status == 1 and path.read_text(encoding="utf-8") == edited
    assert printed.splitlines() == [
        "docs/api: mt.exp is public, but missing from the pages",
        "docs/api/unary.md: is stale; run `python -m tools.pages`",
    ]


def test_check_finds_an_op_that_has_no_entry(pages, monkeypatch):
    monkeypatch.setattr(mt, "gated_backward", print, raising=False)
    pages()
    assert "mt.gated_backward is public, but missing" in pages("--check")[1]


@pytest.mark.parametrize("name", ["README.md", "docs/guide.md", "docs/api/notes.md"])
def test_check_finds_names_that_are_gone(tmp_path, pages, name):
    gone = ["mt.gone", "mt.nn.Gone", "mt.reference.gone", "torch.ops.metaltile.gone"]
    fine = "mt.exp. `mt.cast_*` mt.nn.RMSNorm.forward fmt.gone mt.<name> mt.reference.exp"
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("\n".join([fine, *(f"Call `{word}(x)`." for word in gone)]))
    pages()
    lines = [f"{name}:{i}: names {word}, which does not exist\n" for i, word in enumerate(gone, 2)]
    assert pages("--check") == (1, "".join(lines))


def test_a_bad_result_file_is_named_and_nothing_is_written(tmp_path, pages):
    save(tmp_path, {DECODE: {}})
    status, printed = pages()
    assert status == 1 and "a.json is not a benchmark result file" in printed
    assert not (tmp_path / "docs").exists()


def test_mkdocs_builds_the_pages_with_no_broken_link(tmp_path, pages):
    save(tmp_path, {DECODE: row(eager=20, copy=8)})
    pages()
    (tmp_path / "mkdocs.yml").write_bytes((ROOT / "mkdocs.yml").read_bytes())
    # Of the pages that are written by hand, only the headings that a link may name.
    for page in (ROOT / "docs").glob("*.md"):
        lines = page.read_text(encoding="utf-8").splitlines(keepends=True)
        headings = "".join(line for line in lines if line.startswith("#"))
        (tmp_path / "docs" / page.name).write_text(headings, encoding="utf-8")
    python("-m", "mkdocs", "build", "--strict", cwd=tmp_path)
    built = (tmp_path / "site/benchmarks/norm.html").read_text(encoding="utf-8")
    assert "<table>" in built and 'src="charts/norm-chip.png"' in built
