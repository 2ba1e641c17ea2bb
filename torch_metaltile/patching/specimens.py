"""Small modules and inputs for the trials, drawn from a generator of their own."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

VOCAB = 256
WIDTH = 64
_SMALL = {
    "vocab_size": VOCAB,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "attention_dropout": 0.0,
    "output_router_logits": False,
}


def small_config(module: nn.Module, experts: str = "eager") -> Any:
    """The module's config, with its hidden size and head size but little of everything else."""
    config: Any = copy.deepcopy(next(m.config for m in module.modules() if hasattr(m, "config")))
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    for name, value in _SMALL.items():
        if getattr(config, name, None):
            setattr(config, name, value)
    config._attn_implementation = "sdpa"
    config._experts_implementation = experts
    return config


def fill(specimen: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Gives a module that was built on the meta device weights that keep activations near 1."""
    draw = Draw(torch.device("cpu"), torch.float32, seed=1)
    for module in specimen.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            values = draw.normal(*empty.shape)
            if type(module).__name__.endswith("Router"):
                # It reads one channel, which the input makes large, so that no rounding
                # difference can change the choice of experts.
                values.zero_()[:, 0] = torch.tensor([0.05, -0.1, 0.1, -0.05], device="cpu")
            elif values.dim() == 1:
                values = 0.5 + 0.2 * values
            else:
                values /= empty.shape[-1] ** 0.5
            setattr(module, name, nn.Parameter(values.to(device, dtype)))
    specimen.eval()


class Draw:
    """Inputs for one call, the same each time. It also keeps what the stand-ins were given."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, tokens: int = 0, seed: int = 0
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.shape = (tokens, 1) if tokens else (2, 5)
        self.generator = torch.Generator().manual_seed(seed)
        self.inputs: list[Tensor] = []
        self.calls: list[Any] = []

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return values.to(self.device, self.dtype)

    def ids(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device="cpu").to(self.device)

    def input(self, values: Tensor) -> Tensor:
        self.inputs.append(values.requires_grad_(torch.is_grad_enabled()))
        return values

    def hidden(self, *width: int) -> Tensor:
        values = self.normal(*self.shape, *width)
        values[0, ..., 0], values[1:, ..., 0] = 8, -8
        return self.input(values)

    def rotation(self, width: int) -> tuple[Tensor, Tensor]:
        angles = self.normal(*self.shape, width // 2).repeat(1, 1, 2)
        return angles.cos(), angles.sin()


class Cache:
    """Stands in for a key-value cache, and notes how it is called."""

    def __init__(self, draw: Draw) -> None:
        self.calls = draw.calls

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.calls.append([key, value, *args, *sorted(kwargs)])
        return tuple(torch.cat((x, x.flip(-1)), -2) for x in (key, value))


class LinearAttention(nn.Module):
    """Stands in for a block that is never fused, and notes the names of what it is given."""

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        cache = next(value for value in kwargs.values() if isinstance(value, Cache))
        cache.calls.append(sorted(kwargs))
        return hidden_states.tanh()
