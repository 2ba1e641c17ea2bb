"""Random weights and inputs for the trials that compare a fusion with a module's own code.

They come from a private generator, so the user's random state is untouched.
"""

import math

import torch
from torch import Tensor, nn

from ...nn.packed_state import as_parameter
from ...ops.packed_format import TABLES, Packed, pack_codes, unpack_reference
from .setting import Format, Setting

# In a trial, a router scores its experts by channel 0 alone, which `Draw.hidden` makes large. So no
# two logits are near a tie, and no difference in rounding can change the choice of experts.
_ROUTERS = ("gate", "router")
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
        angles = self.normal(*self.shape, width)
        return angles.cos(), angles.sin()


def _packed(draw: Draw, shape: torch.Size, like: Format) -> Packed:
    """Random codes and scales, for weights of about the size that `fill` gives dense ones."""
    _, bits, kind, group_size, dtype, has_factor = like
    *rows, width = shape
    groups = (*rows, width // math.gcd(width, group_size))
    spread = max(TABLES[kind]) / 2 if kind in TABLES else 2**bits / 3
    factor = 2 + draw.normal(*rows[:-1]).tanh() if has_factor else None
    scales = (1 + draw.normal(*groups).tanh() / 2) / (spread * width**0.5 * (1 + has_factor))
    offsets = None
    if kind == "affine":
        offsets = (scales * (draw.normal(*groups) / 4 - (2**bits - 1) / 2)).to(dtype)
    elif kind == "mxfp4":
        scales = scales.log2().round() + 127
    elif kind == "nvfp4":
        scales = scales.to(torch.float8_e4m3fn).view(torch.uint8)
    codes = pack_codes(draw.ids(2**bits, *shape), bits)
    return Packed(codes, scales.to(dtype), offsets, bits, kind, factor)


def _format_at(path: str, width: int, setting: Setting) -> Format | None:
    """The format with the longest path that fits."""
    path = "." + path.removesuffix(".weight")
    longest_first = sorted(setting.formats, key=lambda each: -len(each[0]))
    fitting = (each for each in longest_first if path.endswith(f".{each[0]}"))
    return None if width % 32 else next(fitting, None)


def _is_router(specimen: nn.Module, path: str) -> bool:
    block, _, name = path.rpartition(".")
    return name in _ROUTERS and hasattr(specimen.get_submodule(block), "experts")


def fill(specimen: nn.Module, setting: Setting, unpacked: bool) -> None:
    """Gives a module that was built on the meta device weights that keep activations near 1.

    With `unpacked`, the setting's packed matrices are dense ones with the same values.
    """
    draw = Draw(setting._replace(device=torch.device("cpu"), dtype=torch.float32), seed=1)
    for path, module in specimen.named_modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            is_turned = empty.dim() == 3 and getattr(module, "is_transposed", False)
            shape = empty.mT.shape if is_turned else empty.shape
            if shape and (like := _format_at(f"{path}.{name}", shape[-1], setting)):
                packed = _packed(draw, shape, like)
                if unpacked:
                    values = unpack_reference(packed, setting.dtype).to(setting.device)
                    values = values.mT.contiguous() if is_turned else values
                    setattr(module, name, nn.Parameter(values, requires_grad=False))
                else:
                    setattr(
                        module,
                        name,
                        as_parameter(
                            packed.to(setting.device), setting.dtype, transposed=is_turned
                        ),
                    )
                continue
            values = draw.normal(*empty.shape)
            if _is_router(specimen, path):
                values.zero_()
                if values.dim() == 2:
                    ranks = torch.arange(len(values), device="cpu")
                    values[:, 0] = 0.1 * (-1.0) ** ranks * 0.85 ** (ranks // 2)
            elif values.dim() <= 1:
                values = 0.5 + 0.2 * values.clamp(-2, 2)
            else:
                values /= shape[-1] ** 0.5
            setattr(module, name, nn.Parameter(values.to(setting.device, setting.weight_dtype)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer if buffer.is_meta else buffer.to(setting.device))
    specimen.eval()
