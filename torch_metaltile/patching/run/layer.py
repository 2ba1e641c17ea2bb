"""Runs a decoder layer on the fused ops."""

from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from ...ops import FLOATS
from ..admit import specimens
from ..admit.draw import Draw
from ..admit.setting import Setting, setting_of
from ..admit.specimens import Arguments
from ..admit.trial import Rivals
from ..read import experts as read_experts
from ..read import feed_forward as read_feed_forward
from ..read import layer as read
from ..read.blocks import MLP, Mixture, Norm, Refusal
from ..read.code import Code, code_of
from ..read.graph import Graph
from ..read.kept import kept
from ..read.layer import Branch
from ..read.leaves import projections, require_one_dtype
from ..read.modules import bypass
from ..read.norms import child_norm
from ..read.readings import read_graph, signature_of, usual_signature
from . import decode
from .adapters import project
from .decode import FeedForwardHalf, MixerHalf
from .mixers import mixer_route
from .norms import added_and_normalised
from .program import Context, Function, Program
from .route import WHEN_DECODING, Patch, Route, decode_setting

Half = TypeVar("Half", MixerHalf, FeedForwardHalf)


class _Compiled(NamedTuple):
    # For a call that the linear ops take, and for any other.
    few: Function
    many: Function
    branches: tuple[Branch, ...]
    # The children that may be the norm of a sum.
    norms: tuple[str, ...]


def _compiled(graph: Graph) -> _Compiled:
    few, many, branches, norms = Program(graph), Program(graph), [], []
    for found in read.branches(graph):
        branch, rest = found.branch, (found.positional, found.keywords)
        for program in (few, many) if branch.mixes and branch.indexed else ():
            call = found.call.args[0] if found.call.args else found.call.kwargs["hidden_states"]
            program.shorten([found.hidden], _without_weights, branch, call, *rest)
        if few.shorten([found.result], _half, branch, found.x, found.residual, *rest):
            branches.append(branch)
    for total, call in read.sums_before_norms(graph):
        for program in few, many:
            is_in = program.shorten([total, call], _added, call.name, *total.operands)
        norms += [call.name] * is_in
    if not branches and not norms:
        raise Refusal("its forward has no block with a norm before it or a residual add after it")
    return _Compiled(few.function(), many.function(), tuple(branches), tuple(norms))


def _stock(module: nn.Module) -> type:
    return code_of(type(module)).stock


def _added(
    layer: nn.Module, context: Context, name: str, a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor] | None:
    if type(a) is not Tensor or type(b) is not Tensor or a.shape != b.shape or a.dim() != 3:
        return None
    try:
        norm = child_norm(layer, name)
    except Refusal:
        return None
    assert context.ledger is not None
    weight = a if norm.weight is None else norm.weight
    setting = setting_of(a, weight.dtype).with_form(name)
    admitted = weight.shape[-1] == a.shape[-1] and context.ledger.admits(
        _LAYER, layer, _stock(layer), setting
    )
    return added_and_normalised(norm, a, b) if admitted and b.dtype in FLOATS else None


def _named(code: Code, positional: tuple[object, ...], keywords: Arguments) -> Arguments:
    """The arguments after the first, by name."""
    given = dict(zip(code.parameters[1:], positional, strict=False), **keywords)
    if len(given) != len(positional) + len(keywords) or code.parameters[0] in given:
        raise Refusal("its arguments do not fit")
    return given


def _without_weights(
    layer: nn.Module,
    context: Context,
    branch: Branch,
    x: Tensor,
    positional: tuple[object, ...],
    keywords: Arguments,
) -> tuple[Tensor] | None:
    """Eager attention whose weights the layer drops, so that it need not compute them."""
    module = layer._modules.get(branch.block)
    config = getattr(module, "config", None)
    if getattr(config, "_attn_implementation", None) != "eager" or type(x) is not Tensor:
        return None
    try:
        module, code = bypass(layer, branch.block, None)
        route, given = mixer_route(module, code), _named(code, positional, keywords)
        block = route.read_call(module, code, x, given)
    except Refusal:
        return None
    assert context.ledger is not None
    if not context.ledger.admits(route, module, code.stock, route.setting(block, x, given)):
        return None
    function = route.mixer(module, code, x, given).function
    inner = Context(project, wants_weights=False)
    return (function(module, inner, {code.parameters[0]: x, **given})[0],)


