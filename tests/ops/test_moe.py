"""The mixture-of-experts ops: with gradients, on other layouts, and against models' own code."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.glm4_moe import modeling_glm4_moe
from transformers.models.gpt_oss import modeling_gpt_oss

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from torch_metaltile.manifest.calls import build, invoke
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.verify import check_outputs

from ..helpers import typical
from .test_packed import on, packed


def with_and_without_gradients(op, *arguments, **options):
    """The result, which must be the same both ways, and the gradients."""
    plain = op(*arguments, **options)
    leaves = [t.requires_grad_() for t in arguments if t.is_floating_point()]
    y = op(*arguments, **options)
    torch.testing.assert_close(y, plain, equal_nan=True)
    y = y[0] if isinstance(y, tuple) else y
    return y, torch.autograd.grad(y.sum(), leaves)


@pytest.mark.parametrize("op", [mt.moe_gate_up, mt.moe_down])
def test_no_expert_is_copied_for_each_token(op):
    experts, ids = torch.randn(16, 512, 512, requires_grad=True), torch.randint(16, (80, 4))
    x = torch.randn((80, 512) if op is mt.moe_gate_up else (80, 4, 512), requires_grad=True)
    weights = [] if op is mt.moe_gate_up else [torch.rand(80, 4)]
    peak = peak_bytes(lambda: op(x, experts, ids, *weights).sum().backward(), "cpu")
    assert peak < 1.5 * experts.nbytes  # their gradient, and little else


@pytest.mark.parametrize("outside", [-1, 3])
def test_an_id_outside_the_experts_reads_no_expert_and_no_weight(outside, device):
    experts, ids = torch.randn(3, 4, 8), torch.tensor([[1, outside], [outside, 2]])
    experts[0] = torch.inf
    weights = torch.rand(2, 2).masked_fill(ids == outside, torch.nan)
    for op, arguments in [
        (mt.moe_gate_up, [torch.randn(2, 8), experts, ids]),
        (mt.moe_down, [torch.randn(2, 2, 8), experts, ids, weights]),
    ]:
        y, grads = with_and_without_gradients(op, *(t.to(device, copy=True) for t in arguments))
        assert all(t.isfinite().all() for t in (y, *grads))
        assert grads[1][0].eq(0).all() and grads[1][1:].ne(0).all()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_a_nan_logit_makes_its_own_row_nan(renormalize, scoring, device):
    logits = torch.randn(3, 6)
    logits[1, 4] = torch.nan
    weights, _ = with_and_without_gradients(
        mt.moe_route, logits.to(device), k=2, renormalize=renormalize, scoring=scoring
    )
    assert weights.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]


@pytest.mark.parametrize("experts", [40, 512, 700])
def test_routing_orders_ties_in_registers_and_beyond_them(experts, device):
    logits = torch.randn(3, experts).round()
    logits[0, [0, -1]] = 9
    logits[1, 2:-2] = -torch.inf
    got = mt.moe_route(logits.to(device), 35, renormalize=False)
    expected = mt.reference.moe_route(logits, 35, renormalize=False)
    torch.testing.assert_close([t.cpu() for t in got], list(expected))


@pytest.mark.parametrize("k", [0, 2, 7, 8, 11])
def test_each_expert_and_the_shared_one_count_once(k, device):
    """On MPS a threadgroup's SIMD groups share out the experts. Whole numbers sum exactly."""
    hidden, down, weights, shared_hidden, shared_down = (
        torch.randint(-2, 3, shape).float()
        for shape in ((2, k, 136), (5, 6, 136), (2, k), (2, 40), (6, 40))
    )
    ids = torch.randint(5, (2, k))
    expected = torch.einsum("tkf,tkhf,tk->th", hidden, down[ids], weights)
    got = mt.moe_down(
        *(t.to(device) for t in (hidden, down, ids, weights)),
        shared_hidden=shared_hidden.to(device),
        shared_down=shared_down.to(device),
    )
    assert got.cpu().equal(expected + shared_hidden @ shared_down.T)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "matrices", "values"),
    [
        ("moe_gate_up", "gate_up", {"F": 72, "H": 40, "interleaved": False}),
        ("moe_gate_up", "gate_up", {"F": 68, "H": 40, "interleaved": True}),
        ("moe_gate_up", "gate_up", {"F": 19, "H": 35, "interleaved": True}),
        ("moe_gate_up", "gate_up", {"F": 19, "H": 35, "interleaved": False}),
        ("moe_down", "down", {"H": 136, "F": 40}),
        ("moe_down", "down", {"H": 35, "F": 1031}),
    ],
)
def test_matrices_stored_by_columns_are_read_in_place(name, matrices, values, dtype, device):
    case = typical(entries()[name]).changed(N=1, K=2, T=dtype, **values)
    arguments = build(case, device)
    for key in {matrices, "shared_down"} & {*arguments}:
        arguments[key] = arguments[key].mT.contiguous().mT
    with mt.record_launches() as launches:
        outputs = invoke(case.entry.wrapper, arguments)
    [launch] = launches
    assert "by_columns" in launch.kernel
    assert device == "cpu" or launch.aligned == (values["F"] % 2 == 0)
    check_outputs(case, arguments, outputs)


def randomised(module):
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.5)
    return module


@pytest.mark.parametrize("is_packed", [False, True])
@torch.no_grad()
def test_gpt_oss_experts_in_three_launches(is_packed, device):
    config = transformers.GptOssConfig(hidden_size=64, intermediate_size=96, num_local_experts=6)
    config._experts_implementation = "eager"
    block, x = randomised(modeling_gpt_oss.GptOssMLP(config)), torch.randn(2, 64) * 2
    experts, logits = block.experts, F.linear(x, block.router.weight, block.router.bias)
    matrices = [experts.gate_up_proj.mT, experts.down_proj.mT]
    if is_packed:
        for i, dense in enumerate(matrices):
            matrices[i] = packed(*dense.shape, kind="mxfp4")._replace(factor=torch.tensor(0.125))
            dense.copy_(mt.unpack(matrices[i]))
    expected = block(x[None])[0][0]
    x, logits, gate_up, down, *biases = on(
        device, x, logits, *matrices, experts.gate_up_proj_bias, experts.down_proj_bias
    )
    with mt.record_launches() as launches:
        weights, ids = mt.moe_route(logits, config.num_experts_per_tok)
        hidden = mt.moe_gate_up(
            x, gate_up, ids, activation="clamped_silu", bias=biases[0], interleaved=True
        )
        y = mt.moe_down(hidden, down, ids, weights, bias=biases[1])
    assert len(launches) == 3
    torch.testing.assert_close(y.cpu(), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (8, 3)])
@torch.no_grad()
def test_glms_router(groups, top_groups, device):
    config = transformers.Glm4MoeConfig(
        hidden_size=8,
        n_routed_experts=40,
        n_group=groups,
        topk_group=top_groups,
        routed_scaling_factor=2.5,
    )
    router = randomised(modeling_glm4_moe.Glm4MoeTopkRouter(config))
    bias = router.e_score_correction_bias.abs_()
    logits, *expected = router(torch.randn(9, 8))
    got = mt.moe_route(
        logits.to(device),
        config.num_experts_per_tok,
        scoring="sigmoid",
        choice_bias=bias.to(device),
        groups=groups,
        top_groups=top_groups,
        scale=2.5,
    )
    by_expert = [torch.zeros(9, 40).scatter(1, i.cpu(), w.cpu()) for w, i in (got, expected)]
    torch.testing.assert_close(*by_expert)
