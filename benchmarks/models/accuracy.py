"""How far SmolLM2's logits are from the stock model's in float32, patched and not."""

import argparse
import copy
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_metaltile as mt
from torch_metaltile.machine import devices
from torch_metaltile.ops.linear import MOST_TOKENS

from .shapes import SMOLLM2

# With the chat template they make over 800 tokens. One prompt alone is too noisy.
PROMPTS = (
    "Explain why the sky is blue at noon and red at sunset, in words that a child can follow.",
    "Write a Python function that merges two sorted lists, and say how long it takes.",
    "A train leaves at 9:15 and travels 240 km at 80 km an hour. When does it arrive, and why?",
    "Give me a recipe for lentil soup that feeds four people and is ready in less than an hour.",
    "Translate into French: the library opens at nine, but the reading room is shut until noon.",
    "What were the main causes of the fall of the western Roman empire, and which mattered most?",
    "Write a short poem about a lighthouse keeper who has not seen a ship for a whole winter.",
    "My laptop gets hot and slow when I open many browser tabs. What should I check, and how?",
    "Summarise the difference between a virus and a bacterium, and how each is usually treated.",
    "Draft a polite email to a landlord about a kitchen tap that has been dripping for two weeks.",
    "How does compound interest work? Take the case of 1,000 dollars at 5 percent for three years.",
    "Plan a weekend in Lisbon for two people who like food and old buildings but not museums.",
    "What does the SQL statement SELECT name, COUNT(*) FROM orders GROUP BY name return, and why?",
    "Tell a story in five sentences about a fox who finds a key and looks for the door it opens.",
    "Why do the seasons change, and why are they opposite in the north and in the south?",
    "List three arguments for and three against working from home, then say which side wins.",
)


@torch.no_grad()
def _logits(model: Any, ids: Tensor, step: int) -> Tensor:
    """The logits of `ids`, fed `step` tokens at a time, less each position's mean."""
    cache, pieces = None, []
    for piece in ids.split(step, 1):
        logits, cache = model(piece, None, None, cache, use_cache=True).to_tuple()
        pieces.append(logits[0].cpu().double())
    whole = torch.cat(pieces)
    return whole - whole.mean(-1, keepdim=True)


def measure(device: str) -> dict[str, float]:
    """In float32 the relative RMS difference; in bfloat16 our RMS error over the stock model's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    models = {}
    for dtype in (torch.float32, torch.bfloat16):
        stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype).to(device)
        models[dtype] = stock, copy.deepcopy(stock)
        mt.patch(models[dtype][1])
    # Up to MOST_TOKENS tokens a call take the matrix-vector kernels.
    steps = {"prefill": 1024, "decode": MOST_TOKENS}
    tokens, scale, squares = 0, 0.0, torch.zeros(len(steps), 3, dtype=torch.float64)
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = encoded["input_ids"].to(device)
        exact = _logits(models[torch.float32][0], ids, ids.shape[1])
        tokens, scale = tokens + ids.shape[1], scale + float(exact.square().sum())
        for row, step in enumerate(steps.values()):
            for column, model in enumerate((models[torch.float32][1], *models[torch.bfloat16])):
                squares[row, column] += (_logits(model, ids, step) - exact).square().sum()
    figures: dict[str, float] = {"tokens": tokens}
    for name, (wide, stock, ours) in zip(steps, squares.tolist(), strict=True):
        figures[f"float32 {name}"] = (wide / scale) ** 0.5
        figures[f"bfloat16 {name}"] = (ours / stock) ** 0.5
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.models.accuracy", description=__doc__)
    parser.add_argument("--device", choices=devices(), default=devices()[0])
    print(measure.__doc__)
    for label, figure in measure(parser.parse_args().device).items():
        print(f"{label}: {figure:.4g}")
