"""Checks every op on each device, and prints a report to paste into a bug."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from rich.console import Console
from rich.progress import track

from .. import machine
from .._native import catalogue, extension
from ..manifest.calls import build, differentiable, invoke
from ..manifest.model import Case, Entry
from ..manifest.sampling import covering_cases
from ..manifest.verify import verify

Step = tuple[str, Callable[[], object]]
SHOWN_FAILURES = 20


def _compilations(device: str) -> Iterator[Step]:
    for variant in catalogue.listed():
        for aligned in (True, False):
            form = "aligned" if aligned else "unaligned"
            step = partial(
                extension.prepare, variant.kernel.name, variant.arguments, aligned, device
            )
            yield f"{variant.name} ({form})", step


def _launch_on_the_cpu(case: Case) -> None:
    """Makes the op's calls that `verify` makes, and checks nothing."""
    arguments = build(case, "cpu")
    invoke(case.entry.wrapper, arguments)
    for _, leaf in differentiable(case.entry, arguments):
        leaf.requires_grad_()
    outputs = [y for y in invoke(case.entry.wrapper, arguments) if y.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])


def _verify(case: Case, device: str) -> None:
    verify(case, build(case, device))


def _failures(title: str, steps: Sequence[Step]) -> list[str]:
    failures = []
    console = Console(stderr=True)
    for name, step in track(
        steps, title, console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            step()
        except Exception as error:
            first_lines = "\n    ".join(str(error).splitlines()[:6])
            failures.append(f"  FAILED {name}: {type(error).__name__}: {first_lines}")
    print(f"  {title}: {len(steps) - len(failures)} of {len(steps)} passed", flush=True)
    print(*failures[:SHOWN_FAILURES], sep="\n", end="\n" if failures else "")
    if len(failures) > SHOWN_FAILURES:
        print(f"  and {len(failures) - SHOWN_FAILURES} more")
    return failures


def run(devices: Sequence[str], entries: Sequence[Entry], compile_all: bool = True) -> int:
    print("torch-metaltile check")
    for name, version in machine.versions().items():
        print(f"  {name}: {version}")
    cases = [case for entry in entries for case in covering_cases(entry)]
    ops = entries[0].name if len(entries) == 1 else f"{len(entries)} ops"
    failures = []
    for device in devices:
        print(f"{device}: {machine.describe(device)}", flush=True)
        if device == "cpu":
            catalogue.prepare_cpu_for(partial(_launch_on_the_cpu, case) for case in cases)
        elif compile_all:
            failures += _failures("kernels compiled", list(_compilations(device)))
        steps: list[Step] = [(repr(case), partial(_verify, case, device)) for case in cases]
        failures += _failures(f"cases of {ops}, with gradients", steps)
    print(f"FAILED: {len(failures)} in all" if failures else "All passed.")
    return int(bool(failures))
