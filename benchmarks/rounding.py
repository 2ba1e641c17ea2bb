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


def figures(model: Any, dense: Any, windows: Tensor, dense_hidden: list[Tensor]) -> str:
    loss = divergence = 0.0
    for ids, hidden in zip(windows, dense_hidden, strict=True):
        got = model(ids[None, :-1]).logits[0].log_softmax(-1)
        expected = dense.lm_head(hidden).log_softmax(-1)
        loss -= float(got.gather(1, ids[1:, None]).mean()) / len(windows)
        divergence += float((expected.exp() * (expected - got)).sum(-1).mean()) / len(windows)
    return f"perplexity {np.exp(loss):.2f}, KL divergence {divergence:.4f}"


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
    print("dense:", figures(dense, dense, windows, hidden), flush=True)
    for bits in given.bits:
        for rounding in ours, mlx:
            result = figures(rounded(dense, rounding, bits), dense, windows, hidden)
            print(f"{bits} bits, {rounding.__name__}: {result}", flush=True)


if __name__ == "__main__":
    main()
