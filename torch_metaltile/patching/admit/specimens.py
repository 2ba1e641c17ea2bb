"""Specimens: small modules like the model's own, on which a fusion is compared with the original.

For each kind of module, a class says how to build its specimen and how to call it.
"""

import collections
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from ..read.attention import TABLES, projections
from ..read.blocks import Refusal
from ..read.code import Code, code_of
from ..read.experts import is_experts
from ..read.layer import Branch
from ..read.readings import read_graph, usual_signature
from .draw import Draw
from .setting import Setting
from .shrink import linear, shrunk

# The arguments of a forward, by name.
Arguments = dict[str, Any]

# The names that a forward's cache has had in transformers' releases.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
VOCAB = 256
WIDTH = 64


class Specimen:
    def variant(self, module: nn.Module) -> str:
        """What sets this module apart within its class. Equal variants share one comparison."""
        return ""

    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        """A small module of the unpatched class."""
        return shrunk(real)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        """The first argument of a call, and the others."""
        return draw.hidden(_hidden_size(module)), {}


class Norm(Specimen):
    def variant(self, module: nn.Module) -> str:
        weights = [weight for weight in module._parameters.values() if weight is not None]
        return f"{weights[0].shape[0]} wide" if weights else "no weight"

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        width = next((len(weight) for weight in module.parameters()), WIDTH)
        return draw.hidden(width), {name: draw.hidden(width) for name in code.usually_given[1:]}


class TorchNorm(Specimen):
    def variant(self, module: nn.Module) -> str:
        assert isinstance(module, nn.RMSNorm | nn.LayerNorm)
        shape = " x ".join([str(size) for size in module.normalized_shape]) or "1"
        return f"{shape} wide" + ("" if module.elementwise_affine else ", no weight")

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        assert isinstance(module, nn.RMSNorm | nn.LayerNorm)
        return draw.hidden(*module.normalized_shape), {}


class FeedForward(Specimen):
    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        return _small_feed_forward(real)[0]


class Experts(Specimen):
    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        return _small_feed_forward(real, "grouped_mm")[0]

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        rows, count = draw.setting.tokens or 40, len(module.get_parameter("gate_up_proj"))
        others = draw.ids(min(count, 4), rows, 2), draw.input(draw.normal(rows, 2))
        x = draw.input(draw.normal(rows, _hidden_size(module)))
        return x, dict(zip(("top_k_index", "top_k_weights"), others, strict=True))


class Adapter(Specimen):
    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        import peft  # the real module's adapters are from there

        # The width has room for a group of any size.
        module = nn.Sequential(OrderedDict(projection=nn.Linear(2 * WIDTH, 48, bias=False)))
        config = peft.LoraConfig(r=8, lora_alpha=12, target_modules=["projection"])
        return peft.inject_adapter_in_model(config, module)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(2 * WIDTH), {}


class Rotary(Specimen):
    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        ids = draw.ids(4096, 10, 1)
        given: Arguments = {
            "position_ids": ids.expand(3, -1, -1) if hasattr(module, "mrope_section") else ids
        }
        if isinstance(module.rope_type, dict):
            given["layer_type"] = next(iter(module.rope_type))
        return draw.normal(1), given


class _Branch(nn.Module):
    """`x + block(norm(x))`, or as much of that as a layer's branch has."""

    def __init__(
        self, block: nn.Module, norm: nn.Module | None = None, like: Branch | None = None
    ) -> None:
        super().__init__()
        self.block, self.norm = block, norm
        self.like = like and like._replace(norm=like.norm and "norm", block="block", dropouts=())

    def forward(self, x: Tensor, **given: object) -> Tensor:
        y = self.block(x if self.norm is None else self.norm(x), **given)
        y = y[0] if isinstance(y, tuple) else y
        return x + y if self.like and self.like.adds else y


def branch_of(specimen: nn.Module) -> Branch:
    assert isinstance(specimen, _Branch) and specimen.like is not None
    return specimen.like


def real_branch(layer: nn.Module, setting: Setting) -> nn.Module:
    """The branch that a setting is for, with the layer's own modules."""
    like = Branch._make(setting.form[-1])  # type: ignore[arg-type]
    return _Branch(
        getattr(layer, like.block), getattr(layer, like.norm) if like.norm else None, like
    )


