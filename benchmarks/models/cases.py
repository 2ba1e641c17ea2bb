"""The work that is timed. Each function returns the measured fields of a result row."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import torch_metaltile as mt
from torch_metaltile.launches import all_launches
from torch_metaltile.timing import race

from ..memory import peak_bytes
from .shapes import build, twin

Call = Callable[[], Any]
Row = dict[str, Any]

COMPILED = {"compile": "default", "cuda_graphs": "reduce-overhead"}
# The relative RMS difference allowed from the stock model. In bfloat16 a random router's near ties
# fall either way, which moves the logits by some percent; a wrong answer differs by about 1.
LARGEST_DIFFERENCE = 0.25


@dataclass
class Options:
    device: str
    rivals: Sequence[str]
    rounds: int
    tiny: bool


def _checked(ours: Tensor, stock: Tensor) -> float:
    difference = float((ours.float() - stock.float()).norm() / stock.float().norm())
    if not difference <= LARGEST_DIFFERENCE:
        raise AssertionError(f"the answer differs from the stock model's by {difference:.2g}")
    return float(f"{difference:.2g}")


def _timed(
    calls: dict[str, Call], options: Options, per: int = 1, expected: Tensor | None = None
) -> Row:
    """Times the calls, and divides each time by `per`.

    A call other than "ours" and "stock" is dropped if it raises or does not return `expected`.
    """
    failed = {}
    for name in calls.keys() - {"ours", "stock"}:
        try:
            result = calls[name]()
            if expected is not None:
                _checked(result, expected)
        except Exception as error:
            failed[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            del calls[name]
    times = race(calls, options.device, options.rounds, seconds=0.001)
    return {
        "microseconds": {
            name: [float(f"{t * 1e6 / per:.4g}") for t in timing] for name, timing in times.items()
        },
        "failed_rivals": failed,
    }


@torch.no_grad()
def decode_step(model: Any, ids: Tensor) -> tuple[Tensor, list[str]]:
    """The logits of the last token, decoded alone, and what the last layer launched for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: transformers.DynamicCache(config=model.config)}
    model(ids[:, :-2], **cache)
    model(ids[:, -2:-1], **cache)
    layer, launches = model.model.layers[-1], []
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as counting:
        hooks.enter_context(
            layer.register_forward_pre_hook(
                lambda *_: launches.append(counting.enter_context(all_launches()))
            )
        )
        hooks.enter_context(layer.register_forward_hook(lambda *_: counting.close()))
        logits = model(ids[:, -1:], **cache).logits
    return logits, launches[0]


def decode(shape: str, options: Options) -> Row:
    """Greedy `generate` at batch 1. Times are per new token, and include the prompt's."""
    stock = build(shape, options.device, options.tiny)
    models = {"ours": twin(stock), "stock": stock}
    mt.patch(models["ours"])
    ids = torch.randint(1, stock.config.vocab_size, (1, 16)).to(options.device)
    new = 4 if options.tiny else 48

    def generate(model: Any, tokens: int, **extra: Any) -> Call:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        mask = torch.ones_like(ids)
        return lambda: model.generate(ids, attention_mask=mask, do_sample=False, **lengths, **extra)

    steps = {name: decode_step(model, ids) for name, model in models.items()}
    difference = _checked(steps["ours"][0], steps["stock"][0])
    calls = {name: generate(model, new) for name, model in models.items()}
    for name in COMPILED.keys() & options.rivals:
        config = transformers.CompileConfig(mode=COMPILED[name], fullgraph=False)
        config._compile_all_devices = True
        calls[name] = generate(
            twin(stock), new, cache_implementation="static", compile_config=config
        )
    return _timed(calls, options, per=new) | {
        "peak_bytes": {n: peak_bytes(generate(m, 3), options.device) for n, m in models.items()},
        "launches_a_layer": {name: len(launches) for name, (_, launches) in steps.items()},
        "difference": difference,
    }


@contextlib.contextmanager
def _globals(module: Any, values: dict[str, Any]) -> Iterator[None]:
    before = dict(vars(module))
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)


