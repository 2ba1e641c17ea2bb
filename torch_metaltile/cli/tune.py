"""Times the routes of attention, and stores the winners."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch

from .. import machine
from .._native import CompilerError
from ..manifest.calls import Arguments, build, invoke
from ..manifest.loader import entries
from ..manifest.model import Case
from ..manifest.verify import check_gradients, check_outputs
from ..ops.attention import attention
from ..timing import race
from ..tuning import choices, store


def candidates(device: str, training: bool) -> list[str]:
    """The routes to time: none that keeps the scores for the backward pass.

    A fused route ends in its thread count. A CPU's groups have one thread, so one count will do.
    """
    fused = [route for route in store.FUSED_ROUTES if device != "cpu" or route.endswith("-128")]
    keeps_scores = device == "mps" and training and not choices.MPS_HAS_EFFICIENT_ATTENTION
    return fused if keeps_scores else [*fused, "torch"]


def _case(dtype: str, width: int, causal: bool, batch: int, heads: int, tokens: int) -> Case:
    sizes = {
        "B": batch,
        "QH": heads,
        "KH": max(heads // 4, 1),
        "S": tokens,
        "L": tokens,
        "D": width,
    }
    return Case(
        entries()["attention"], "tuning", {**sizes, "T": dtype, "M": "bool", "is_causal": causal}
    )


def _check(case: Case, device: str, training: bool) -> None:
    arguments = build(case, device)
    check_outputs(case, arguments, invoke(attention, arguments))
    if training:
        check_gradients(case, arguments)


def _call(arguments: Arguments, route: str, training: bool) -> Callable[[], object]:
    inputs = [arguments[name].detach().requires_grad_(training) for name in "qkv"]
    forward = partial(attention, *inputs, is_causal=arguments["is_causal"], route=route)
    grad = torch.ones_like(inputs[0])
    return (lambda: torch.autograd.grad(forward(), inputs, grad)) if training else forward


def contest(
    device: str, dtype: str, width: int, tokens: int, causal: bool, training: bool
) -> dict[str, float]:
    """Seconds for each route that gives the right answer."""
    small = _case(dtype, width, causal, 1, 2, 70)
    batch, heads = (1, 4) if device == "cpu" else (8192 // tokens if device == "cuda" else 1, 16)
    arguments = build(
        small
        if machine.is_simulated(device)
        else _case(dtype, width, causal, batch, heads, tokens),
        device,
    )
    calls = {}
    for route in candidates(device, training):
        try:
            _check(small.changed(route=route), device, training)
            call = _call(arguments, route, training)
            call()
        except CompilerError:
            raise  # it says nothing about the route, and torch's would be stored as the winner
        except Exception as error:
            print(f"  dropped {route}: {str(error).strip().splitlines()[0]}")
        else:
            calls[route] = call
    return {route: timing.median for route, timing in race(calls, device, 3, 0.005).items()}


def run(device: str, dtypes: Sequence[str], widths: Sequence[int]) -> int:
    note = "; times are simulated" if machine.is_simulated(device) else ""
    print(f"Tuning attention on {machine.describe(device)}{note}")
    found: store.Winners = {}
    lengths = (choices.LONG // 4, choices.LONG * (1 if device == "cpu" else 2))
    kinds = list(itertools.product(dtypes, widths, lengths, (False, True), (False, True)))
    for dtype, width, tokens, causal, training in kinds:
        kind = choices.kind_of_call(getattr(torch, dtype), width, tokens, causal, training)
        times = contest(device, dtype, width, tokens, causal, training)
        ranked = sorted(times, key=times.__getitem__)
        if ranked:
            fused = [route for route in ranked if route != "torch"]
            found[kind] = {"auto": ranked[0]} | ({"fused": fused[0]} if fused else {})
        print(
            f"{kind:42}",
            "  ".join(f"{route} {times[route] * 1e6:,.0f} us" for route in ranked),
            flush=True,
        )
    if store.save(device, found):
        print(f"Stored in {store.path()}")
    choices.winners[device] = store.load(device) | found
    return int(len(found) < len(kinds))