def _half(
    layer: nn.Module,
    context: Context,
    branch: Branch,
    x: Tensor,
    residual: Tensor | None,
    positional: tuple[object, ...],
    keywords: Arguments,
) -> tuple[Tensor] | None:
    if type(x) is not Tensor or x.dim() != 3:
        return None
    if residual is not None and (type(residual), residual.shape, residual.dtype) != (
        Tensor,
        x.shape,
        x.dtype,
    ):
        return None
    few = decode_setting(x, setting_of(x, x.dtype), layer.training)
    route: _HalfRoute[Any] = _MIXER if branch.mixes else _FEED_FORWARD

    def admitted() -> Any:
        try:
            half = route.half(layer, branch, x, positional, keywords)
        except Refusal:
            return None
        assert few is not None and context.ledger is not None
        setting = route.setting_of(half, branch, few)
        return (
            half
            if setting and context.ledger.admits(route, layer, _stock(layer), setting)
            else None
        )

    # A mixer's reading depends on the call.
    half = (
        None
        if few is None
        else admitted()
        if branch.mixes
        else kept((layer, branch, few), admitted)
    )
    return None if half is None else (route.apply(half, x, residual, positional, keywords),)


class _HalfRoute(Route[Half]):
    """One branch of a layer. Its specimen is such a branch alone, and not a whole layer."""

    when = WHEN_DECODING
    specimen = specimens.Half()
    mixes: bool

    def half(
        self,
        layer: nn.Module,
        branch: Branch,
        x: Tensor | None,
        positional: tuple[object, ...],
        keywords: Arguments,
    ) -> Half:
        """Without x, for the usual call. Raises `Refusal`."""
        raise NotImplementedError

    def setting_of(self, half: Half, branch: Branch, few: Setting) -> Setting | None:
        raise NotImplementedError

    def apply(
        self,
        half: Half,
        x: Tensor,
        residual: Tensor | None,
        positional: tuple[object, ...],
        keywords: Arguments,
    ) -> Tensor:
        raise NotImplementedError

    def _branches(self, module: nn.Module, code: Code) -> list[Branch]:
        branches = read_graph(module, _compiled, usual_signature(code)).branches
        return [each for each in branches if each.mixes == self.mixes]

    def read(self, module: nn.Module, code: Code) -> Half:
        halves = [self.half(module, each, None, (), {}) for each in self._branches(module, code)]
        if not halves:
            raise Refusal(
                "its forward does not call such a block on a norm's result, or add it back"
            )
        return halves[0]

    def _norm(self, layer: nn.Module, branch: Branch, weight: Tensor) -> Norm | None:
        for name in branch.dropouts:
            dropout: Any = bypass(layer, name, nn.Dropout.__module__)[0]
            if type(dropout) is not nn.Dropout or (dropout.training and dropout.p):
                raise Refusal(f"{name} is at work")
        norm = None if branch.norm is None else child_norm(layer, branch.norm)
        if norm is not None and norm.weight is not None:
            require_one_dtype(weight, norm.weight)
        return norm

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> Tensor:
        branch = specimens.branch_of(module)
        return self.apply(
            self.half(module, branch, x, (), given), x, x if branch.adds else None, (), given
        )

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals:
        whole = specimens.real_branch(module, draw.setting)
        x, given = self.specimen.example(whole, code_of(type(module)), draw)
        given = {
            name: None if name in specimens.CACHE_NAMES else each for name, each in given.items()
        }
        return Rivals(lambda: self.ours(whole, x, given), lambda: whole(x, **given))


def _require_as_indexed(branch: Branch, returns_tuple: bool) -> None:
    if branch.indexed not in (None, returns_tuple):
        raise Refusal(f"it does not take from {branch.block} what that returns")


class MixerHalfRoute(_HalfRoute[MixerHalf]):
    fuses = "decode: norm, projections and residual of attention"
    mixes = True

    def half(
        self,
        layer: nn.Module,
        branch: Branch,
        x: Tensor | None,
        positional: tuple[object, ...],
        keywords: Arguments,
    ) -> MixerHalf:
        module, code = bypass(layer, branch.block, None)
        mixer = mixer_route(module, code).mixer(module, code, x, _named(code, positional, keywords))
        if mixer.projections is None:
            raise Refusal(
                f"in {branch.block}, not only projections read the input or give the result"
            )
        _require_as_indexed(branch, mixer.projections.in_tuple)
        names = mixer.projections.inputs
        *inputs, out = projections(module, *names, mixer.projections.out)
        if len({each.bias is None for each in inputs}) > 1:
            raise Refusal(f"only some of {', '.join(names)} have a bias")
        norm, named = self._norm(layer, branch, out.weight), dict(zip(names, inputs, strict=True))
        return MixerHalf(norm, module, mixer, code.parameters[0], named, out)

    def setting_of(self, half: MixerHalf, branch: Branch, few: Setting) -> Setting | None:
        assert half.mixer.projections is not None
        matrices = {name: each.weight for name, each in half.inputs.items()}
        matrices[half.mixer.projections.out] = half.out.weight
        setting = few.with_formats(matrices).with_form(*half.mixer.form, tuple(branch))
        return setting if half.out.weight.dtype == few.dtype else None

    def apply(
        self,
        half: MixerHalf,
        x: Tensor,
        residual: Tensor | None,
        positional: tuple[object, ...],
        keywords: Arguments,
    ) -> Tensor:
        given = _named(code_of(type(half.module)), positional, keywords)
        result = decode.mix(half, x, residual, given)
        return result[0] if isinstance(result, tuple) else result


