"""Runs a decoder layer on the fused ops."""

from typing import NamedTuple, cast

from torch import Tensor, nn

from ..admit import specimens
from ..admit.draw import Draw
from ..admit.ledger import Ledger
from ..admit.setting import Setting, setting_of
from ..admit.specimens import Arguments
from ..admit.trial import Rivals
from ..read import attention as read_attention
from ..read import delta as read_delta
from ..read import feed_forward as read_feed_forward
from ..read.blocks import MLP, Attention, DeltaNet, Layer, Mixture, Refusal
from ..read.code import Code
from ..read.kept import kept
from ..read.leaves import child_norm, require_one_dtype
from ..read.modules import has_experts, own_code, unexpected
from . import decode, delta
from .attention import is_usual_call
from .decode import AttentionHalf, FeedForwardHalf
from .norms import added_and_normalised
from .route import WHEN_DECODING, Patch, Route, decode_setting, part


def _read(module: nn.Module, code: Code) -> Layer:
    if code.architecture is None:
        raise unexpected(module, "it")
    sandwich = "post_feedforward_layernorm" in code.names
    return Layer(code.architecture, read_attention.cache_name(code), _second_norm(code), sandwich)


def _second_norm(code: Code) -> str:
    name = "pre_feedforward_layernorm"
    return name if name in code.names else "post_attention_layernorm"


def _run(
    module: nn.Module,
    layer: Layer,
    x: Tensor,
    given: Arguments,
    first: AttentionHalf | None = None,
    second: FeedForwardHalf | None = None,
) -> Tensor:
    """Each half, `first` and `second`, runs on the linear ops if given, or else on its modules."""
    # What has yet to be added to `x`.
    branch: Tensor | None = None
    if first is None:
        branch = _mix(module, layer, part(module, "input_layernorm")(x), given)
    elif layer.sandwich:
        branch = decode.attention(_self_attn(module), first, x, None, given)
    else:
        x = decode.attention(_self_attn(module), first, x, x, _for_mixer(module, layer, given))
    if layer.sandwich:
        branch = part(module, "post_attention_layernorm")(branch)

    if second is None:
        x, y = _add_and_normalise(module, layer, x, branch)
        del branch  # before the feed-forward block allocates
        y = part(module, "mlp")(y)
        y = y[0] if isinstance(y, tuple) else y
    else:
        x = x if branch is None else x + branch
        if not layer.sandwich:
            return decode.feed_forward(second, x, x)
        y = decode.feed_forward(second, x, None)
    return x + (part(module, "post_feedforward_layernorm")(y) if layer.sandwich else y)


def _self_attn(module: nn.Module) -> nn.Module:
    return cast(nn.Module, module._modules.get("linear_attn") or module._modules["self_attn"])


def _for_mixer(module: nn.Module, layer: Layer, given: Arguments) -> Arguments:
    if "linear_attn" in module._modules:
        given.pop("position_embeddings")
        given.pop("position_ids", None)
        cache = given.pop(layer.cache_name, None)
        given["cache" if layer.cache_name == "cache" else "cache_params"] = cache
    return given


def _mix(module: nn.Module, layer: Layer, x: Tensor, given: Arguments) -> Tensor:
    if "linear_attn" not in module._modules:
        mask = given.pop("attention_mask", None)
        return part(module, "self_attn")(hidden_states=x, attention_mask=mask, **given)[0]
    return part(module, "linear_attn")(hidden_states=x, **_for_mixer(module, layer, given))


def _add_and_normalise(
    module: nn.Module, layer: Layer, x: Tensor, branch: Tensor | None
) -> tuple[Tensor, Tensor]:
    if branch is not None:
        try:
            norm = child_norm(module, layer.second_norm, layer.architecture)
        except Refusal:
            norm = None
        if norm is not None and type(branch) is Tensor and branch.shape == x.shape:
            return added_and_normalised(norm, x, branch)
        x = x + branch
    return x, part(module, layer.second_norm)(x)


class AttentionHalfRoute(Route[AttentionHalf]):
    fuses = "decode: norm, projections and residual of attention"
    when = WHEN_DECODING
    specimen = specimens.Layer()

    def read(self, module: nn.Module, code: Code) -> AttentionHalf:
        assert code.architecture is not None
        block: Attention | DeltaNet
        if "linear_attn" in module._modules:
            block = read_delta.delta_net(module, "linear_attn", code.architecture)
        else:
            block = read_attention.attention(module, code.architecture)
        norm = child_norm(module, "input_layernorm", code.architecture)
        require_one_dtype(block.out.weight, norm.weight)
        return AttentionHalf(norm, block)

    def matrices(self, block: AttentionHalf) -> dict[str, Tensor]:
        if isinstance(net := block.attention, DeltaNet):
            named = dict(zip(net.recurrence.inputs, net.inputs, strict=True))
            return {**named, "out_proj": net.out.weight}
        q, k, v, _, out = net
        return {"q_proj": q.weight, "k_proj": k.weight, "v_proj": v.weight, "o_proj": out.weight}

    def run(self, module: nn.Module, block: AttentionHalf, x: Tensor, given: Arguments) -> Tensor:
        return _run(module, _read(module, own_code(module, "it")), x, given, first=block)

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals:
        code = own_code(module, "it")
        layer, half = _read(module, code), self.read(module, code)
        x, given = self.specimen.example(module, code, draw)
        del given[layer.cache_name]
        return Rivals(
            lambda: decode.attention(
                _self_attn(module), half, x, x, _for_mixer(module, layer, dict(given))
            ),
            lambda: x + _mix(module, layer, part(module, "input_layernorm")(x), dict(given)),
        )


