"""Runs an op and holds it to its reference. The tests, `check` and the benchmarks all use this."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .calls import Arguments, differentiable, dtype_of, invoke, mapped, output_specs
from .model import Case
from .tolerance import Expected, check


def _copy_to(arguments: Arguments, device: str, wide: bool) -> Arguments:
    def copy(t: Tensor) -> Tensor:
        t = t.detach().to(device, copy=True)
        return t.double() if wide and t.is_floating_point() else t

    return mapped(arguments, copy)


def _terms(case: Case, wide: Arguments) -> list[Tensor] | None:
    entry, terms = case.entry, case.entry.tolerance.terms
    if terms is None:
        return None
    if isinstance(terms, str):
        return invoke(entry.resolve(terms), wide)
    positive = {name: mapped(wide[name], torch.abs) for name in terms}
    return invoke(entry.function("reference"), wide | positive)


def check_outputs(case: Case, arguments: Arguments, outputs: list[Tensor], on: str = "cpu") -> None:
    """Raises AssertionError unless the outputs are right. The reference runs on device `on`."""
    entry, tolerance = case.entry, case.entry.tolerance
    wide = _copy_to(arguments, on, wide=True)
    exact = invoke(entry.function("reference"), wide)
    terms = _terms(case, wide)
    eager = None
    if tolerance.kind == "like_eager":
        eager = invoke(entry.function("reference"), _copy_to(arguments, on, wide=False))
    roundings: Counter[torch.dtype] = Counter()
    for dtype, count in tolerance.roundings.items():
        roundings[getattr(torch, dtype(case.values))] += int(count(case.values))
    for i, ((name, spec), got) in enumerate(zip(output_specs(case), outputs, strict=True)):
        if got.dtype != dtype_of(case, spec):
            raise AssertionError(f"{name} is {got.dtype}, not {dtype_of(case, spec)}")
        expected = Expected(
            tolerance.kind, exact[i], eager and eager[i], terms and terms[i], roundings
        )
        check(name, got, expected)


def _gradients(
    case: Case, function: Callable[..., Any], arguments: Arguments, incoming: list[Tensor]
) -> tuple[Tensor, ...]:
    leaves = [t.requires_grad_() for _, t in differentiable(case.entry, arguments)]
    outputs = invoke(function, arguments)
    pairs = [(y, g) for y, g in zip(outputs, incoming, strict=True) if y.is_floating_point()]
    grads = [g.to(y.device).to(y.dtype) for y, g in pairs]
    return torch.autograd.grad([y for y, _ in pairs], leaves, grads, materialize_grads=True)


def check_gradients(
    case: Case, arguments: Arguments, function: Callable[..., Any] | None = None
) -> None:
    """Raises AssertionError unless the gradient of every input is right."""
    entry, reference = case.entry, case.entry.function("reference")
    names = [name for name, _ in differentiable(entry, arguments)]
    if not names:
        return
    generator = torch.Generator().manual_seed(1)
    incoming = [
        torch.randn(case.shape(spec), generator=generator).to(dtype_of(case, spec))
        for _, spec in output_specs(case)
    ]
    ours = _gradients(case, function or entry.wrapper, mapped(arguments, Tensor.detach), incoming)
    exact = _gradients(case, reference, _copy_to(arguments, "cpu", wide=True), incoming)
    eager = _gradients(case, reference, _copy_to(arguments, "cpu", wide=False), incoming)
    for name, got, *references in zip(names, ours, exact, eager, strict=True):
        check(f"the gradient of {name}", got, Expected(entry.tolerance.gradient, *references))


def verify(case: Case, arguments: Arguments) -> None:
    """Checks the outputs and the gradients."""
    check_outputs(case, arguments, invoke(case.entry.wrapper, arguments))
    check_gradients(case, arguments)
