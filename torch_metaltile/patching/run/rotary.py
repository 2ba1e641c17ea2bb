"""Runs a rotary embedding module, which makes the cosines and sines of RoPE, as one op."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.rope import rope_angles
from ..admit import specimens
from ..admit.specimens import Arguments
from ..read.blocks import Refusal
from ..read.code import Code
from ..read.copies import rotary_tables
from .route import Route


class RotaryRoute(Route[nn.Module]):
    fuses = "decode: RoPE's angles"
    when = "calls of one token a row, with gradients off"
    specimen = specimens.Rotary()

    def read(self, module: nn.Module, code: Code) -> nn.Module:
        if rotary_tables(type(module)) is None:
            raise Refusal("its forward is not known")
        kinds = str(module.rope_type)
        if "dynamic" in kinds or "longrope" in kinds:
            raise Refusal("its frequencies depend on the length of the text")
        return module

    def suits(self, module: nn.Module, block: nn.Module, x: Tensor, given: Arguments) -> bool:
        positions = _positions(given)
        return (
            not (torch.is_grad_enabled() or torch.compiler.is_compiling())
            and type(positions) is Tensor
            and positions.shape[1:] == (1,)
            and (positions.dtype, positions.device) == (torch.int64, x.device)
            and _frequencies(module, given)[0].device == x.device
        )

    def run(self, module: nn.Module, block: nn.Module, x: Tensor, given: Arguments) -> object:
        is_wide, is_half = rotary_tables(type(module)) or (False, False)
        dtype = torch.float32 if is_wide else x.dtype
        tables = rope_angles(_positions(given), *_frequencies(module, given), out_dtype=dtype)
        return tuple(table.chunk(2, -1)[0] for table in tables) if is_half else tables


def _positions(given: Arguments) -> Any:
    """Multimodal RoPE has a position along each of three axes, and in a text they are one."""
    positions = given.get("position_ids")
    is_repeated = type(positions) is Tensor and positions.dim() == 3 and positions.stride(0) == 0
    return positions[0] if is_repeated else positions  # type: ignore[index]


def _frequencies(module: nn.Module, given: Arguments) -> tuple[Tensor, Any]:
    """With the factor of the results. Gemma has a pair for each type of layer."""
    prefix = f"{given['layer_type']}_" if "layer_type" in given else ""
    return getattr(module, f"{prefix}inv_freq"), float(
        getattr(module, f"{prefix}attention_scaling")
    )
