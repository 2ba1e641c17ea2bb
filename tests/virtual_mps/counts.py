"""usage: python -m tests.virtual_mps -m tests.virtual_mps.counts

Prints the table in docs/apple.md: what the main kernels do as MPS launches them.
"""

from dataclasses import dataclass
from functools import partial

import torch

import torch_metaltile as mt

# The threadgroups of these kernels are alike, or repeat with the few pieces of a row.
SAMPLED_GROUPS = 4
EXPERTS, CHOSEN = 128, 8
TOKENS = (1, 2, 3, 4, 8, 16, 32)


@dataclass(frozen=True)
class Counts:
    """See `Counts` in native/engine.h."""

    threads: int
    group_size: int
    threads_run: int
    barriers: int
    simd_operations: int
    accesses: int
    masked: int

    @property
    def masked_share(self):
        return self.masked / self.accesses


def count(call):
    """Of a call that makes one launch. Its result is left mostly unwritten."""
    torch.ops.virtual_mps.start_counting(SAMPLED_GROUPS)
    try:
        call()
    finally:
        launches = torch.ops.virtual_mps.stop_counting()
    (launch,) = launches
    return Counts(*launch)


def ones(*shape, dtype=torch.bfloat16):
    """One row, repeated without taking memory."""
    return torch.ones(shape[-1], dtype=dtype).to("mps").expand(shape)


def ids():
    return torch.arange(CHOSEN).to("mps")[None]


# Each gives a call whose rows have this width.


def rms_norm(width, tokens=512):
    return partial(mt.rms_norm, ones(tokens, width), ones(width))


def add_rms_norm(width, tokens=512):
    return partial(mt.add_rms_norm, ones(tokens, width), ones(tokens, width), ones(width))


def silu_mul(width, tokens=512):
    return partial(mt.silu_mul, ones(tokens, width), ones(tokens, width))


def linear(width, outputs=4096, tokens=1):
    return partial(mt.linear, ones(tokens, width), ones(outputs, width))


def gated_linear(width, outputs=14336):
    weight = ones(outputs, width)
    return partial(mt.gated_linear, ones(1, width), weight, weight, ones(width))


def moe_gate_up(width, outputs=768):
    gate_up = ones(EXPERTS, 2 * outputs, width)
    return partial(mt.moe_gate_up, ones(1, width), gate_up, ids(), ones(width))


def moe_down(width, outputs=2048):
    hidden, down = ones(1, CHOSEN, width), ones(EXPERTS, outputs, width)
    return partial(mt.moe_down, hidden, down, ids(), ones(1, CHOSEN))


def moe_combine(width, tokens=512):
    return partial(mt.moe_combine, ones(tokens, CHOSEN, width), ones(tokens, CHOSEN))


def moe_products(width, outputs=768):
    x = ones(1, CHOSEN, width, dtype=torch.float32)
    return partial(torch.ops.metaltile.moe_products, x, ones(EXPERTS, outputs, width), ids())


ROWS = [
    *((rms_norm, {"tokens": 512, "width": width}) for width in (1024, 2560, 4096, 5120)),
    (add_rms_norm, {"tokens": 512, "width": 4096}),
    (silu_mul, {"tokens": 512, "width": 14336}),
    *((linear, {"tokens": tokens, "width": 4096, "outputs": 4096}) for tokens in TOKENS),
    (linear, {"tokens": 1, "width": 2560, "outputs": 4096}),
    (linear, {"tokens": 1, "width": 14336, "outputs": 4096}),
    (linear, {"tokens": 1, "width": 4096, "outputs": 128}),
    (gated_linear, {"width": 4096, "outputs": 14336}),
    (moe_gate_up, {"width": 2048, "outputs": 768}),
    (moe_down, {"width": 768, "outputs": 2048}),
    (moe_combine, {"tokens": 512, "width": 2048}),
]


def table():
    lines = [
        "| Op | Size | Threads | In a group | Barriers | SIMD operations | Accesses | Masked |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for op, sizes in ROWS:
        c = count(op(**sizes))
        size = ", ".join(f"{name} {value}" for name, value in sizes.items())
        each = [f"{n / c.threads_run:.0f}" for n in (c.barriers, c.simd_operations, c.accesses)]
        cells = [f"`{op.__name__}`", size, f"{c.threads:,}", str(c.group_size), *each]
        lines.append(f"| {' | '.join(cells)} | {c.masked_share:.0%} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
