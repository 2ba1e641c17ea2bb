"""Runs LFM2's gated short convolution on the fused ops."""

from typing import NamedTuple

from torch import Tensor, nn

from ..._native import ops
from ..admit.specimens import Arguments
from ..read.attention import Projections
from ..read.code import Code
from ..read.delta import conv_weight
from ..read.modules import unexpected
from .delta import RecurrentRoute, starts_of, without_padding
from .program import Context


class ShortConvolution(NamedTuple):
    layer_idx: int
    cache_name: str
    conv_weight: Tensor


class ShortConvolutionRoute(RecurrentRoute[ShortConvolution]):
    fuses = "short convolution"

    def read(self, module: nn.Module, code: Code) -> ShortConvolution:
        if code.architecture is None or "in_proj" not in code.names:
            raise unexpected(module, "it")
        return ShortConvolution(module.layer_idx, code.parameters[1], conv_weight(module, "conv"))  # type: ignore[arg-type]

    def projections(self, block: ShortConvolution) -> Projections:
        return Projections(("in_proj",), "out_proj", False)

    def forward(
        self,
        module: nn.Module,
        block: ShortConvolution,
        context: Context,
        x: Tensor,
        given: Arguments,
    ) -> Tensor:
        cache, weight, (B, T, _) = (
            given.get(block.cache_name),
            block.conv_weight.squeeze(1),
            x.shape,
        )
        before, after, y = context.project(module, "in_proj", without_padding(x, given)).chunk(3, 2)
        y, taps = before * y, weight.shape[1]
        if cache is not None:
            y = cache.update_conv_state(y.mT, block.layer_idx, conv_kernel_size=taps).mT
        if T == 1 and y.shape[1] >= taps and y.dtype == weight.dtype:
            y = (y[:, -taps:] * weight.T).sum(1, keepdim=True, dtype=y.dtype)
        else:
            y = ops().conv_forward(y, weight, None, starts_of(given, B), False)[:, -T:]
        return context.project(module, "out_proj", after * y)


ROUTE = ShortConvolutionRoute()
