"""Times a user's elementwise op beside the built-in one, and a DiT-XL block under our backend."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_metaltile as mt
from torch_metaltile import machine
from torch_metaltile.compiler import Report
from torch_metaltile.timing import race

from .memory import keep_freed_memory

# The first of a race's calls is the one that the others are compared with.
Races = Iterator[tuple[str, Mapping[str, Callable[[], object]]]]


class DiTBlock(nn.Module):
    """A diffusion transformer's block with adaLN, in plain torch. The defaults are DiT-XL's."""

    def __init__(self, width: int = 1152, heads: int = 16) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        terms = self.modulation(condition).chunk(6, 1)
        for branch, (shift, scale, gate) in ((self.attend, terms[:3]), (self.mlp, terms[3:])):
            modulated = self.norm(x) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)
            x = x + gate.unsqueeze(1) * branch(modulated)
        return x


def elementwise(device: str) -> Races:
    silu_mul = mt.elementwise("silu_mul", "gate up", "gate / (1.0f + exp(-gate)) * up")
    for shape in ((512 if device == "cpu" else 16384, 14336), (1, 2048)):
        gate, up = torch.randn(2, *shape, device=device, dtype=torch.bfloat16)
        mt.testing.assert_matches(silu_mul, gate[-4:], up[-4:], reference=mt.reference.silu_mul)
        ops: dict[str, Callable[..., Tensor]] = {
            "mt.elementwise": silu_mul,
            "built-in": mt.silu_mul,
        }
        calls = {name: partial(op, gate, up) for name, op in ops.items()}
        yield f"silu_mul, {shape[0]} x {shape[1]}, {gate.dtype}", calls


def dit(device: str) -> Races:
    # Torch's bfloat16 products take minutes on a CPU without instructions for them.
    batch, dtype = (1, torch.float32) if device == "cpu" else (32, torch.bfloat16)
    block, report = DiTBlock().to(device, dtype), Report()
    x, dy = torch.randn(2, batch, 256, 1152, device=device, dtype=dtype)
    condition = torch.randn_like(x[:, 0])
    leaves = [x.requires_grad_(), condition.requires_grad_(), *block.parameters()]

    def step(forward: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(x, condition), leaves, dy)

    fast = torch.compile(block, backend="metaltile", options={"report": report})  # type: ignore[dict-item]
    for got, expected in zip(step(fast), step(block), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0.05 * expected.abs().max().item())
    print(report)
    calls = {"metaltile": partial(step, fast), "eager": partial(step, block)}
    yield f"DiT-XL block, {batch} x 256 tokens, {dtype}, forward and backward", calls


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.own_model", description=__doc__)
    parser.add_argument("work", choices=["elementwise", "dit"])
    parser.add_argument("--device", choices=machine.devices(), default=machine.devices()[0])
    options = parser.parse_args()
    keep_freed_memory()
    print(f"{machine.describe(options.device)}; each ratio is that time over the first")
    for title, calls in (elementwise if options.work == "elementwise" else dit)(options.device):
        times = race(calls, options.device, rounds=15, seconds=0.05)
        first = next(iter(times.values())).median
        print(title)
        for name, time in times.items():
            spread, ratio = (time.slowest - time.fastest) / time.median / 2, time.median / first
            print(f"  {name:15}{time.median * 1e6:11.1f} us ±{spread:4.0%} {ratio:6.2f}x")


if __name__ == "__main__":
    main()
