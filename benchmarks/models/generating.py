"""The cases that time `generate`. Each function returns the measured fields of a result row."""

import contextlib
import functools
import inspect
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_metaltile as mt
from torch_metaltile import timing
from torch_metaltile.cli.generate import bytes_a_token
from torch_metaltile.launches import all_launches
from torch_metaltile.patching import Report

from ..memory import peak_bytes
from .measuring import Call, Options, Row, checked, rounded, timed
from .shapes import build, twin

COMPILED = {"compile": "default", "cuda_graphs": "reduce-overhead"}
SAMPLING = {"top_k": 50, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1}
PROMPT = 16

# Generates this many tokens.
Generate = Callable[[int], object]


def prompt_for(model: Any, batch: int = 1) -> Tensor:
    return torch.randint(1, model.config.vocab_size, (batch, PROMPT)).to(model.device)


def generator(model: Any, ids: Tensor, **options: Any) -> Generate:
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False} | options
    return lambda new: model.generate(ids, min_new_tokens=new, max_new_tokens=new, **options)


def require_replay(model: Any) -> None:
    """A call that fell back would have transformers' loop timed as ours."""
    report = str(Report(model)).partition("recorded and replayed")[2]
    if "NOT in use" in report or "in use" not in report:
        raise AssertionError(f"generate is not replayed:{report}")


