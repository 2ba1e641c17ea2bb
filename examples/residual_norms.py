"""SmolLM2 with its residual adds and norms on `mt.add_rms_norm`, by hand.

`mt.patch` keeps each layer's inputs and outputs. Code that owns the loop over the layers can also
fuse the add that ends a layer with the norm that begins the next.

    python examples/residual_norms.py [--device cpu] [--tokens 24]
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metaltile as mt
from torch_metaltile.machine import devices


def next_logits(model: Any, ids: Tensor) -> Tensor:
    body, eps = model.model, model.config.rms_norm_eps
    residual = body.embed_tokens(ids)
    rotation = body.rotary_emb(residual, torch.arange(ids.shape[1], device=ids.device)[None])
    norms = [layer.input_layernorm for layer in body.layers] + [body.norm]

    x = mt.rms_norm(residual, norms[0].weight, eps, rounding="llama")
    for layer, next_norm in zip(body.layers, norms[1:], strict=True):
        x, _ = layer.self_attn(x, position_embeddings=rotation, attention_mask=None)
        weight = layer.post_attention_layernorm.weight
        residual, x = mt.add_rms_norm(residual, x, weight, eps, rounding="llama")
        x = layer.mlp(x)
        residual, x = mt.add_rms_norm(residual, x, next_norm.weight, eps, rounding="llama")
    return model.lm_head(x[:, -1])


@torch.no_grad()
def greedy(step: Callable[[Tensor], Tensor], ids: Tensor, tokens: int) -> Tensor:
    """Greedy decoding, with no cache to keep the example short: each step reads all the text."""
    for _ in range(tokens):
        ids = torch.cat((ids, step(ids).argmax(-1, keepdim=True)), 1)
    return ids[0, -tokens:]


def main() -> None:
    parser = argparse.ArgumentParser(description="SmolLM2 with fused residual adds and norms.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any Llama")
    parser.add_argument("--device", default=devices()[0])
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--backend", default="aot_eager", help="torch.compile's, such as inductor")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(options.device)
    prompt = tokenizer("The sky is blue because", return_tensors="pt").input_ids.to(options.device)
    compiled = torch.compile(next_logits, backend=options.backend, fullgraph=True, dynamic=True)
    steps: dict[str, Callable[[Tensor], Tensor]] = {
        "stock": lambda ids: model(ids, use_cache=False).logits[:, -1],
        "fused": lambda ids: next_logits(model, ids),
        "compiled": lambda ids: compiled(model, ids),
    }
    texts = set()
    for name, step in steps.items():
        texts.add(text := tokenizer.decode(greedy(step, prompt, options.tokens)))
        print(f"{name:>8}: {text!r}", flush=True)
    if len(texts) > 1:
        raise SystemExit("The texts differ.")
    print("The texts are the same.")


if __name__ == "__main__":
    main()
