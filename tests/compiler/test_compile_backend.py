"""`torch.compile(backend="metaltile")`: what it fuses, what it leaves, and that results hold."""

import re
from importlib.metadata import EntryPoint

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_metaltile as mt
from benchmarks.own_model import DiTBlock
from torch_metaltile._build.recipe import Target, binary_name, source_root
from torch_metaltile.compiler import Report, backend

from ..helpers import ROOT, assert_same_bits, kernels_of, python

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Of a tensor's largest value. Eager rounds after each op, and a fused op once.
TOLERANCE = {F32: 2e-5, F16: 4e-3, BF16: 3e-2}
X, W, ROW, ONE = (2, 5, 16), (16,), (2, 5, 1), ()
Q, K, ANGLES, HEAD = (2, 5, 4, 8), (2, 5, 2, 8), (1, 5, 8), (8,)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, dynamic=False, **options):
    report = Report()
    options["report"] = report
    settings = {"backend": "metaltile", "fullgraph": True, "dynamic": dynamic, "options": options}
    return torch.compile(function, **settings), report


def tensors(shapes, dtype, device):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(function, inputs, parameters=()):
    outputs = tree_leaves(function(*inputs))
    torch.manual_seed(1)
    live = [y for y in outputs if y.requires_grad]
    grads = [torch.randn(y.shape).to(y.device, y.dtype) for y in live]
    leaves = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    return outputs, torch.autograd.grad(live, leaves, grads, allow_unused=True) if live else ()


def assert_like_eager(fast, function, inputs, dtype, parameters=()):
    got, expected = (with_gradients(f, inputs, parameters) for f in (fast, function))
    for a, b in zip(got[0], expected[0], strict=True):
        assert (a.stride(), a.requires_grad) == (b.stride(), b.requires_grad)
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert (a is None) == (b is None)
        if b is not None:
            a, b = a.detach().cpu(), b.detach().cpu()
            atol = max(TOLERANCE[dtype], TOLERANCE.get(b.dtype, 0)) * b.abs().max().item()
            torch.testing.assert_close(a, b, rtol=0, atol=atol)


def unit(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def llama(x, w, eps=1e-6):
    return w * unit(x.to(F32), eps).to(x.dtype)


def gemma(x, w):
    return (unit(x.float()) * (1.0 + w.float())).type_as(x)


def respelt(x, w):
    y = x.float()
    scale = (1e-5 + torch.mean(torch.mul(y, y), dim=[2], keepdim=True)).rsqrt()
    return torch.mul(scale.mul(y), w).to(dtype=x.dtype)


def divided(x):
    return (x.float() / (x.float().square().mean(-1, True) + 1e-6).sqrt()).to(x.dtype)


def residual(a, b, w):
    total = a + b
    return total * 2, llama(total, w)


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def partly_rotated(x, cos, sin):
    return torch.cat([rotated(x[..., :4], cos, sin), x[..., 4:]], -1)


def chunk_rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return sin * torch.cat([second.neg(), first], 3) + cos * x


def rope(q, k, cos, sin, turn=rotated):
    return [turn(x.transpose(1, 2), cos.unsqueeze(1), sin[:, None]) for x in (q, k)]


def interleaved(x, cos, sin):
    """As in diffusers."""
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos.float() + turned.float() * sin.float()).to(x.dtype)


def every_two(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).view_as(x) * sin


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def backwards(x, cos, sin):
    """As in nanochat."""
    a, b = x[..., :4], x[..., 4:]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3)


def by_pairs(x, table):
    """As in gpt-fast."""
    pairs, table = x.float().reshape(*x.shape[:-1], -1, 2), table.view(1, 5, 1, 4, 2)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def reflected(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, b * cos + a * sin], -1)


def modulated(x, scale, shift):
    return F.layer_norm(x, W, eps=1e-6) * (1 + scale) + shift


def gated_residual(a, b, terms):
    gate, scale, shift = terms[:, None].chunk(3, -1)
    total = a + gate * b
    return total, modulated(total, scale, shift)


def masked_attention(q, k, v, **options):
    """With a mask that would spoil the gradient of torch's fused attention."""
    mask = torch.full((5, 5), -1e4, device=q.device, dtype=q.dtype).triu(1)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


def capped(logits, cap=2.0):
    return torch.tanh(logits / 2.0) * cap


def loss(logits, **options):
    rows = logits.float().reshape(-1, logits.shape[-1])
    target = torch.arange(rows.shape[0], device=rows.device) % 7
    return F.cross_entropy(rows, target, **options)


def chain(*both):
    return sum(s * v for s, v in zip(both[::2], both[1::2], strict=True))


