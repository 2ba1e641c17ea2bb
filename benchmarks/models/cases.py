"""The work that is timed. Each function returns the measured fields of a result row."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_metaltile as mt
from torch_metaltile.timing import plain_reads

from ..memory import peak_bytes
from .generating import batch, decode, prompt, sampling, second_call
from .measuring import Call, Options, Row, checked, timed
from .packed import lora_step, packed_decode, packed_prompt
from .shapes import build, twin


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
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        model, forward = twin(stock), type(stock).forward
        with _globals(module, {}):
            MODEL_TYPE_TO_APPLY_LIGER_FN[stock.config.model_type](model=model)
            type(stock).forward = forward
            return model, dict(vars(module))

    def call() -> Tensor:
        model, changed = patched()
        with _globals(module, changed):
            return step(model)

    return call


def train(shape: str, options: Options, checkpointing: bool = False, rows: int = 8) -> Row:
    """Forward and backward on rows of 2048 tokens. The peak includes the gradients."""
    stock = build(shape, options.device, options.tiny).train()
    if checkpointing:
        stock.gradient_checkpointing_enable()
    ours = twin(stock)
    mt.patch(ours)
    size = (2, 16) if options.tiny else (rows, 2048)
    ids = torch.randint(1, stock.config.vocab_size, size).to(options.device)

    def step(model: Any) -> Tensor:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        gradient = model.model.layers[0].input_layernorm.weight.grad
        model.zero_grad()
        return gradient

    calls: dict[str, Call] = {"ours": lambda: step(ours), "stock": lambda: step(stock)}
    expected = step(stock)
    difference = checked(step(ours), expected)
    if "liger" in options.rivals and options.device == "cuda":
        calls["liger"] = _with_liger(stock, step)
    row = timed(calls, options, expected=expected)
    peaks = {name: peak_bytes(call, options.device) for name, call in calls.items()}
    return row | {"peak_bytes": peaks, "difference": difference}


@torch.no_grad()
def matvec(shape: str, options: Options) -> Row:
    """One token through every matrix of the model, and a plain read of as many bytes."""
    model = build(shape, options.device, options.tiny)
    weights = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    pairs = [(torch.randn_like(weight[:1]), weight) for weight in weights]
    difference = max(checked(mt.linear(*pair), F.linear(*pair)) for pair in pairs)
    size = sum(weight.nbytes for weight in weights)
    calls: dict[str, Call] = {
        "ours": lambda: [mt.linear(*pair) for pair in pairs],
        "stock": lambda: [F.linear(*pair) for pair in pairs],
        **plain_reads(size, options.device),
    }
    row = timed(calls, options._replace(rounds=5 * options.rounds))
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
    "qwen3-0.6b-sampling": (sampling, "qwen3-0.6b", ("cuda", "mps")),
    "qwen3-0.6b-second-call": (second_call, "qwen3-0.6b", ("cuda", "mps")),
    "unknown-0.6b-decode": (decode, "unknown-0.6b", ("cuda", "mps")),
    "qwen3-8b-decode": (decode, "qwen3-8b", ("cuda",)),
    "qwen3-8b-batch-8": (functools.partial(batch, 8), "qwen3-8b", ("cuda",)),
    "qwen3-8b-batch-32": (functools.partial(batch, 32), "qwen3-8b", ("cuda",)),
    "qwen3-30b-a3b-8-layers-decode": (decode, "qwen3-30b-a3b-8-layers", ("cuda",)),
    "smollm2-135m-4bit-generate": (packed_decode, "smollm2-135m", ("cpu", "mps")),
    "qwen3-8b-4bit-decode": (packed_decode, "qwen3-8b", ("cuda",)),
    "qwen3-8b-4bit-prompt": (packed_prompt, "qwen3-8b", ("cuda",)),
    "qwen3-8b-12-layers-4bit-lora": (lora_step, "qwen3-8b-12-layers", ("cuda",)),
    "qwen3.5-0.8b-decode": (decode, "qwen3.5-0.8b", ("cuda", "mps")),
    "qwen3.5-0.8b-prompt": (prompt, "qwen3.5-0.8b", ("cuda", "mps")),
    "qwen3.5-0.8b-train": (functools.partial(train, rows=2), "qwen3.5-0.8b", ("cuda",)),
    "gemma4-small-train": (train, "gemma4-small", ("cuda",)),
    "gpt-oss-small-train": (train, "gpt-oss-small", ("cuda",)),
    "phi3-small-train": (train, "phi3-small", ("cuda",)),
    "qwen3-0.6b-train": (train, "qwen3-0.6b", ("cuda",)),
    "qwen3-0.6b-train-checkpointed": (
        functools.partial(train, checkpointing=True),
        "qwen3-0.6b",
        ("cuda",),
    ),
}