def _matrices_of(mlp: MLP, path: str) -> dict[str, Tensor]:
    both = zip(mlp.names, (*mlp.inputs, mlp.down.weight), strict=True)
    return {f"{path}.{name}": weight for name, weight in both}


class FeedForwardHalfRoute(_HalfRoute[FeedForwardHalf]):
    fuses = "decode: norm, feed-forward block and residual"
    mixes = False

    def half(
        self,
        layer: nn.Module,
        branch: Branch,
        x: Tensor | None,
        positional: tuple[object, ...],
        keywords: Arguments,
    ) -> FeedForwardHalf:
        if specimens.has_experts(layer._modules.get(branch.block)):
            mixture = read_experts.mixture(layer, branch.block)
            _require_as_indexed(branch, mixture.returns_tuple)
            return FeedForwardHalf(self._norm(layer, branch, mixture.experts.gate_up), mixture)
        mlp = read_feed_forward.mlp(layer, branch.block)
        _require_as_indexed(branch, False)
        return FeedForwardHalf(self._norm(layer, branch, mlp.down.weight), mlp)

    def setting_of(self, half: FeedForwardHalf, branch: Branch, few: Setting) -> Setting | None:
        """A specimen's router stays dense, so that no rounding changes its choice."""
        block = half.block
        if isinstance(block, Mixture):
            from .experts import matrices_of  # it imports transformers, as the experts' class has

            weight, matrices = block.experts.gate_up, matrices_of(block.experts)
            if block.shared is not None:
                matrices.update(_matrices_of(block.shared.mlp, block.shared.name))
        else:
            weight, matrices = block.down.weight, _matrices_of(block, "block")
        # Each token reads its experts anew, which pays only for a few.
        suits = weight.dtype == few.dtype and (few.tokens or isinstance(block, MLP))
        return few.with_formats(matrices).with_form(tuple(branch)) if suits else None

    def apply(
        self,
        half: FeedForwardHalf,
        x: Tensor,
        residual: Tensor | None,
        positional: tuple[object, ...],
        keywords: Arguments,
    ) -> Tensor:
        return decode.feed_forward(half, x, residual)


class LayerRoute(Route[Norm]):
    fuses = "residual add and norm"
    specimen = specimens.Added()

    def concerns(self, module: nn.Module | None) -> bool:
        try:
            return module is None or bool(self._compiled(module).norms)
        except Refusal:
            return True

    def _compiled(self, module: nn.Module) -> _Compiled:
        return read_graph(module, _compiled, usual_signature(code_of(type(module))))

    def recognises(self, module: nn.Module, code: Code) -> None:
        self._compiled(module)

    def read(self, module: nn.Module, code: Code) -> Norm:
        refusals = []
        for name in self._compiled(module).norms:
            try:
                return child_norm(module, name)
            except Refusal as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else Refusal("its forward has no norm of a sum")

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> object:
        return added_and_normalised(child_norm(module, "norm"), x, given["branch"])

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> object:
        """The layer's program needs no trial: each of its shortcuts has one."""
        x = given.pop(code.parameters[0], None)
        if type(x) is not Tensor or x.dim() != 3:
            return None
        try:
            programs = read_graph(module, _compiled, signature_of(x, code, given))
        except Refusal:
            return None
        is_few = decode_setting(x, setting_of(x, x.dtype), module.training) is not None
        function = programs.few if is_few else programs.many
        return function(module, Context(project, patch.ledger), {code.parameters[0]: x, **given})


_LAYER, _MIXER, _FEED_FORWARD = ROUTES = LayerRoute(), MixerHalfRoute(), FeedForwardHalfRoute()
