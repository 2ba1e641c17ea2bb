"""What the rope, loss, linear and mixture-of-experts ops promise beyond their manifest entries."""

import pytest
import torch

import torch_metaltile as mt
from benchmarks.memory import peak_bytes

from ..helpers import assert_same_bits, assert_values, kernels_of


def agree(name, tensors, device, **options):
    """In float32, with the gradient of every floating input."""
    results = []
    for module, place in ((mt, device), (mt.reference, "cpu")):
        inputs = [t.to(place).detach().requires_grad_(t.is_floating_point()) for t in tensors]
        y = getattr(module, name)(*inputs, **options)
        y = y if isinstance(y, torch.Tensor) else torch.cat([part.flatten() for part in y])
        results.append(
            [y, *torch.autograd.grad(y.sin().sum(), [t for t in inputs if t.requires_grad])]
        )
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


def test_rope_of_one_token_reaches_the_whole_batch(device):
    ones, angle = torch.ones(2, 1, 1, 2, device=device), torch.ones(1, 1, 2, device=device)
    for rotated in mt.rope(ones, ones, angle.cos(), angle.sin()):
        assert_values(rotated, [-0.3012, 1.3818])


def test_rope_with_angles_for_each_sequence(device):
    agree(
        "rope",
        [torch.randn(s) for s in [(3, 4, 5, 16), (3, 2, 5, 16), (3, 5, 8), (3, 5, 8)]],
        device,
    )


def test_rope_keeps_the_layout_and_one_output_has_its_gradient(device):
    q = torch.randn(2, 5, 4, 8, device=device, requires_grad=True)
    k, cos = torch.randn(2, 4, 5, 8, device=device), torch.ones(1, 5, 8, device=device)
    q_out, k_out = mt.rope(q.transpose(1, 2), k, cos, cos * 0)
    assert q_out.transpose(1, 2).is_contiguous() and k_out.is_contiguous()
    assert_values(torch.autograd.grad(q_out.sum(), q)[0], 1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_over_a_batch_of_sequences_in_many_slices(reduction, device):
    hidden, weight, target = (
        torch.randn(3, 50, 8),
        torch.randn(1500, 8),
        torch.randint(1500, (3, 50)),
    )
    target[1, :20] = -100
    agree("linear_cross_entropy", [hidden, weight, target], device, reduction=reduction)
    agree("cross_entropy", [hidden @ weight.T, target], device, reduction=reduction)


def test_extreme_logits_and_targets(device):
    logits = torch.tensor(
        [[1e30, 0, -torch.inf]] * 4 + [[0, torch.nan, 0]], device=device, requires_grad=True
    )
    loss = mt.cross_entropy(
        logits, torch.tensor([0, 2, -100, 1, 0], device=device), reduction="none"
    )
    assert_same_bits(loss, torch.tensor([0, torch.inf, 0, 1e30, torch.nan]))
    [grad] = torch.autograd.grad(loss.sum(), logits)
    assert grad[:3].tolist() == [[0, 0, 0], [1, 0, -1], [0, 0, 0]] and grad[4].isnan().all()


def test_all_targets_ignored(device):
    logits = torch.randn(2, 5, device=device, requires_grad=True)
    loss = mt.cross_entropy(logits, torch.full((2,), -100, device=device))
    assert loss.isnan() and torch.autograd.grad(loss, logits)[0].eq(0).all()


def test_the_loss_of_more_tokens_than_mps_sums_in_one_product(device):
    tensors = [torch.randn(33000, 4), torch.randn(5, 4), torch.randint(5, (33000,))]
    agree("linear_cross_entropy", tensors, device)
    hidden, weight, target = (t.to(device) for t in tensors)
    loss = mt.linear_cross_entropy(hidden, weight[:1].requires_grad_(), target * 0)
    assert kernels_of(loss.backward).count("aten::mm") == (3 if device == "mps" else 2)


def test_the_losses_hold_no_copy_of_all_the_logits():
    hidden, weight = (
        torch.randn(n, 16, dtype=torch.bfloat16, requires_grad=True) for n in (1024, 4096)
    )
    target, logits = torch.randint(4096, (1024,)), (hidden @ weight.T).detach()
    assert peak_bytes(lambda: mt.cross_entropy(logits, target), "cpu") < logits.nbytes / 100
    assert (
        peak_bytes(lambda: mt.linear_cross_entropy(hidden, weight, target).backward(), "cpu")
        < logits.nbytes / 3
    )


@pytest.mark.parametrize("rows", [(9,), (0, 5), (16, 3, 6)])
@pytest.mark.parametrize("tokens", [(), (2, 4), (3, 3)])
def test_matrices_of_different_heights(rows, tokens, device):
    x, weights = torch.randn(*tokens, 40), [torch.randn(n, 40) for n in rows]
    got = mt.multi_linear(
        x.to(device), [w.to(device) for w in weights], norm_weight=x.new_ones(40).to(device)
    )
    expected = mt.reference.multi_linear(x, weights, norm_weight=torch.ones(40))
    torch.testing.assert_close(got, expected, check_device=False)


def test_the_lists_of_multi_linear():
    x, weight = torch.ones(2, 16), torch.ones(3, 16)
    assert_values(mt.multi_linear(x, [weight, weight], [None, None])[1], 16)
    with pytest.raises(RuntimeError, match="biases must be all tensors or all None"):
        mt.multi_linear(x, [weight, weight], [torch.ones(3), None])
    for weights in (None, weight):
        with pytest.raises(RuntimeError, match="weights must be a list of matrices"):
            mt.multi_linear(x, weights)


@pytest.mark.parametrize(("tokens", "at_once"), [(1, 1), (2, 2), (3, 3), (5, 3), (7, 4)])
def test_a_matrix_of_many_rows(tokens, at_once, device):
    """Enough rows for one SIMD group each on MPS, and a width that takes every pass of its loop."""
    x, weight = (
        torch.randint(-2, 3, (rows, 1416 if tokens == 1 else 136)) for rows in (tokens, 1026)
    )
    inputs = x.float().to(device), weight.float().to(device)
    assert mt.linear(*inputs).cpu().equal((x @ weight.T).float())
    assert kernels_of(lambda: mt.linear(*inputs)) == [f"linear_{at_once}_float_float_float"]


def test_more_than_eight_tokens_in_float32_go_to_torch(device):
    x = torch.ones(9, 8, device=device)
    assert kernels_of(lambda: mt.linear(x[:8], x)) == ["linear_4_float_float_float"]
    assert kernels_of(lambda: mt.linear(x, x)) == ["aten::linear"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "rows", "width"),
    [((12,), 0, 8), ((13,), 3, 0), ((2, 7), 700, 200), ((3, 87), 131, 1100)],
)
def test_a_prompt_in_16_bits_on_the_cpu(tokens, rows, width, dtype):
    """Small whole numbers, whose sums are exact, across the pieces that may be widened."""
    x, weight, bias = (
        torch.randint(-1, 2, shape).double()
        for shape in ((*tokens, 2 * width), (width, rows), (rows,))
    )
    got = mt.linear(x.to(dtype)[..., ::2], weight.to(dtype).T, bias.to(dtype))
    assert got.dtype == dtype and got.is_contiguous()
    assert torch.equal(got.double(), x[..., ::2] @ weight + bias)


