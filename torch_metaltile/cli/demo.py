"""Checks and times the ops at the sizes of a mixture-of-experts model."""

from collections.abc import Callable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .. import machine
from .._native import catalogue
from ..launches import all_launches
from ..manifest.calls import bound, build, invoke
from ..manifest.model import Case, Entry
from ..manifest.verify import check_outputs
from ..timing import race

PHASES = {"moe-decode": "Decode, 1 token", "moe-prefill": "Prefill, 512 tokens"}


def _launches(call: Callable[[], object]) -> int:
    with all_launches() as launches:
        call()
    return len(launches)


def _launch_small(case: Case) -> None:
    invoke(case.entry.wrapper, build(case.capped(), "cpu"))


def _cells(case: Case, device: str) -> list[str]:
    entry, arguments = case.entry, build(case, device)
    check_outputs(case, arguments, invoke(entry.wrapper, arguments))
    ours, eager = (bound(entry, f, arguments) for f in (entry.wrapper, entry.function("eager")))
    times = race({"ours": ours, "eager": eager}, device, rounds=5)
    return [
        f"{times['ours'].median * 1e6:,.1f}",
        f"{times['eager'].median * 1e6:,.1f}",
        f"{times['eager'].median / times['ours'].median:.1f}x",
        f"{_launches(ours)} / {_launches(eager)}",
        "[green]right[/]",
    ]


def run(device: str, entries: Sequence[Entry], named: bool = False) -> int:
    console = Console(highlight=False)
    phases = {
        title: [c for e in entries for c in e.cases() if c.label.startswith(f"{label}/")]
        for label, title in PHASES.items()
    }
    if not any(phases.values()):
        console.print("The demo has no case for these ops. The `check` command tests every op.")
        return 1
    simulated = machine.is_simulated(device)
    console.print(f"torch-metaltile on {device} ({machine.describe(device)})")
    if simulated:
        console.print("Times are simulated, on fewer tokens, and say nothing about a real GPU.")
    if device == "cpu":
        every = (case for cases in phases.values() for case in cases if case.runs_on(device))
        catalogue.prepare_cpu_for(partial(_launch_small, case) for case in every)
    failures = []
    for title, cases in phases.items():
        numbers = ("ours, us", "eager, us", "speed-up", "launches")
        table = Table(
            title, *(Column(n, justify="right") for n in numbers), "result", box=box.SIMPLE_HEAD
        )
        with console.status(title):
            for case in (c for c in cases if c.runs_on(device)):
                try:
                    table.add_row(
                        case.entry.name, *_cells(case.capped() if simulated else case, device)
                    )
                except Exception as error:
                    table.add_row(case.entry.name, "", "", "", "", "[red]FAILED[/]")
                    failures.append(f"{case.id}: {error}")
        console.print(table)
    console.print("Qwen3-30B-A3B's sizes, in bfloat16 (float32 where an op takes that).")
    console.print("Launches are ours / eager's. Each result is checked against float64.")
    shown = {case.entry.name for cases in phases.values() for case in cases}
    if named and (left := [entry.name for entry in entries if entry.name not in shown]):
        console.print(f"The demo has no case for {', '.join(left)}.")
    for failure in failures:
        console.print(failure, markup=False)
    return int(bool(failures))
