"""`mt.scaled_dot_product_attention` does what torch's does, with our kernel where it can."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import torch_metaltile as mt
from torch_metaltile.tuning import choices

from ..helpers import kernels_of, python

Q, K = (2, 4, 3, 8), (2, 4, 6, 8)


@pytest.fixture(autouse=True)
def auto_prefers_the_kernel(monkeypatch):
    monkeypatch.setattr(choices, "_torch_is_linear", lambda *_: False)


def uses_kernel(call):
    return any(name.startswith("attention_") for name in kernels_of(call))


def mask(*shape, dtype=torch.bool):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return {"attn_mask": (values > -1) if dtype == torch.bool else values.to(dtype)}


OURS = [
    (Q, K, {"is_causal": True, "scale": 0.2, "dropout_p": 0.0}),
    (Q[2:], K[2:], mask(3, 6)),
    (Q[1:], K[1:], mask(4, 1, 6, dtype=torch.float32)),
    (Q[1:], K, {}),
    (Q, K[2:], {}),
    (Q, (1, 1, 6, 8), {}),
    (Q, (2, 2, 6, 8), {"enable_gqa": True}),
    ((3, *Q), (3, *K), mask(4, 3, 6)),
    (Q, K, {"attn_mask": causal_lower_right(3, 6)}),
]
TORCHS = [
    ((2, 1, 3, 8), K, {}),
    ((3, *Q), K, {}),
    ((3, *Q), (3, *K), mask(3, 1, 1, 3, 6)),
    (Q, (2, 4, 0, 8), {}),
    ((1, 1, 3, 264), (1, 1, 6, 264), {}),
]


@pytest.mark.parametrize("q, k, options", OURS + TORCHS)
def test_values_and_gradients_are_torchs(q, k, options, device):
    inputs = [torch.randn(shape, requires_grad=True) for shape in (q, k, k)]
    expected = F.scaled_dot_product_attention(*inputs, **options)
    moved = [x.detach().to(device).requires_grad_() for x in inputs]
    there = {n: x.to(device) if type(x) is torch.Tensor else x for n, x in options.items()}
    with mt.record_launches() as launches:
        got = mt.scaled_dot_product_attention(*moved, **there)
    ours = any(launch.kernel.startswith("attention_") for launch in launches)
    assert ours == any(case[2] is options for case in OURS)
    dy = torch.randn(expected.shape)
    assert_close(
        [got, *torch.autograd.grad(got, moved, dy.to(device), materialize_grads=True)],
        [expected, *torch.autograd.grad(expected, inputs, dy, materialize_grads=True)],
        check_device=False,
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda f, q, k: f(q, k, k, None, 0.5),
        lambda f, q, k: f(q.double(), k.double(), k.double()),
        lambda f, q, k: f(query=q, key=k, value=k[..., :5]),
        lambda f, q, k: f(q, k, k, k[..., :3].mT.clone().requires_grad_()),
        lambda f, q, k: torch.func.grad(lambda q: f(q, k, k).square().sum())(q),
        lambda f, q, k: sdpa_kernel(SDPBackend.MATH)(f)(q, k, k),
        lambda f, q, k: f(*[torch.nested.nested_tensor([q[0], k[0]])] * 3).unbind(),
    ],
    ids=["dropout", "float64", "narrow values", "learnt mask", "func", "sdpa_kernel", "nested"],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_rest_goes_to_torch(call):
    q, k, results = torch.randn(Q), torch.randn(K), []
    for f in (mt.scaled_dot_product_attention, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        assert kernels_of(lambda f=f: results.append(call(f, q, k))) == []
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "k, options",
    [((2, 2, 6, 8), {}), ((3, 4, 6, 8), {}), (K, mask(3, 5)), (K, mask(3, 6, dtype=torch.half))],
)
def test_what_torch_refuses_is_refused(k, options):
    for f in (mt.scaled_dot_product_attention, F.scaled_dot_product_attention):
        with pytest.raises(RuntimeError, match=r"^(?!attention:)"):
            f(torch.ones(Q), torch.ones(k), torch.ones(k), **options)


def test_under_autocast_and_in_one_graph():
    q, k = torch.randn(Q[1:]), torch.randn(K[1:]).bfloat16()
    compiled = torch.compile(mt.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        expected = F.scaled_dot_product_attention(q, k, k, **mask(3, 6))
        for f in (mt.scaled_dot_product_attention, compiled):
            options = mask(3, 6)
            assert_close(f(q, k, k, **options), expected, rtol=0, atol=0.02)
            assert uses_kernel(lambda f=f, options=options: f(q, k, k, **options))


# In a process of its own, since importing torch's test suite changes torch's settings.
OPINFO = """
import torch, torch_metaltile as mt
from torch.testing._internal.common_methods_invocations import op_db
from torch_metaltile.tuning import choices

choices._torch_is_linear = lambda *_: False
[info] = [each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention"]
with mt.record_launches() as launches:
    for dtype, atol in ((torch.float32, 2e-3), (torch.float64, 0)):
        for wanted in (False, True):
            for sample in info.sample_inputs("cpu", dtype, requires_grad=wanted):
                results = []
                for owner in (mt, torch.nn.functional):
                    torch.manual_seed(0)
                    f = owner.scaled_dot_product_attention
                    y = f(sample.input, *sample.args, **sample.kwargs)
                    inputs = [sample.input, *sample.args]
                    results.append([y, *(torch.autograd.grad(y.sum(), inputs) if wanted else ())])
                torch.testing.assert_close(*results, rtol=0, atol=atol)
print(sum(launch.kernel.startswith("attention_float") for launch in launches))
"""


@pytest.mark.slow
def test_torchs_own_samples():
    assert int(python("-c", OPINFO).stdout.split()[-1]) >= 24
