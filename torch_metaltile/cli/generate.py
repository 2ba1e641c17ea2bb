"""Generates text with a model, stock and patched."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import machine
from ..launches import all_launches
from ..patching import patch

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

PROMPT = "Explain in a few sentences why the sky is blue."


def _encode(tokenizer: "PreTrainedTokenizerBase", prompt: str) -> "BatchEncoding":
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def _measure(
    model: "PreTrainedModel", inputs: "BatchEncoding", tokens: int, device: str
) -> tuple[list[int], float, int]:
    """The new tokens, tokens a second, and launches a token."""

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
    machine.synchronize(device)
    start = time.perf_counter()
    new = generate(tokens)
    return new, len(new) / (time.perf_counter() - start), len(three) - len(two)


def run(name: str, device: str, dtype: str, prompt: str, tokens: int) -> int:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        print("--model needs: pip install 'torch-metaltile[transformers]'", file=sys.stderr)
        return 1
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)
    except (OSError, ValueError) as error:
        is_path = name.startswith(("/", ".", "~"))
        cause = "there is no such folder" if is_path and not Path(name).is_dir() else str(error)
        print(f"cannot load {name}: {' '.join(cause.split())}", file=sys.stderr)
        return 1
    inputs = _encode(tokenizer, prompt).to(device)
    print(f"{name} in {dtype}, on {machine.describe(device)}")

    def show(label: str) -> tuple[list[int], float]:
        new, rate, launches = _measure(model, inputs, tokens, device)
        print(f"\n{label}: {rate:.1f} tokens a second, {launches} launches a token")
        print(tokenizer.decode(new, skip_special_tokens=True), flush=True)
        return new, rate

    stock, stock_rate = show("stock")
    report = patch(model)
    ours, rate = show("patched")
    print(f"\n{report}\n\nPatched, it generates {rate / stock_rate:.2f}x as fast.", end=" ")
    if ours == stock:
        print("The text is the same.")
    else:
        print("The texts differ: a change in rounding can tip a close choice of token.")
    return 0