def shared_activation(a, b):
    y = F.silu(a)
    return y * b, y


def written_within(a, b):
    a = a.detach().clone()
    y = F.silu(a)
    a[0].mul_(2)
    return y * b


def activation_written(a, b):
    y = F.silu(a)
    y += 1
    return y * b


def grad_mode_within(a, b):
    with torch.no_grad():
        y = F.silu(a)
    return y * b


def autocast_within(h, w):
    with torch.autocast(h.device.type, BF16):
        logits = F.linear(h, w)
    return loss(logits)


def written_later(x, w):
    x = x * 2
    x += llama(x, w)
    return x


def reshaped_in_place(x):
    y = unit(x)
    return y.unsqueeze_(0)


def case(name, function, shapes, dtype=BF16, **fused):
    return pytest.param(function, shapes, dtype, fused, id=name)


MATCHES = [
    case("llama", llama, [X, W], rms_norm=1),
    case("gemma", gemma, [X, W], F16, rms_norm=1),
    case("respelt", respelt, [X, W], rms_norm=1),
    case("divided", divided, [X], rms_norm=1),
    case("torch's norm", lambda x, w: F.rms_norm(x, W, w), [X, W], rms_norm=1),
    case("transposed", lambda x, w: llama(x.transpose(0, 1), w), [X, W], F32, rms_norm=1),
    case("residual", residual, [X, X, W], add_rms_norm=1),
    case("f16norm", lambda a, b, w: llama(a + b, w).half(), [X, X, W], F32, add_rms_norm_f16norm=1),
    case("swiglu", lambda x: x[..., 8:] * F.silu(x[..., :8]), [X], silu_mul=1),
    case("geglu", lambda a, b: F.gelu(a, approximate="tanh") * b, [X, X], F32, gelu_mul=1),
    case("sigmoid gate", lambda a, b: torch.sigmoid(b).mul(a), [X, X], sigmoid_mul=1),
    case("rope", rope, [Q, K, ANGLES, ANGLES], rope=1),
    case("partial", lambda *a: rope(*a, partly_rotated), [Q, K, (2, 5, 4), (2, 5, 4)], rope=1),
    case("lone rope by token", chunk_rotated, [Q, (5, 1, 8), (5, 1, 8)], F32, rope=1),
    case(
        "qk norm",
        lambda q, k, u, w, *angles: rope(llama(q, u), llama(k, w), *angles),
        [Q, K, HEAD, HEAD, ANGLES, ANGLES],
        qk_norm_rope=1,
    ),
    case("interleaved", lambda *a: rope(*a, interleaved), [Q, K, ANGLES, ANGLES], F32, rope=1),
    case("widened pairs", interleaved, [Q, (4, 8), (4, 8)], rope=1),
    case("every two", every_two, [Q, (4, 8), (4, 8)], rope=1),
    case("half tables", lambda *a: rope(*a, by_halves), [Q, K, (1, 5, 4), (1, 5, 4)], rope=1),
    case(
        "backwards",
        lambda q, k, *angles: [backwards(x, *angles) for x in (q, k)],
        [Q, K, (1, 5, 1, 4), (1, 5, 1, 4)],
        rope=1,
    ),
    case("by pairs", lambda q, k, t: (by_pairs(q, t), by_pairs(k, t)), [Q, K, (5, 4, 2)], rope=1),
    case(
        "qk norm by halves",
        lambda q, k, u, w, *angles: rope(llama(q, u), llama(k, w), *angles, by_halves),
        [Q, K, HEAD, HEAD, (1, 5, 4), (1, 5, 4)],
        qk_norm_rope=1,
    ),
    case("power", lambda x: x * (x.pow(2).mean(-1, True) + 1e-6) ** -0.5, [X], F32, rms_norm=1),
    case("layer norm", lambda x, w, b: F.layer_norm(x, W, w, b), [X, W, W], layer_norm=1),
    case("adaLN", modulated, [X, (2, 1, 16), W], layer_norm=1),
    case(
        "wide adaLN",
        lambda *a: modulated(*(x.float() for x in a)).half(),
        [X] * 3,
        F16,
        layer_norm=1,
    ),
    case("post-norm", lambda a, b: F.layer_norm(a + b, W), [X, X], F32, add_layer_norm=1),
    case("gated residual", gated_residual, [X, X, (2, 48)], add_layer_norm=1),
    case("attention", lambda *a: masked_attention(*a, scale=0.3), [Q, K, K], F32, attention=1),
    case("smoothing", lambda x: loss(x, label_smoothing=0.1), [X], cross_entropy=1),
    case(
        "class weights", lambda x: loss(x, weight=x[0, 0].detach().abs()), [X], F32, cross_entropy=1
    ),
    case("capped", lambda x: loss(2 * torch.tanh(x.float() * 0.5)), [X], cross_entropy=1),
    case(
        "capped linear loss",
        lambda *a: loss(capped(F.linear(*a))[:, :-1]),
        [X, (9, 16), (9,)],
        F32,
        linear_cross_entropy=1,
    ),
    case("combine", lambda v, w: (w[..., None] * v).sum(1), [X, X[:2]], moe_combine=1),
    case("loss", lambda x: loss(x, ignore_index=3, reduction="none"), [X], cross_entropy=1),
    case("linear loss", lambda h, w: loss(F.linear(h, w)), [X, (9, 16)], linear_cross_entropy=1),
    case("shifted", lambda h, w: loss((h @ w.T)[:, :-1]), [X, (9, 16)], linear_cross_entropy=1),
    case("fma", lambda s, v, b: v * s + b, [ONE, X, X], F32, scalar_fma=1),
    case("gated fma", lambda g, v, b: b + g.sigmoid() * v, [ROW, X, X], sigmoid_scalar_fma=1),
    case("chain", chain, [(1,), X] * 8, F32, scalar_fma_chain8=1),
    case("silu cast", lambda x: F.silu(x.float()), [X], silu_cast_to_f32=1),
    case("widen", lambda x: x.float(), [X], cast_to_f32=1),
    case("narrow", lambda x: (x.half(), x.to(BF16)), [X], F32, cast_f32_f16=1, cast_f32_bf16=1),
    case(
        "checkpointed",
        lambda x, w: checkpoint(llama, x, w, use_reentrant=False),
        [X, W],
        rms_norm=1,
    ),
]
NEAR_MISSES = [
    case("other axis", lambda x: unit(x, dim=1), [X], F32),
    case("norm in 16 bits", unit, [X]),
    case("negative eps", lambda x: unit(x, -1e-6), [X], F32),
    case("tensor eps", lambda x, e: unit(x, e.abs()), [X, ONE], F32),
    case("two axes", lambda x: F.rms_norm(x, X[1:]), [X], F32),
    case("other square", lambda x, y: x * (y.pow(2).mean(-1, True) + 1).rsqrt(), [X, X], F32),
    case("weight by row", lambda x, w: unit(x) * w, [X, ROW], F32, rms_norm=1),
    case("broadcast residual", residual, [X, W, W], rms_norm=1),
    case("alpha", lambda s, v, b: torch.add(b, s * v, alpha=2), [ONE, X, X]),
    case("scale by channel", lambda s, v, b: b + s * v, [W, X, X]),
    case("integers", lambda a, b: F.silu(a) * (b > 0).int(), [X, X]),
    case("shared activation", shared_activation, [X, X]),
    case("written within", written_within, [X, X]),
    case("activation written", activation_written, [X, X]),
    case("in-place silu", lambda a, b: F.silu(a * 2, True) * b, [X, X]),
    case("grad mode", grad_mode_within, [X, X]),
    case("autocast", autocast_within, [X, (9, 16)], cross_entropy=1),
    case("written later", written_later, [X, W], cast_f32_bf16=1),
    case("reshaped in place", reshaped_in_place, [X], F32),
    case("cast of a transpose", lambda x: x.mT.float().mT.view(-1), [X]),
    case(
        "halves not swapped",
        lambda x, c, s: x * c + torch.cat((-x[..., :4], x[..., 4:]), -1) * s,
        [Q, (4, 8), (4, 8)],
    ),
    case("angles by head", rotated, [Q, Q, Q]),
    case(
        "other eps",
        lambda q, k, w, *angles: rope(llama(q, w), llama(k, w, 0.5), *angles),
        [Q, K, HEAD, ANGLES, ANGLES],
        rms_norm=2,
        rope=1,
    ),
    case("sum over tokens", lambda v, w: (v * w).sum(0), [X, ROW]),
    case("reflected", reflected, [Q, (4, 4), (4, 4)]),
    case("other cap", lambda x: loss(capped(x, 3.0)), [X], F32, cross_entropy=1),
    case("scale by row", modulated, [X, ROW, W], F32, layer_norm=1, scalar_fma=1),
    case("two plus scale", lambda x, s: F.layer_norm(x, W) * (2 + s), [X, W], layer_norm=1),
    case("fewer classes", lambda h, w: loss((h @ w)[..., :8]), [X, (16, 9)], cross_entropy=1),
]


