"""Random weights and inputs for the trials that compare a fusion with a module's own code.

They come from a private generator, so the user's random state is untouched.
"""

import torch
from torch import Tensor, nn

from .setting import Setting

# In a trial, a router scores its experts by channel 0 alone, which `Draw.hidden` makes large. So no
# two logits are near a tie, and no difference in rounding can change the choice of experts.
ROUTER_SCORES = (0.05, -0.1, 0.1, -0.05)
ROUTED_CHANNEL = 8.0


class Draw:
    """Inputs for one call, the same each time.

    `calls` collects the arguments that the mock cache and mock blocks of specimens.py are given.
    """

    def __init__(self, setting: Setting, seed: int = 0) -> None:
        self.setting = setting
        self.shape = (setting.tokens, 1) if setting.tokens else (2, 5)
        self.generator = torch.Generator().manual_seed(seed)
        self.inputs: list[Tensor] = []
        self.calls: list[object] = []

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return values.to(self.setting.device, self.setting.dtype)

    def ids(self, limit: int, *shape: int) -> Tensor:
        ids = torch.randint(limit, shape, generator=self.generator, device="cpu")
        return ids.to(self.setting.device)

    def input(self, values: Tensor) -> Tensor:
        """Marks `values` as an input whose gradient the trial compares."""
        self.inputs.append(values.requires_grad_(torch.is_grad_enabled()))
        return values

    def hidden(self, *width: int) -> Tensor:
        values = self.normal(*self.shape, *width)
        values[0, ..., 0], values[1:, ..., 0] = ROUTED_CHANNEL, -ROUTED_CHANNEL
        return self.input(values)

    def rotation(self, width: int) -> tuple[Tensor, Tensor]:
        angles = self.normal(*self.shape, width // 2).repeat(1, 1, 2)
        return angles.cos(), angles.sin()


def fill(specimen: nn.Module, setting: Setting) -> None:
    """Gives a module that was built on the meta device weights that keep activations near 1."""
    draw = Draw(setting._replace(device=torch.device("cpu"), dtype=torch.float32), seed=1)
    for module in specimen.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            values = draw.normal(*empty.shape)
            if hasattr(module, "top_k"):
                values.zero_()[:, 0] = torch.tensor(ROUTER_SCORES, device="cpu")
            elif values.dim() == 1:
                values = 0.5 + 0.2 * values.clamp(-2, 2)
            else:
                values /= empty.shape[-1] ** 0.5
            setattr(module, name, nn.Parameter(values.to(setting.device, setting.weight_dtype)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer if buffer.is_meta else buffer.to(setting.device))
    specimen.eval()
