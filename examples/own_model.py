"""A small GPT in plain torch, trained on the bytes of a text file in three ways.

As written, compiled with our backend, and with our ops put in by hand: the losses are the same.

    python examples/own_model.py [--text FILE] [--device cpu] [--steps 30]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_metaltile as mt
from torch_metaltile.compiler import Report
from torch_metaltile.machine import devices

HEAD, CAP = 64, 15.0

# The package has no such activation, so here is one, for every device.
relu2 = mt.elementwise(
    "relu2", "x", "max(x, 0.0f) * max(x, 0.0f)", {"x": "2.0f * max(x, 0.0f) * dy"}
)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4).unbind(0)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.heads(self.first_norm(x))
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.second_norm(x)).relu().square())


class GPT(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, width: int, layers: int, tokens: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, width), nn.Linear(width, 256, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        angles = torch.arange(tokens)[:, None] * 10000 ** -(torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = CAP * torch.tanh(self.head(self.norm(x)) / CAP)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def by_hand(model: GPT, ids: Tensor, targets: Tensor) -> Tensor:
    """`GPT.forward` on our ops. Each residual add is fused with the norm after it."""
    blocks = [block for block in model.blocks if isinstance(block, Block)]
    first, *norms = [block.first_norm for block in blocks] + [model.norm]
    x = model.embedding(ids)
    normed = mt.layer_norm(x, first.weight, first.bias)
    for block, after in zip(blocks, norms, strict=True):
        q, k, v = block.heads(normed)
        q, k = mt.rope(q, k, model.cos, model.sin, half_tables=True)
        y = mt.scaled_dot_product_attention(q, k, v, is_causal=True)
        y, norm = block.out(y.transpose(1, 2).flatten(2)), block.second_norm
        x, normed = mt.add_layer_norm(x, y, norm.weight, norm.bias)
        y = block.down(relu2(block.up(normed)))
        x, normed = mt.add_layer_norm(x, y, after.weight, after.bias)
    return mt.linear_cross_entropy(normed, model.head.weight, targets, softcap=CAP)


def kept_bytes(loss_of: Callable[[], Tensor], model: GPT) -> int:
    """What the forward pass keeps for the backward pass, apart from the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of()
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small GPT in three ways.")
    add = parser.add_argument
    add("--text", type=Path, default=Path(__file__), help="any file (default: this one)")
    add("--device", default=devices()[0])
    for name, default in {"steps": 30, "batch": 8, "tokens": 128, "heads": 4, "layers": 2}.items():
        add(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.tokens, options.heads, options.layers) < 1:
        parser.error("each number must be 1 or more")
    try:
        text = torch.tensor(list(options.text.read_bytes()))
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) <= options.tokens:
        parser.error(f"--text has {len(text)} bytes, and needs more than --tokens")

    torch.manual_seed(0)
    written = GPT(options.heads * HEAD, options.layers, options.tokens).to(options.device)
    compiled, fused, report = copy.deepcopy(written), copy.deepcopy(written), Report()
    compiled.compile(backend="metaltile", options={"report": report})
    ways: dict[str, tuple[GPT, Callable[[GPT, Tensor, Tensor], Tensor]]] = {
        "as written": (written, GPT.__call__),
        "compiled": (compiled, GPT.__call__),
        "by hand": (fused, by_hand),
    }
    optimizers = {name: torch.optim.AdamW(way[0].parameters()) for name, way in ways.items()}
    losses: dict[str, list[float]] = {name: [] for name in ways}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    windows = text.unfold(0, options.tokens + 1, 1)
    for _ in range(options.steps):
        batch = windows[torch.randint(len(windows), (options.batch,))].to(options.device)
        ids, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
        # In turn, so that whatever else the machine does slows all three alike.
        for name, (model, loss_of) in ways.items():
            start = time.perf_counter()
            loss = loss_of(model, ids, targets)
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            losses[name].append(loss.item())
            seconds[name].append(time.perf_counter() - start)

    print(f"{report}\n\n{'':12}first loss   last loss   ms a step   MB kept for backward")
    for name, (model, loss_of) in ways.items():
        kept = kept_bytes(partial(loss_of, model, ids, targets), model)
        first, last, step = losses[name][0], losses[name][-1], statistics.median(seconds[name])
        print(f"{name:12}{first:10.4f}{last:12.4f}{step * 1e3:12.1f}{kept / 1e6:23.1f}")
    curves = torch.tensor(list(losses.values()))
    # Training amplifies the last bits, so the curves of a long run drift apart.
    if not ((curves - curves[0])[:, :30].abs().max() < 1e-2):
        raise SystemExit("The losses differ.")
    print("The losses are the same.")


if __name__ == "__main__":
    main()