class Attention(Specimen):
    def variant(self, module: nn.Module) -> str:
        return _heads(module)

    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        return _Branch(_small_mixer(real)[0])

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        return _mixer_call(module.get_submodule("block"), draw)


class Recurrent(Specimen):
    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        return _small_mixer(real)[0]

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        return _mixer_call(module, draw)


class _OfLayer(Specimen):
    def variant(self, module: nn.Module) -> str:
        children = [child for child in module._modules.values() if child is not None]
        words = [_heads(child) for child in children]
        words += ["experts" for child in children if has_experts(child)]
        return ", ".join([word for word in words if word])


class Half(_OfLayer):
    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        whole: Any = real_branch(real, setting)
        block, sizes = (_small_mixer if whole.like.mixes else _small_feed_forward)(whole.block)
        return _Branch(block, None if whole.norm is None else shrunk(whole.norm, sizes), whole.like)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        block = module.get_submodule("block")
        return (
            _mixer_call(block, draw)
            if branch_of(module).mixes
            else super().example(block, code, draw)
        )


class _Added(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return (total := x + branch), self.norm(total)


class Added(_OfLayer):
    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        return _Added(shrunk(getattr(real, str(setting.form[0]))))

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        width = next((len(weight) for weight in module.parameters()), WIDTH)
        return draw.hidden(width), {"branch": draw.hidden(width)}


def has_experts(block: nn.Module | None) -> bool:
    return block is not None and "experts" in block._modules


def config_of(module: nn.Module) -> Any:
    return module.config


def _heads(module: nn.Module) -> str:
    children = module._modules
    if "conv1d" in children or "conv" in children:
        return "linear attention" if "conv1d" in children else "convolution"
    width = module.__dict__.get("head_dim")
    shares = "q_proj" in children and "k_proj" not in children
    return "" if width is None else f"heads of {width}" + (", shared keys" if shares else "")


def _linears(module: nn.Module) -> list[Any]:
    return [child for child in module.children() if hasattr(child, "in_features")]


def _hidden_size(module: nn.Module) -> int:
    """That of a feed-forward block, or of a set of experts."""
    stacks: list[Any] = [each for each in module.modules() if is_experts(each)]
    if stacks:
        return stacks[0].gate_up_proj.shape[1 if stacks[0].is_transposed else 2]
    widths = [each.in_features for inner in module.modules() for each in _linears(inner)]
    return collections.Counter(widths).most_common(1)[0][0] if len(widths) > 2 else widths[0]


def _small_feed_forward(
    real: nn.Module, experts: str = "eager"
) -> tuple[nn.Module, dict[int, int]]:
    """With the sizes that it has changed. Only with experts is the hidden size among them."""
    hidden = _hidden_size(real)
    sizes: dict[int, int] = {}
    stacks: list[Any] = [each for each in real.modules() if is_experts(each)]
    for stack in stacks:
        width = stack.down_proj.shape[1 if stack.is_transposed else 2]
        sizes |= {width: WIDTH // 2, 2 * width: WIDTH} if width > WIDTH // 2 else {}
    for block in real.modules():
        widths = {each.in_features for each in _linears(block)} - {hidden}
        for width in (
            widths if "base_layer" not in block._modules and not _is_adapters(block) else ()
        ):
            if width > WIDTH and not {width, 2 * width} & {hidden, *sizes}:
                sizes |= {width: WIDTH, 2 * width: 2 * WIDTH}
    if stacks and hidden > 2 * WIDTH:
        sizes.setdefault(hidden, 2 * WIDTH)
    small = shrunk(real, sizes)
    for stack in filter(is_experts, small.modules()):
        config_of(stack)._experts_implementation_internal = experts
    return small, sizes


def _is_adapters(block: nn.Module) -> bool:
    return isinstance(block, nn.ModuleDict)


def _ends(mixer: nn.Module) -> tuple[list[str], str]:
    """The names of its first projections, and of its last. Raises `Refusal`."""
    names = [name for name, child in mixer.named_children() if hasattr(child, "in_features")]
    if _convolution(mixer) is not None:
        return [name for name in names if name != "out_proj"], "out_proj"
    found = read_graph(mixer, projections, usual_signature(code_of(type(mixer))))
    if found is None:
        raise Refusal("not only projections read its input or give its result")
    return list(found.inputs), found.out


def _convolution(mixer: nn.Module) -> Any:
    return next((each for each in mixer.children() if isinstance(each, nn.Conv1d)), None)


def _small_mixer(real: nn.Module) -> tuple[nn.Module, dict[int, int]]:
    """It keeps its heads, whose number its code may read from anywhere, and has a narrow input."""
    small: Any = shrunk(real)
    config: Any = getattr(small, "config", None)
    if hasattr(config, "_attn_implementation"):
        home = sys.modules.get(code_of(type(real)).stock.__module__)
        has_eager = hasattr(home, "eager_attention_forward")
        is_eager = has_eager and config._attn_implementation != "sdpa"
        config._attn_implementation_internal = "eager" if is_eager else "sdpa"
    try:
        inputs, last = _ends(real)
    except Refusal:
        return small, {}
    out = getattr(small, last)
    width = min(out.out_features, 2 * WIDTH)
    for name in inputs:
        setattr(small, name, linear(width, (first := getattr(small, name)).out_features, first))
    setattr(small, last, linear(out.in_features, width, out))
    return small, {out.out_features: width}


def _mixer_call(mixer: nn.Module, draw: Draw) -> tuple[Tensor, Arguments]:
    code = code_of(type(mixer))
    try:
        first = getattr(mixer, _ends(mixer)[0][0])
    except Refusal:
        first = _linears(mixer)[0]
    x, given = draw.hidden(first.in_features), dict.fromkeys(code.usually_given[1:])
    if (convolution := _convolution(mixer)) is not None:
        tokens, rows = (torch.arange(size, device=x.device) for size in x.shape[1::-1])
        mask = tokens >= rows[:, None] if x.shape[1] > 1 else None
        cache = _recurrent_cache(mixer, convolution, draw)
        return x, {code.parameters[1]: cache, "attention_mask": mask}
    form: Any = draw.setting.form
    head_dim = getattr(mixer, "head_dim", WIDTH)
    width, dtype = form[:2] if form and type(form[0]) is int else (head_dim, x.dtype)
    positions = torch.arange(x.shape[1], device=x.device)
    usual: Arguments = {
        TABLES: tuple(table.to(dtype) for table in draw.rotation(width)),
        "position_ids": positions.expand(x.shape[:2]),
        "cache_position": positions,
        **dict.fromkeys(CACHE_NAMES, Cache(draw)),
    }
    if "shared_kv_states" in given:
        heads = first.out_features // head_dim // mixer.num_key_value_groups
        both = tuple(draw.input(draw.normal(len(x), heads, x.shape[1], head_dim)) for _ in "kv")
        usual["shared_kv_states"] = collections.defaultdict(lambda: both)
    return x, {name: usual.get(name) for name in given}


class Cache:
    """Stands in for a key-value cache, and notes how it is called."""

    def __init__(self, draw: Draw) -> None:
        self.calls = draw.calls

    def update(
        self, key: Tensor, value: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, ...]:
        self.calls.append([key, value, *args, *sorted(kwargs)])
        return tuple(torch.cat((x, x.flip(-1)), -2) for x in (key, value))


def _recurrent_cache(net: Any, convolution: nn.Conv1d, draw: Draw) -> object:
    """Without gradients, a cache with earlier tokens. The trial compares its states afterwards."""
    from transformers.cache_utils import Cache, LinearAttentionLayer

    if torch.is_grad_enabled():
        return None
    layer, batch = LinearAttentionLayer(), draw.shape[0]
    window = draw.normal(batch, convolution.in_channels, *convolution.kernel_size)
    layer.update_conv_state(window.to(draw.setting.autocast or window.dtype))
    draw.calls.append(layer.conv_states[0])
    if hasattr(net, "num_v_heads"):
        state = draw.normal(batch, net.num_v_heads, net.head_k_dim, net.head_v_dim).float()
        draw.calls.append(layer.update_recurrent_state(state))
    return Cache(layers=[layer] * (net.layer_idx + 1))