@pytest.mark.parametrize(("function", "shapes", "dtype", "fused"), MATCHES + NEAR_MISSES)
def test_fusions_and_results(function, shapes, dtype, fused, device):
    fast, report = compiled(function)
    assert_like_eager(fast, function, tensors(shapes, dtype, device), dtype)
    assert report.fused == fused, str(report)


@pytest.mark.parametrize("norm", [llama, gemma, lambda x, w: unit(x.float()).to(BF16) * (1 + w)])
def test_a_norm_keeps_its_rounding(norm, device):
    a, b, w = tensors([(64, 16), (64, 16), W], BF16, device)
    fast, report = compiled(lambda: norm(a + b, w))
    assert (fast().cpu() != norm(a + b, w).cpu()).float().mean() < 0.005
    assert report.fused == {"add_rms_norm": 1}


def test_the_fused_op_and_its_own_backward_run(device):
    inputs = tensors([X, X], BF16, device)
    fast, _ = compiled(lambda a, b: F.silu(a) * b)
    expected = kernels_of(lambda: with_gradients(mt.silu_mul, inputs))
    assert len(expected) == 2
    assert kernels_of(lambda: with_gradients(fast, inputs)) == expected


def test_a_cast_to_the_same_dtype_stays_an_alias(device):
    x = torch.zeros(4, device=device)
    fast, report = compiled(lambda x: x.float().add_(1))
    fast(x)
    assert x.tolist() == [1] * 4
    assert not report.fused


