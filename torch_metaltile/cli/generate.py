"""Generates text with a model, stock and patched."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from .. import machine, timing
from ..launches import all_launches
from ..loading.checkpoint import CheckpointError, printable
from ..loading.load import is_packed, load, load_tokenizer
from ..patching import patch, unpatch

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

PROMPT = "Explain in a few sentences why the sky is blue."


def _encode(tokenizer: "PreTrainedTokenizerBase", prompt: str) -> "BatchEncoding":
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


# The most that is read to find the bandwidth: well past any cache, and little of a Mac's memory.
_MOST_READ = 1 << 30


def bytes_a_token(model: "PreTrainedModel") -> int:
    """The weights that one token reads: not the embedding table, and only the chosen experts."""
    config = model.config.get_text_config()
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
    chosen = getattr(config, "num_experts_per_tok", experts) / experts if experts else 1
    table = model.get_input_embeddings()
    total = 0.0
    for name, module in model.named_modules():
        if module is not table:
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            total += sum(t.nbytes for t in own) * (chosen if "experts" in name.split(".") else 1)
    return int(total)


class _Measured(NamedTuple):
    text: list[int]
    seconds: float
    launches: int


def _measure(
    model: "PreTrainedModel", inputs: "BatchEncoding", tokens: int, device: str
) -> _Measured:
    """The answer, and the time and launches of a token after the prompt."""

    def generate(most: int, least: int = 0) -> list[int]:
        output = model.generate(
            **inputs, do_sample=False, max_new_tokens=most, min_new_tokens=least
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    generate(3, 3)  # warms up: compiles kernels, and has `patch` check its fusions
    with all_launches() as two:
        generate(2, 2)
    with all_launches() as three:
        generate(3, 3)
    text = generate(tokens)
    generate(3, 3)
    count = 3 + tokens
    short = timing.seconds_for(lambda: generate(3, 3), 1, device)
    long = timing.seconds_for(lambda: generate(count, count), 1, device)
    # Noise can outweigh a few tokens.
    seconds = (long - short) / tokens if long > 1.25 * short else long / count
    return _Measured(text, seconds, len(three) - len(two))


def _table(results: dict[str, _Measured], size: int, device: str) -> list[str]:
    """In Markdown, with the machine, to paste into an issue."""
    read = min(size, _MOST_READ)
    times = timing.race(timing.plain_reads(read, device), device, rounds=5)
    bandwidth = read / min(each.median for each in times.values())
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions().items())
    return [
        "| Model | Tokens a second | Share of read bandwidth | Launches a token |",
        "|---|---|---|---|",
        *(
            f"| {label} | {1 / seconds:.1f} | {size / seconds / bandwidth:.0%} | {launches} |"
            for label, (_, seconds, launches) in results.items()
        ),
        "",
        f"A token reads {size / 1e9:.3g} GB of weights, and a plain read gets "
        f"{bandwidth / 1e9:.3g} GB/s on {machine.describe(device)}.",
        versions,
    ]


def run(name: str, device: str, dtype: str, prompt: str, tokens: int) -> int:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        print("--model needs, in the clone: pip install '.[transformers]'", file=sys.stderr)
        return 1
    try:
        if is_packed(name):
            tokenizer, model = load_tokenizer(name), load(name, dtype=dtype, device=device)
            unpatch(model)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name)
            model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
            model.to(device)
    except (CheckpointError, FileNotFoundError, ImportError) as error:
        print(error, file=sys.stderr)
        return 1
    except (OSError, ValueError) as error:
        is_path = name.startswith(("/", ".", "~"))
        cause = "there is no such folder" if is_path and not Path(name).is_dir() else str(error)
        print(f"cannot load {name}: {' '.join(cause.split())}", file=sys.stderr)
        return 1
    inputs = _encode(tokenizer, prompt).to(device)
    print(f"{name} in {dtype}, on {machine.describe(device)}")

    results: dict[str, _Measured] = {}

    def show(label: str) -> None:
        print(f"\n{label}:", flush=True)
        results[label] = _measure(model, inputs, tokens, device)
        answer = tokenizer.decode(results[label].text, skip_special_tokens=True)
        print(printable(answer), flush=True)

    show("stock")
    report = patch(model)
    show("patched")
    stock, ours = results.values()
    print(
        f"\n{report}\n\nPatched, it generates {stock.seconds / ours.seconds:.2f}x as fast.", end=" "
    )
    if ours.text == stock.text:
        print("The text is the same.")
    else:
        print("The texts differ: a change in rounding can tip a close choice of token.")
    print(f"\n{name} in {dtype}:\n", *_table(results, bytes_a_token(model), device), sep="\n")
    return 0
