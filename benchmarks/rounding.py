"""What `mt.quantize`'s rounding, and MLX's, cost SmolLM2 on the text of Python's reference."""

import argparse
import copy
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import mlx.core as mx
import numpy as np
import torch
import transformers
from torch import Tensor

from torch_metaltile.loading.packing import pack
from torch_metaltile.ops.packed_format import unpack_reference

from .models.shapes import SMOLLM2

GROUP_SIZE = 64
WINDOW = 256


def ours(weight: Tensor, bits: int) -> Tensor:
    return unpack_reference(pack(weight.bfloat16(), bits, GROUP_SIZE))


def mlx(weight: Tensor, bits: int) -> Tensor:
    codes, scales, offsets = mx.quantize(
        mx.array(weight.numpy()).astype(mx.bfloat16), GROUP_SIZE, bits
    )
    values = mx.dequantize(
        codes, scales.astype(mx.float32), offsets.astype(mx.float32), GROUP_SIZE, bits
    )
    return torch.from_numpy(np.array(values))


def rounded(dense: Any, rounding: Callable[[Tensor, int], Tensor], bits: int) -> Any:
    model = copy.deepcopy(dense)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.copy_(rounding(weight.detach(), bits))
    return model


def weight_error(model: Any, dense: Any) -> float:
    """In relative RMS, over all matrices."""
    pairs = [p for p in zip(model.parameters(), dense.parameters(), strict=True) if p[0].dim() == 2]
    errors = sum(float((got - exact).square().sum()) for got, exact in pairs)
    return float(np.sqrt(errors / sum(float(exact.square().sum()) for _, exact in pairs)))


def figures(model: Any, dense: Any, windows: Tensor, dense_hidden: list[Tensor]) -> Tensor:
    """For each window, the loss and the KL divergence from the dense model."""
    rows = []
    for ids, hidden in zip(windows, dense_hidden, strict=True):
        expected = dense.lm_head(hidden).log_softmax(-1)
        got = expected if model is dense else model(ids[None, :-1]).logits[0].log_softmax(-1)
        loss = -got.gather(1, ids[1:, None]).mean()
        rows.append(torch.stack([loss, (expected.exp() * (expected - got)).sum(-1).mean()]))
    return torch.stack(rows)


def summary(rows: Tensor) -> str:
    loss, divergence = rows.mean(0)
    return f"perplexity {loss.exp():.3f}, KL divergence {divergence:.4f}"


def difference(rows: Tensor, others: Tensor) -> str:
    """With its standard error, from the windows in pairs."""
    means, errors = (rows - others).mean(0), (rows - others).std(0) / len(rows) ** 0.5
    perplexity = others[:, 0].mean().exp()
    return (
        f"perplexity {perplexity * means[0].expm1():+.3f} ± {perplexity * errors[0]:.3f}, "
        f"KL divergence {means[1]:+.5f} ± {errors[1]:.5f}"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rounding", description=__doc__)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 6, 8])
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    given = parser.parse_args()
    dense = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    text = " ".join(" ".join(topics.values()).split())
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids)
    windows = ids.unfold(0, WINDOW + 1, len(ids) // given.windows)[: given.windows]
    hidden = [dense.model(ids[None, :-1]).last_hidden_state[0] for ids in windows]
    print("dense:", summary(figures(dense, dense, windows, hidden)), flush=True)
    for bits in given.bits:
        results = []
        for rounding in ours, mlx:
            model = rounded(dense, rounding, bits)
            results.append(figures(model, dense, windows, hidden))
            error = f"weights' error {weight_error(model, dense):.3%}"
            print(f"{bits} bits, {rounding.__name__}: {summary(results[-1])}, {error}", flush=True)
        print(f"{bits} bits, ours less mlx: {difference(*results)}", flush=True)


if __name__ == "__main__":
    main()