def a_token(rivals: dict[str, Generate], options: Options, read: int = 0) -> Row:
    """A token's time is the difference between a long text's and a short one's, a token.

    With `read`, a plain read of that many bytes takes its turn too, and gives the bandwidth.
    """
    short, long = (3, 7) if options.tiny else (4, 196)
    # The stock model is slow enough to be timed on a quarter.
    counts = {name: (long - short) // (4 if name == "stock" else 1) for name in rivals}
    reads = timing.plain_reads(read, options.device) if read else {}
    failed = {}
    for name, generate in list(rivals.items()):
        try:
            for new in short + counts[name], short, short:
                generate(new)
        except Exception as error:
            if name in ("ours", "stock"):
                raise
            failed[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            del rivals[name]
    times: dict[str, list[float]] = {name: [] for name in (*rivals, *reads)}
    for _ in range(options.rounds):
        for name, generate in rivals.items():
            few, many = (
                timing.seconds_for(functools.partial(generate, new), 1, options.device)
                for new in (short, short + counts[name])
            )
            # Noise can outweigh the few tokens of a toy size.
            times[name].append(max(many - few, many / 100) / counts[name])
        for name, result in timing.race(reads, options.device, rounds=3).items():
            times[name].append(result.median)
    middle = {name: statistics.median(each) for name, each in times.items()}
    row: Row = {
        "microseconds": {n: rounded((middle[n], min(times[n]), max(times[n]))) for n in rivals},
        "failed_rivals": failed,
    }
    if reads:
        least = min(middle[name] for name in reads)
        row["share_of_read_bandwidth"] = {name: round(least / middle[name], 3) for name in rivals}
        row["bytes"] = read
    return row


@torch.no_grad()
def decode_step(model: Any, ids: Tensor, index: int = 0) -> tuple[Tensor, list[str]]:
    """The logits of the last token, decoded alone, and what that layer launched for it."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: transformers.DynamicCache(config=model.config)}
    model(ids[:, :-2], **cache)
    model(ids[:, -2:-1], **cache)
    layer, launches = model.model.layers[index], []
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as counting:
        hooks.enter_context(
            layer.register_forward_pre_hook(
                lambda *_: launches.append(counting.enter_context(all_launches()))
            )
        )
        hooks.enter_context(layer.register_forward_hook(lambda *_: counting.close()))
        logits = model(ids[:, -1:], **cache).logits
    return logits, launches[0]


@torch.no_grad()
def difference_in_a_step(ours: Any, stock: Any, ids: Tensor) -> float:
    """Between the logits of the third replayed step, and the stock model's for the same text."""
    result: Any = generator(ours, ids, return_dict_in_generate=True, output_logits=True)(4)
    require_replay(ours)
    return checked(result.logits[-1], stock(result.sequences[:, :-1]).logits[:, -1])


def llama_cpp(file: str) -> Generate:
    """Greedy choice after the same length of prompt, on as many threads as torch has."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    model = Llama(file, n_threads=threads, n_threads_batch=threads, verbose=False)

    def generate(new: int) -> None:
        model.reset()
        tokens = model.generate(range(1, PROMPT + 1), temp=0.0)
        for _ in range(new):
            next(tokens)

    return generate


def _pair(shape: str, options: Options) -> tuple[Any, Any]:
    stock = build(shape, options.device, options.tiny)
    ours = twin(stock)
    mt.patch(ours)
    return ours, stock


def decode(shape: str, options: Options) -> Row:
    """A token of greedy `generate` at batch 1."""
    ours, stock = _pair(shape, options)
    ids = prompt_for(stock)
    difference = difference_in_a_step(ours, stock, ids)
    models = {"ours": ours, "stock": stock}
    rivals = {name: generator(model, ids) for name, model in models.items()}
    peaks = {n: peak_bytes(functools.partial(g, 4), options.device) for n, g in rivals.items()}
    for name in COMPILED.keys() & options.rivals:
        config = transformers.CompileConfig(mode=COMPILED[name], fullgraph=False)
        config._compile_all_devices = True
        rivals[name] = generator(
            twin(stock), ids, cache_implementation="static", compile_config=config
        )
    if options.gguf:
        rivals["llama_cpp"] = llama_cpp(str(options.gguf))
    return a_token(rivals, options, bytes_a_token(stock)) | {
        "peak_bytes": peaks,
        "launches_a_layer": {name: len(decode_step(m, ids)[1]) for name, m in models.items()},
        "difference": difference,
    }


@torch.no_grad()
def a_prompt(models: dict[str, Any], options: Options) -> Row:
    """The forward call for a prompt of 2048 tokens, with the logits of the last."""
    size = 1, 48 if options.tiny else 2048
    ids = torch.randint(1, models["stock"].config.vocab_size, size).to(options.device)

    def logits(model: Any) -> Tensor:
        return model(ids, logits_to_keep=1).logits

    calls: dict[str, Call] = {name: functools.partial(logits, m) for name, m in models.items()}
    expected = calls["stock"]()
    difference = checked(calls["ours"](), expected)
    row = timed(calls, options, expected)
    peaks = {name: peak_bytes(call, options.device) for name, call in calls.items()}
    return row | {"peak_bytes": peaks, "difference": difference}


def prompt(shape: str, options: Options) -> Row:
    return a_prompt(dict(zip(("ours", "stock"), _pair(shape, options), strict=True)), options)


def sampling(shape: str, options: Options) -> Row:
    ours, stock = _pair(shape, options)
    ids = prompt_for(stock)
    difference = difference_in_a_step(ours, stock, ids)
    rivals = {"ours": generator(ours, ids, do_sample=True, **SAMPLING)}
    return a_token(rivals | {"greedy": generator(ours, ids)}, options) | {"difference": difference}


def batch(rows: int, shape: str, options: Options) -> Row:
    ours, stock = _pair(shape, options)
    ids = prompt_for(stock, rows)
    difference = difference_in_a_step(ours, stock, ids)
    # A model of its own, so that each keeps its cache and graph from call to call.
    alone = twin(ours)
    rivals = {"ours": generator(ours, ids), "batch_1": generator(alone, ids[:1])}
    return a_token(rivals, options) | {"difference": difference}


@torch.no_grad()
def second_call(shape: str, options: Options) -> Row:
    """All of a later `generate` of 16 tokens, beside its prompt's forward call and 20 steps."""
    ours, stock = _pair(shape, options)
    ids = prompt_for(stock)
    difference, generate = difference_in_a_step(ours, stock, ids), generator(ours, ids)
    step = a_token({"ours": generate}, options)["microseconds"]["ours"][0]
    calls: dict[str, Call] = {
        "ours": lambda: generate(16),
        "prompt_and_20_steps": lambda: ours(ids, logits_to_keep=1),
    }
    row = timed(calls, options._replace(rounds=3 * options.rounds))
    times = row["microseconds"]
    times["prompt_and_20_steps"] = [round(t + 20 * step) for t in times["prompt_and_20_steps"]]
    return row | {"difference": difference}