def _with_liger(stock: Any, step: Callable[[Any], Tensor]) -> Call:
    """Liger also changes the modelling module, so its changes hold only while its model runs."""
    module = sys.modules[type(stock).__module__]

    @functools.cache
    def patched() -> tuple[Any, dict[str, Any]]:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        model, forward = twin(stock), type(stock).forward
        with _globals(module, {}):
            apply_liger_kernel_to_qwen3(model=model)
            type(stock).forward = forward
            return model, dict(vars(module))

    def call() -> Tensor:
        model, changed = patched()
        with _globals(module, changed):
            return step(model)

    return call


def train(shape: str, options: Options, checkpointing: bool = False) -> Row:
    """Forward and backward on 8 x 2048 tokens. The peak includes the gradients."""
    stock = build(shape, options.device, options.tiny).train()
    if checkpointing:
        stock.gradient_checkpointing_enable()
    ours = twin(stock)
    mt.patch(ours)
    size = (2, 16) if options.tiny else (8, 2048)
    ids = torch.randint(1, stock.config.vocab_size, size).to(options.device)

    def step(model: Any) -> Tensor:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        gradient = model.model.layers[0].mlp.down_proj.weight.grad
        model.zero_grad()
        return gradient

    calls: dict[str, Call] = {"ours": lambda: step(ours), "stock": lambda: step(stock)}
    expected = step(stock)
    difference = _checked(step(ours), expected)
    if "liger" in options.rivals and options.device == "cuda":
        calls["liger"] = _with_liger(stock, step)
    row = _timed(calls, options, expected=expected)
    peaks = {name: peak_bytes(call, options.device) for name, call in calls.items()}
    return row | {"peak_bytes": peaks, "difference": difference}


@torch.no_grad()
def matvec(shape: str, options: Options) -> Row:
    """One token through every matrix of the model, and a plain read of as many bytes."""
    model = build(shape, options.device, options.tiny)
    weights = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    pairs = [(torch.randn_like(weight[:1]), weight) for weight in weights]
    difference = max(_checked(mt.linear(*pair), F.linear(*pair)) for pair in pairs)
    size = sum(weight.nbytes for weight in weights)
    buffer = torch.rand(size // 4096, 1024, device=options.device)
    calls: dict[str, Call] = {
        "ours": lambda: [mt.linear(*pair) for pair in pairs],
        "stock": lambda: [F.linear(*pair) for pair in pairs],
        # The faster of these two is the read bandwidth.
        "read_sum": buffer.sum,
        "read_mv": lambda: buffer.mv(buffer[0]),
    }
    row = _timed(calls, Options(options.device, (), 5 * options.rounds, options.tiny))
    times = {name: timing[0] for name, timing in row["microseconds"].items()}
    read = min(times["read_sum"], times["read_mv"])
    return row | {
        "bytes": size,
        "share_of_read_bandwidth": {n: round(read / times[n], 3) for n in ("ours", "stock")},
        "peak_bytes": {n: peak_bytes(calls[n], options.device) for n in ("ours", "stock")},
        "difference": difference,
    }


# A label's work, its shape, and the devices on which it runs unless cases are named.
CASES: dict[str, tuple[Callable[[str, Options], Row], str, tuple[str, ...]]] = {
    "smollm2-135m-generate": (decode, "smollm2-135m", ("cpu", "mps")),
    "smollm2-135m-matvec": (matvec, "smollm2-135m", ("cpu", "mps")),
    "qwen3-0.6b-decode": (decode, "qwen3-0.6b", ("cuda", "mps")),
    "qwen3-30b-a3b-8-layers-decode": (decode, "qwen3-30b-a3b-8-layers", ("cuda",)),
    "qwen3-0.6b-train": (train, "qwen3-0.6b", ("cuda",)),
    "qwen3-0.6b-train-checkpointed": (
        functools.partial(train, checkpointing=True),
        "qwen3-0.6b",
        ("cuda",),
    ),
}
