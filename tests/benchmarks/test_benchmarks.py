"""`python -m benchmarks`: selection, isolation and result files."""

import json
import multiprocessing
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import isolation
from benchmarks.__main__ import main
from benchmarks.results import FORMAT, Results, ResultsError
from benchmarks.rivals import PACKAGES
from benchmarks.suite import Suite
from torch_metaltile import timing
from torch_metaltile.manifest.loader import entries

from ..helpers import ROOT, python

TINY = ("--device", "cpu", "--case", "moe-decode", "--rounds", "2", "--rivals", "eager", "copy")
RUN = {"hardware": "A chip", "commit": "abc"}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


def timed(median):
    return {"microseconds": {"ours": [median, median * 0.99, median * 1.01]}}


def test_a_rival_that_is_not_installed_is_named(command, monkeypatch, tmp_path):
    monkeypatch.setitem(PACKAGES, "mlx", "no_such_package")
    monkeypatch.setattr(Suite, "run", lambda *_: Results(RUN, {}))
    _, printed = command("--op", "exp", "--rivals", "mlx", "--out", tmp_path / "out.json")
    assert "Leaving out mlx: no_such_package is not installed" in printed


def test_selection_by_op_case_and_device(command):
    def listed(*arguments):
        return command("--list", "--device", "cpu", *arguments)[1].split()

    cases = list(entries()["rms_norm"].cases())
    assert any(case.only == "gpu" for case in cases)
    assert listed("--op", "rms_norm") == [case.id for case in cases if case.only != "gpu"]
    assert listed("--op", "rms_norm", "--case", "decode/b*") == ["rms_norm/moe-decode/bfloat16"]
    assert {id_.split("/")[-1] for id_ in listed("--case", "float16")} == {"float16"}
    assert {entries()[id_.split("/")[0]].family for id_ in listed("--op", "norm")} == {"norm"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "rmsnorm"], "did you mean 'rms_norm'"),
        (["--case", "no-such-case"], "no case for"),
        (["--rounds", "0"], "--rounds must be positive"),
        (["--timeout", "nan"], "--timeout from 0"),
        (["--timeout", "inf"], "--timeout from 0"),
        (["--list", "--out", "file"], "--list takes no --out"),
        (["--compare", "a", "b", "--dev=cpu"], "--compare takes no --device"),
        (["--force"], "--force needs --out"),
    ],
)
def test_bad_options_are_refused(command, arguments, message):
    status, printed = command(*arguments)
    assert status == 2 and message in printed


def test_a_real_run_records_where_it_was_made(tmp_path):
    path = tmp_path / "run.json"
    path.write_text("replaced")
    arguments = ("-m", "benchmarks", "--op", "rms_norm", *TINY, "--out", path, "--force")
    printed = python(*arguments, env={"METALTILE_COMMIT": "abc1234"}).stdout
    assert "[  1/1] rms_norm/moe-decode/bfloat16" in printed
    assert json.loads(path.read_text())["format"] == FORMAT
    results = Results.load(path)
    assert results.run["hardware"] and results.run["simulated"] is False
    assert results.run["versions"]["torch"] == torch.__version__
    assert results.run["commit"] == "abc1234"
    [row] = results.rows.values()
    assert list(row["microseconds"]) == ["ours", "eager", "copy"]
    assert all(low <= median <= high for median, low, high in row["microseconds"].values())
    assert (row["bytes"], row["output_bytes"], len(row["kernels"])) == (3 * 4096, 4096, 1)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked process keeps the planted fault")
def test_a_wrong_answer_is_a_row_and_the_run_goes_on(tmp_path):
    script = (
        "import sys, torch_metaltile.ops.gate as gate, benchmarks.__main__ as b;"
        "gate.sigmoid_mul = lambda a, b: a; sys.exit(b.main())"
    )
    ops = ("--op", "sigmoid_mul", "--op", "rms_norm", "--isolate", "case")
    done = python("-c", script, *ops, *TINY, "--out", tmp_path / "run.json", check=False)
    failed, passed = Results.load(tmp_path / "run.json").rows.values()
    assert done.returncode == 1 and "FAILED" in done.stdout
    assert failed["error"].startswith("AssertionError: y is wrong") and "error" not in passed


def work(item):
    if item == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if item == "exit":
        os._exit(3)
    if item == "hang":
        time.sleep(600)
    if item == "raise":
        raise MemoryError("planted")
    return {"process": os.getpid()}