def test_an_expert_id_out_of_range_adds_nothing(device):
    experts = torch.full((4, 8, 8), torch.nan)
    experts[1] = torch.randn(8, 8)
    x, weights, ids = torch.randn(1, 8), torch.rand(1, 4), torch.tensor([[-1, 1, 4, 2**40]])
    x_, experts_, ids_, weights_ = (t.to(device) for t in (x, experts, ids, weights))
    hidden = mt.moe_gate_up(x_, experts_, ids_)
    torch.testing.assert_close(hidden.cpu(), mt.reference.moe_gate_up(x, experts, ids))
    y = mt.moe_down(hidden + 1, experts_[:, :, :4], ids_, weights_)
    torch.testing.assert_close(
        y.cpu(), weights[0, 1] * (hidden.cpu()[:, 1] + 1) @ experts[1, :, :4].T
    )


def test_the_router_breaks_ties_by_id_and_survives_nan(device):
    logits = torch.tensor([[1.0, 2, 2, -torch.inf, 1], [torch.nan] * 5], device=device)
    weights, ids = mt.moe_route(logits, 5)
    assert ids[0].tolist() == [1, 2, 0, 4, 3] and weights[0, 4] == 0
    assert weights[1].isnan().all() and ids[1].ge(0).all() and ids[1].lt(5).all()


def test_the_modules(device):
    x, target = torch.randn(3, 8, device=device), torch.tensor([0, 1, 2], device=device)
    assert_same_bits(mt.nn.SwiGLU()(x), mt.silu_mul(x[:, :4], x[:, 4:]))
    assert_same_bits(mt.nn.GeGLU("tanh")(x, x), mt.gelu_mul(x, x, "tanh"))
    options = {"ignore_index": 1, "reduction": "sum"}
    expected = torch.nn.CrossEntropyLoss(**options)((x @ x.T).cpu(), target.cpu())
    torch.testing.assert_close(mt.nn.CrossEntropyLoss(**options)(x @ x.T, target).cpu(), expected)
    torch.testing.assert_close(
        mt.nn.LinearCrossEntropyLoss(**options)(x, x, target).cpu(), expected
    )
    with pytest.raises(RuntimeError, match="even width"):
        mt.nn.SwiGLU()(x[:, :3])
