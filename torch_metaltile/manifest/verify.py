"""Runs an op and holds it to its reference. The tests, `check` and the benchmarks all use this."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .calls import Arguments, differentiable, dtype_of, invoke, mapped, output_specs
from .model import Case, Kind
from .tolerance import Expected, check

Layout = Callable[[Tensor], Tensor]
# Finds the arguments that have a gradient, with their names.
Leaves = Callable[[Arguments], Iterable[tuple[str, Tensor]]]


def copy_to(arguments: Arguments, device: str, wide: bool) -> Arguments:
    def copy(t: Tensor) -> Tensor:
        t = t.detach().to(device, copy=True)
        return t.double() if wide and t.is_floating_point() else t

    return mapped(arguments, copy)


def _results(case: Case, function: Callable[..., object], arguments: Arguments) -> list[Tensor]:
    """The outputs, and then what the call leaves in copies of the inputs that it writes."""
    written = {name: arguments[name].clone() for name in case.entry.written if name in arguments}
    return [*invoke(function, arguments | written), *written.values()]


def _terms(case: Case, wide: Arguments) -> list[Tensor] | None:
    entry, terms = case.entry, case.entry.tolerance.terms
    if terms is None:
        return None
    if isinstance(terms, str):
        sizes = _results(case, entry.resolve(terms), wide)
    else:
        positive = {name: mapped(wide[name], torch.abs) for name in terms}
        sizes = _results(case, entry.function("reference"), wide | positive)
    return [size.abs() for size in sizes]  # what a call leaves unwritten keeps its sign


def expectations(case: Case, arguments: Arguments, on: str = "cpu") -> list[Expected]:
    """For each output, and then each input that the op writes. The reference runs on `on`."""
    entry, tolerance = case.entry, case.entry.tolerance
    changes = entry.resolve(tolerance.exact_inputs)(**arguments) if tolerance.exact_inputs else {}
    wide = copy_to(arguments | changes, on, wide=True)
    exact = _results(case, entry.function("reference"), wide)
    terms = _terms(case, wide)
    eager = None
    if tolerance.kind == "like_eager":
        eager = _results(case, entry.function("reference"), copy_to(arguments, on, wide=False))
    roundings: Counter[torch.dtype] = Counter()
    for dtype, count in tolerance.roundings.items():
        roundings[getattr(torch, dtype(case.values))] += int(count(case.values))
    return [
        Expected(
            tolerance.kind,
            truth,
            eager[i] if eager else None,
            terms[i] if terms else None,
            roundings,
        )
        for i, truth in enumerate(exact)
    ]


def check_outputs(
    case: Case,
    arguments: Arguments,
    outputs: list[Tensor],
    on: str = "cpu",
    after: Arguments | None = None,
) -> None:
    """Raises AssertionError unless the outputs are right. The reference runs on device `on`.

    Given the arguments as they are `after` the call, it also checks those that the op writes.
    """
    expected = expectations(case, arguments, on)
    results = list(zip(output_specs(case), outputs, strict=True))
    if after:
        results += [((n, spec), after[n]) for n, spec in case.inputs.items() if spec.written]
    for i, ((name, spec), got) in enumerate(results):
        if got.dtype != dtype_of(case, spec):
            raise AssertionError(f"{name} is {got.dtype}, not {dtype_of(case, spec)}")
        check(name, got, expected[i])


def _gradients(
    leaves_in: Leaves,
    function: Callable[..., object],
    arguments: Arguments,
    draws: list[list[Tensor]],
    lay_out: Layout = Tensor.detach,
) -> list[Tensor]:
    """For each input, its gradients, stacked: one for each set of incoming gradients in `draws`."""
    leaves = [t.requires_grad_() for _, t in leaves_in(arguments)]
    outputs = [y for y in invoke(function, arguments) if y.is_floating_point()]
    live = [i for i, y in enumerate(outputs) if y.requires_grad]
    if not live:
        raise AssertionError("no result has a gradient")
    results = []
    for incoming in draws:
        grads = [lay_out(incoming[i].to(outputs[i].device).to(outputs[i].dtype)) for i in live]
        more = incoming is not draws[-1]
        results.append(
            torch.autograd.grad(
                [outputs[i] for i in live], leaves, grads, more, materialize_grads=True
            )
        )
    return [torch.stack([g.cpu() for g in grads]) for grads in zip(*results, strict=True)]


def compare_gradients(
    function: Callable[..., object],
    reference: Callable[..., object],
    arguments: Arguments,
    leaves_in: Leaves,
    outputs: Iterable[tuple[Iterable[int], torch.dtype]],
    kind: Kind,
    lay_out: Layout = Tensor.detach,
    several: bool = True,
    wide_reference: Callable[..., object] | None = None,
) -> None:
    """`outputs` gives their shapes and dtypes, for random incoming gradients.

    `wide_reference` stands in for a `reference` that does not itself take float64.
    """
    if not (leaves := list(leaves_in(arguments))):
        return
    # In a tiny gradient the largest error, ours or eager's, is a matter of luck, so draw several.
    count = 4 if several and any(0 < t.numel() < 16 for _, t in leaves) else 1
    generator = torch.Generator().manual_seed(1)
    floating = [(tuple(shape), dtype) for shape, dtype in outputs if dtype.is_floating_point]
    draws = [
        [torch.randn(shape, generator=generator, device="cpu").to(d) for shape, d in floating]
        for _ in range(count)
    ]
    ours = _gradients(leaves_in, function, mapped(arguments, Tensor.detach), draws, lay_out)
    wide = copy_to(arguments, "cpu", wide=True)
    exact = _gradients(leaves_in, wide_reference or reference, wide, draws)
    eager = _gradients(leaves_in, reference, copy_to(arguments, "cpu", wide=False), draws)
    for (name, _), got, truth, rival in zip(leaves, ours, exact, eager, strict=True):
        stacked = (got, truth, rival)
        got, truth, rival = stacked if count > 1 else (each[0] for each in stacked)
        drawn = f", stacked over {count} incoming gradients," * (count > 1)
        check(f"the gradient of {name}{drawn}", got, Expected(kind, truth, rival))


def check_gradients(
    case: Case,
    arguments: Arguments,
    function: Callable[..., object] | None = None,
    lay_out: Layout = Tensor.detach,
) -> None:
    """Raises AssertionError unless the gradient of every input is right."""
    entry = case.entry
    compare_gradients(
        function or entry.wrapper,
        entry.function("reference"),
        arguments,
        partial(differentiable, entry),
        [(case.shape(spec), dtype_of(case, spec)) for _, spec in output_specs(case)],
        entry.tolerance.gradient,
        lay_out,
        several=function is None,
    )


def verify(case: Case, arguments: Arguments, lay_out: Layout = Tensor.detach) -> None:
    """Checks outputs, inputs and gradients. `lay_out` moves incoming gradients in memory."""
    before = copy_to(arguments, "cpu", wide=False)
    outputs = invoke(case.entry.wrapper, arguments)
    check_unchanged(case.entry.written, before, arguments)
    check_outputs(case, before, outputs, after=arguments)
    check_gradients(case, arguments, lay_out=lay_out)
    check_unchanged(case.entry.written, before, arguments)


def check_unchanged(written: Container[str], before: Arguments, arguments: Arguments) -> None:
    for name, original in before.items():
        if name in written:
            continue
        for now, then in zip(tree_leaves(arguments[name]), tree_leaves(original), strict=True):
            if isinstance(now, Tensor) and not now.cpu().allclose(then, 0, 0, equal_nan=True):
                raise AssertionError(f"the input {name} was changed")