@pytest.mark.parametrize(("dtype", "where"), [(torch.float64, "cpu"), (F32, "meta")])
def test_other_dtypes_and_devices_stay(dtype, where):
    fast, report = compiled(lambda x: F.silu(x) * unit(x))
    assert fast(torch.ones(X, dtype=dtype, device=where)).dtype == dtype
    assert (report.graphs, report.fused) == (1, {})


def test_func_transforms_stay():
    function = torch.vmap(torch.func.grad(lambda x: (F.silu(x) * unit(x)).sum()))
    fast, report = compiled(function)
    x = torch.randn(3, 16)
    assert_same_bits(fast(x), function(x))
    assert not report.fused


def test_dynamic_shapes_and_a_changing_eps(device):
    fast, report = compiled(llama, dynamic=True)
    for shape, eps, graphs in [((3, 5, 16), 0.25, 1), ((4, 7, 24), 0.25, 1), (X, 2.0, 2)]:
        assert_like_eager(fast, llama, [*tensors([shape, shape[-1:]], F32, device), eps], F32)
        assert (report.graphs, report.fused) == (graphs, {"rms_norm": graphs})


def test_autocast_around_the_linear_loss(device):
    def function(h, w):
        with torch.autocast(device, BF16):
            return loss(F.linear(h, w))

    fast, report = compiled(function)
    assert_like_eager(fast, function, tensors([X, (9, 16)], F32, device), BF16)
    assert report.fused == {"linear_cross_entropy": 1, "cast_f32_bf16": 2}


MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
NEXT = MOE | {"layer_types": ["full_attention"], "shared_expert_intermediate_size": 8}
BLOCK = {"rms_norm": 1, "add_rms_norm": 2, "cross_entropy": 1}
QWEN = BLOCK | {"qk_norm_rope": 1, "silu_mul": 1}
FAMILIES = {
    "llama": ({}, BLOCK | {"rope": 1, "silu_mul": 1}),
    "qwen3": ({}, QWEN),
    "qwen3_moe": (MOE, QWEN | {"moe_combine": 1}),
    "qwen3_next": (
        NEXT,
        QWEN | {"silu_mul": 2, "moe_combine": 1, "sigmoid_mul": 1, "sigmoid_scalar_fma": 1},
    ),
    "gemma3_text": ({}, BLOCK | {"rms_norm": 3, "qk_norm_rope": 1, "gelu_mul": 1}),
}


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models(family, device):
    transformers = pytest.importorskip("transformers")
    extra, fused = FAMILIES[family]
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, **extra)
    # The default for experts, a grouped product, cannot be traced in float32.
    experts = {"experts_implementation": "batched_mm"} if extra else {}
    # A torch built without MPS cannot trace its fused attention on the virtual device.
    attention = {"attn_implementation": "eager" if device == "mps" else "sdpa"}
    model = transformers.AutoModelForCausalLM.from_config(config, **experts, **attention)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    model.to(device)

    def step(ids):
        output = model(ids, labels=ids, use_cache=False)
        return output.loss, output.logits

    fast, report = compiled(step, dynamic=family == "qwen3")
    ids = torch.randint(50, (2, 6)).to(device)
    assert_like_eager(fast, step, [ids], F32, list(model.parameters()))
    assert report.fused == fused, str(report)


