"""Checks and times one case."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_metaltile import machine, record_launches
from torch_metaltile.manifest.calls import (
    Arguments,
    bound,
    build,
    bytes_moved,
    differentiable,
    invoke,
    mapped,
    output_specs,
    spared,
)
from torch_metaltile.manifest.model import Case, TensorSpec
from torch_metaltile.manifest.verify import check_gradients, check_outputs
from torch_metaltile.timing import race

from . import rivals
from .memory import keep_freed_memory, peak_bytes

Call = Callable[[], Any]
CHECKED_ROWS = 64
LAUNCH_BOUND_BYTES = 1 << 20


def check_answer(case: Case, arguments: Arguments, device: str) -> None:
    """Checks the last rows of the full result, or a small case if rows are not independent."""
    entry = case.entry
    if entry.independent is None or case.backward:
        small = case.capped()
        given = build(small, device)
        check_outputs(small, given, invoke(entry.wrapper, spared(entry, given)))
        if case.backward:
            check_gradients(small, given)
    if entry.independent is None:
        return

    def last_rows(value: Any, spec: TensorSpec) -> Any:
        dims = [str(dim) for dim in spec.shape]
        if entry.independent not in dims:
            return value
        rows = (slice(None),) * dims.index(entry.independent) + (slice(-CHECKED_ROWS, None),)
        return mapped(value, lambda t: t[rows])

    outputs = invoke(entry.wrapper, spared(entry, arguments))
    outputs = [last_rows(y, spec) for y, (_, spec) in zip(outputs, output_specs(case), strict=True)]
    inputs = {name: last_rows(arguments[name], spec) for name, spec in case.inputs.items()}
    check_outputs(case, arguments | inputs, outputs, on="cuda" if device == "cuda" else "cpu")


def with_backward(calls: dict[str, Call], leaves: list[Tensor]) -> dict[str, Call]:
    grads = [torch.randn_like(y) for y in tree_leaves(calls["ours"]())]

    def both(call: Call) -> Call:
        return lambda: torch.autograd.grad(call(), leaves, grads)

    for leaf in leaves:
        leaf.requires_grad_()
    return {name: both(call) for name, call in calls.items()}


def limits(case: Case, arguments: Arguments, device: str) -> dict[str, Call]:
    """The calls that show how fast the case could be.

    One is a copy that moves as many bytes. A tiny case also gets a torch.add: the cost of a launch.
    """
    size = bytes_moved(case)
    source = torch.rand(max(size // 8, 1), device=device)
    target = torch.empty_like(source)
    calls: dict[str, Call] = {"copy": lambda: target.copy_(source)}
    if size < LAUNCH_BOUND_BYTES:
        x = max(
            (t for t in tree_leaves(arguments) if isinstance(t, Tensor) and t.nbytes <= size),
            key=Tensor.numel,
        )
        pair = (x, x.clone())
        calls["add"] = lambda: torch.add(*pair)
    return calls


def measure(case: Case, device: str, wanted: Collection[str], rounds: int) -> dict[str, Any]:
    """Checks the op, and times it beside the `wanted` implementations. Returns a result row."""
    if machine.is_simulated(device):
        case, wanted = case.capped(), set(wanted) & {"eager", "copy", "add"}
    keep_freed_memory()
    entry, arguments = case.entry, build(case, device)
    check_answer(case, arguments, device)

    calls = {"ours": bound(entry, entry.wrapper, arguments)}
    for name, find in rivals.FUNCTIONS.items():
        if name in wanted and (function := find(case, device)):
            calls[name] = bound(entry, function, arguments)
    if "mlx" in wanted and (prepare := rivals.mlx(case, device)):
        calls["mlx"] = bound(entry, prepare, arguments)()
    if case.backward:
        calls = with_backward(calls, [t for _, t in differentiable(entry, arguments)])

    peaks, failed = {}, {}
    for name, call in list(calls.items()):
        try:
            call()
            peaks[name] = None if name == "mlx" else peak_bytes(call, device)
        except Exception as error:
            if name == "ours":
                raise
            failed[name] = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
            del calls[name]
    with record_launches() as launches:
        output_bytes = sum(y.nbytes for y in tree_leaves(calls["ours"]()))
    if not case.backward:
        calls |= {
            name: call for name, call in limits(case, arguments, device).items() if name in wanted
        }

    times = race(calls, device, rounds, seconds=0.005 if device == "cuda" else 0.02)
    return {
        "bytes": bytes_moved(case),
        "flops": int(entry.flops(case.values)),
        "output_bytes": output_bytes,
        "kernels": list(dict.fromkeys(launch.kernel for launch in launches)),
        "microseconds": {
            name: [float(f"{t * 1e6:.4g}") for t in timing] for name, timing in times.items()
        },
        "peak_bytes": peaks,
        "failed_rivals": failed,
    }