# This process has threads, but the work above takes none of their locks.
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("crash", "the process ended with SIGKILL"),
        ("exit", "the process ended with exit status 3"),
        ("hang", "no result after 2 seconds"),
        ("raise", "MemoryError: planted"),
    ],
)
def test_a_fault_costs_one_row(monkeypatch, fault, error):
    monkeypatch.setattr(isolation, "CONTEXT", multiprocessing.get_context("fork"))
    items = ["a", "b", fault, "c"]
    rows = list(isolation.in_processes(work, items, 2 if fault == "hang" else 60))
    assert [item for item, _ in rows] == items
    a, b, failed, c = (outcome for _, outcome in rows)
    assert failed == {"error": error}
    assert a == b and len({a["process"], c["process"], os.getpid()}) == 3
    assert not {a["process"], c["process"]} & {p.pid for p in multiprocessing.active_children()}


def test_a_result_file_is_not_overwritten(command, tmp_path):
    path = tmp_path / "run.json"
    path.write_text("precious")
    for arguments, message in [
        ([path], "replace it with --force"),
        ([tmp_path, "--force"], "is a folder"),
        ([path / "below.json"], "cannot be written"),
    ]:
        status, printed = command("--op", "rms_norm", *TINY, "--out", *arguments)
        assert status == 2 and message in printed
    assert path.read_text() == "precious"


def test_a_read_only_folder_is_refused_before_anything_is_measured(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Suite, "run", lambda *_: pytest.fail("it measured"))
    tmp_path.chmod(0o555)
    # Root may write to any ordinary folder.
    folder = "/proc" if os.access(tmp_path, os.W_OK) else tmp_path
    status, printed = command("--op", "rms_norm", *TINY, "--out", f"{folder}/run.json")
    assert status == 2 and "cannot be written" in printed


def test_the_file_of_an_earlier_release_opens_whole(tmp_path):
    path = ROOT / "tests/fixtures/d2ab7fa/results.json"
    results = Results.load(path)
    assert results.rows and results.rows == json.loads(path.read_text())["rows"]
    results.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


def test_compare(command, tmp_path):
    old = dict.fromkeys(["faster", "slower", "same", "broke", "dropped"], timed(100))
    new = {"faster": timed(50), "slower": timed(200), "same": timed(101), "added": timed(1)}
    Results(RUN, old).save(tmp_path / "old.json")
    Results(RUN, new | {"broke": {"error": "planted"}}).save(tmp_path / "new.json")
    status, printed = command("--compare", tmp_path / "old.json", tmp_path / "new.json")
    assert status == 0
    assert [" ".join(line.split()) for line in printed.splitlines()] == [
        "old: A chip, commit abc",
        "new: A chip, commit abc",
        "faster 100.0 us -> 50.0 us 2.00x faster",
        "slower 100.0 us -> 200.0 us 0.50x SLOWER",
        "same 100.0 us -> 101.0 us 0.99x within the spread",
        "broke old: ran; new: planted",
        "dropped only in the old file",
        "added only in the new file",
    ]


def with_row(row):
    return json.dumps({"format": FORMAT, "run": RUN, "rows": {"a/b": row}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ("", "is not a benchmark result file"),
        (with_row(timed(1))[:-9], "is not a benchmark result file"),
        ("[1]", "no format number"),
        (json.dumps({"format": FORMAT + 1}), f"has format {FORMAT + 1}, and this version reads"),
        (
            json.dumps({"format": FORMAT, "run": {}, "rows": {}}),
            "missing required field `hardware`",
        ),
        (with_row({}), "a/b has neither our time nor an error"),
        (with_row({"microseconds": {"ours": [1]}}), "a/b: .* length 3.*microseconds"),
        (with_row(timed(0)), "a/b: .*microseconds"),
        (with_row(timed(float("nan"))), "a/b: .*microseconds"),
        (with_row(timed(1) | {"bytes": "many"}), "a/b: .* got `str` .*bytes"),
        ("[" * 100_000, "is not a benchmark result file"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(command, tmp_path, content, message):
    path = tmp_path / "bad.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(ResultsError, match=message):
        Results.load(path)
    status, printed = command("--compare", path, path)
    assert status == 2 and str(path) in printed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_loads(tmp_path, encoding):
    (tmp_path / "run.json").write_text(with_row(timed(1)) + "\r\n", encoding=encoding)
    assert Results.load(tmp_path / "run.json") == Results(RUN, {"a/b": timed(1)})


def test_a_slow_start_does_not_leave_a_rival_with_short_rounds(monkeypatch):
    costs = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(costs)))
    rivals = {"slow at first": lambda: costs.append(64 if len(costs) < 3 else 1)}
    assert timing.race(rivals, "cpu", rounds=3, seconds=64) == {"slow at first": (1, 1, 1)}
    assert len(costs) == 3 + 1 + 64 + 64