def _matrices_of(mlp: MLP, path: str) -> dict[str, Tensor]:
    return {"gate_proj": mlp.gate, "up_proj": mlp.up, f"{path}.down_proj": mlp.down.weight}


class FeedForwardHalfRoute(Route[FeedForwardHalf]):
    fuses = "decode: norm, feed-forward block and residual"
    when = WHEN_DECODING
    specimen = specimens.Layer()

    def read(self, module: nn.Module, code: Code) -> FeedForwardHalf:
        assert code.architecture is not None
        block: MLP | Mixture
        if has_experts(module):
            block = read_feed_forward.mixture(module, code.architecture)
            weight = block.router
        else:
            block = read_feed_forward.mlp(module, "mlp", code.architecture)
            weight = block.gate
        norm = child_norm(module, _second_norm(code), code.architecture)
        require_one_dtype(weight, norm.weight)
        return FeedForwardHalf(norm, block)

    def matrices(self, block: FeedForwardHalf) -> dict[str, Tensor]:
        """A specimen's router stays dense, so that no rounding changes its choice."""
        inner = block.block
        if isinstance(inner, MLP):
            return _matrices_of(inner, "mlp")
        found = {"gate_up_proj": inner.experts.gate_up, "experts.down_proj": inner.experts.down}
        if inner.shared is not None:
            found.update(_matrices_of(inner.shared.mlp, "shared_expert"))
        return found

    def run(self, module: nn.Module, block: FeedForwardHalf, x: Tensor, given: Arguments) -> Tensor:
        return _run(module, _read(module, own_code(module, "it")), x, given, second=block)

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals | None:
        code = own_code(module, "it")
        half = self.read(module, code)
        x = draw.hidden(len(half.norm.weight))
        return Rivals(
            lambda: decode.feed_forward(half, x, x),
            lambda: x + part(module, "mlp")(part(module, _second_norm(code))(x)),
        )


_FIRST_HALF, _SECOND_HALF = AttentionHalfRoute(), FeedForwardHalfRoute()


class _Plan(NamedTuple):
    layer: Layer
    first: AttentionHalf | None
    second: FeedForwardHalf | None


class LayerRoute(Route[Layer]):
    fuses = "residual add and norm"
    specimen = specimens.Layer()

    def read(self, module: nn.Module, code: Code) -> Layer:
        return _read(module, code)

    def run(self, module: nn.Module, block: Layer, x: Tensor, given: Arguments) -> Tensor:
        return _run(module, block, x, given)

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> Tensor | None:
        x = given.pop("hidden_states", None)
        if type(x) is not Tensor:
            return None
        setting = setting_of(x, x.dtype)
        few = decode_setting(module, x, setting)
        if few is not None and few.tokens:
            plan = kept((module, few), lambda: self._plan(patch.ledger, module, code, setting, few))
        else:
            plan = self._plan(patch.ledger, module, code, setting, few)
        if plan is None or not is_usual_call(plan.layer.cache_name, x, given):
            return None
        first = plan.first
        if first is not None and isinstance(first.attention, DeltaNet):
            recurrence = first.attention.recurrence._replace(cache_name=plan.layer.cache_name)
            first = first if delta.is_usual_call(recurrence, x, given) else None
        return _run(module, plan.layer, x, given, first, plan.second)

    def _plan(
        self, ledger: Ledger, module: nn.Module, code: Code, setting: Setting, few: Setting | None
    ) -> _Plan | None:
        layer = self.try_read(module, code)
        if layer is None or not ledger.admits(self, module, code.stock, setting):
            return None
        if few is None:
            return _Plan(layer, None, None)
        first, second = _FIRST_HALF.try_read(module, code), _SECOND_HALF.try_read(module, code)
        if first is not None and not (
            first.norm.weight.dtype == few.dtype
            and ledger.admits(
                _FIRST_HALF, module, code.stock, few.with_formats(_FIRST_HALF.matrices(first))
            )
        ):
            first = None
        if second is not None and not (
            second.norm.weight.dtype == few.dtype
            # Each token reads its experts anew, which pays only for a few.
            and (few.tokens or isinstance(second.block, MLP))
            and ledger.admits(
                _SECOND_HALF, module, code.stock, few.with_formats(_SECOND_HALF.matrices(second))
            )
        ):
            second = None
        return _Plan(layer, first, second)


ROUTES = (LayerRoute(), _FIRST_HALF, _SECOND_HALF)