def test_handing_on_to_inductor():
    # Nothing is left for Inductor to generate, which would take a C++ build.
    def function(a, b, w):
        return F.silu(llama(a, w)) * b

    fast, report = compiled(function, inductor=True)
    before = torch._dynamo.utils.counters["aot_autograd"]["total"]
    assert_like_eager(fast, function, tensors([X, X, W], F32, "cpu"), F32)
    assert torch._dynamo.utils.counters["aot_autograd"]["total"] == before + 1
    assert report.fused == {"rms_norm": 1, "silu_mul": 1}


def test_another_build_does_not_get_this_ones_cached_backward(tmp_path, monkeypatch):
    def hits():
        torch.compiler.reset()
        counts = torch._dynamo.utils.counters["aot_autograd"]
        before, x = counts["autograd_cache_hit"], torch.randn(3, 8, requires_grad=True)
        torch.compile(torch.ops.metaltile.layer_norm)(x).backward(x.detach())
        return counts["autograd_cache_hit"] - before

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert (hits(), hits()) == (0, 1)
    build = binary_name(source_root(), Target.running()).removesuffix(".so")
    other = torch.compiler.config.cache_key_tag.replace(build, "another")
    with torch.compiler.config.patch(cache_key_tag=other):
        assert hits() == 0


def test_the_report_says_what_and_why():
    fast, report = compiled(lambda a, b: (unit(a), shared_activation(a, b)))
    fast(*tensors([X, X], F32, "cpu"))
    assert str(report).splitlines() == [
        "metaltile: 1 fused in 1 graph(s)",
        "    1 rms_norm",
        "left alone:",
        "    1 silu_mul: a value inside it is used elsewhere",
    ]


def in_place_gate(x):
    y = x * 2
    y *= x.sigmoid()
    return y


def as_complex(x):
    z = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(z * z)


@pytest.mark.parametrize(
    "function, name, reason",
    [
        (lambda x: unit(x.bfloat16()), "rms_norm", "16 bits"),
        (lambda x: unit(x, dim=1), "rms_norm", "last dimension"),
        (lambda x: unit(x, x.max()), "rms_norm", "eps comes from a tensor"),
        (lambda x: F.layer_norm(x, Q[2:]), "layer_norm", "last dimension"),
        (lambda x: masked_attention(x, x, x, dropout_p=0.1), "attention", "dropout"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "attention", "prefers torch's"),
        (lambda x: F.cross_entropy(x[0, 0], x[0, 1]), "cross_entropy", "probabilities"),
        (lambda x: F.cross_entropy(x, x.argmax(1)), "cross_entropy", "flatten"),
        (lambda x: x * x + torch.cat((-x[..., :4], x[..., 4:]), -1) * x, "rope", "swapped"),
        (as_complex, "rope", "complex"),
        (in_place_gate, "sigmoid_mul", "in place"),
    ],
)
def test_a_near_miss_is_reported(function, name, reason):
    fast, report = compiled(function)
    fast(torch.randn(Q))
    [((found, why), count)] = report.left.items()
    assert (found, count) == (name, 1) and reason in why


@pytest.mark.parametrize("dynamic, autocast", [(False, True), (True, False)])
def test_a_diffusion_block(dynamic, autocast):
    block = DiTBlock(32, 2)

    def step(x, condition):
        with torch.autocast("cpu", BF16, enabled=autocast):
            return block(block(x, condition), condition)

    fast, report = compiled(step, dynamic)
    inputs = tensors([(3, 5, 32), (3, 32)], F32, "cpu")
    assert_like_eager(fast, step, inputs, BF16 if autocast else F32, list(block.parameters()))
    assert report.fused == {"layer_norm": 1, "add_layer_norm": 3}, str(report)


def test_an_unknown_option_is_refused():
    fast, _ = compiled(unit, inducter=True)
    with pytest.raises(Exception, match=r"but got \['inducter'\]"):
        fast(torch.ones(X))


def test_the_entry_point_loads_the_backend():
    group = "torch_dynamo_backends"
    text = (ROOT / "pyproject.toml").read_text()
    name, target = re.search(rf'\[project.entry-points.{group}\]\n(\w+) = "(.+)"', text).groups()
    assert name == "metaltile"
    assert EntryPoint(name, target, group).load() is backend


def test_importing_the_package_does_not_import_dynamo():
    done = python("-c", "import sys, torch_metaltile; print('torch._dynamo' in sys.modules)")
    assert done.stdout.strip() == "False"
