"""The linear ops on matrix tiles: which calls take them, and that every row and token is right."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.launches import all_launches
from torch_metaltile.manifest.calls import build, invoke
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.verify import check_outputs
from torch_metaltile.ops.linear import MOST_ROWS, MOST_TOKENS

from ..helpers import assert_same_bits, kernels_of, typical

HALVES = [torch.bfloat16, torch.float16]
THRESHOLDS = [2, 3, 5, 6, 7, 8, 9, 32, 33]


def tiled_tokens(device, dtype):
    """The numbers of tokens that take matrix tiles."""
    if device == "cpu":
        mkldnn = torch.ops.mkldnn
        name = "bf16" if dtype == torch.bfloat16 else "fp16"
        is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        able = is_x86 and not getattr(mkldnn, f"_is_mkldnn_{name}_supported")()
    else:
        able = device == "mps" or torch.cuda.get_device_capability() >= (8, 0)
    least = {"cpu": 7, "cuda": 3, "mps": 6}[device]
    return range(least, MOST_ROWS + 1) if able and dtype in HALVES else range(0)


def whole_numbers(*shape):
    """Their sums are exact, so one misplaced element shows."""
    return torch.randint(-1, 2, shape).float()


@pytest.mark.parametrize("tokens", THRESHOLDS)
@pytest.mark.parametrize("name", ["linear", "multi_linear", "gated_linear"])
def test_both_sides_of_each_threshold(name, tokens, device):
    case = typical(entries()[name]).changed(N=tokens, O=33, H=72)
    arguments = build(case, device)
    check_outputs(case, arguments, invoke(case.entry.wrapper, arguments))


@pytest.mark.parametrize("tokens", THRESHOLDS)
def test_what_is_launched(tokens, device):
    x, weight = (torch.ones(n, 16, dtype=torch.bfloat16, device=device) for n in (tokens, 4))
    norm, residual = weight[0], x[:, :4]
    tiled = tokens in tiled_tokens(device, x.dtype)
    for call, has_norm in (
        (lambda: mt.linear(x, weight, residual=residual), False),
        (lambda: mt.multi_linear(x, [weight] * 3, norm_weight=norm), True),
        (lambda: mt.gated_linear(x, weight, weight, norm), True),
    ):
        with all_launches() as launches:
            call()
        if tokens > MOST_TOKENS and not tiled:
            assert "aten::linear" in kernels_of(call)
            continue
        *before, product = launches
        assert product.startswith("tiled_") == tiled and "linear_" in product
        separate_norm = has_norm and tokens > MOST_TOKENS
        assert [name.startswith("rms_norm") for name in before] == [True] * separate_norm


@pytest.mark.parametrize(
    ("tokens", "heights", "width"),
    [
        (7, (33, 0, 5), 2184),  # several turns, the last ending inside a strip
        (31, (40,), 1163),
        (8, (700, 101, 100), 8),  # on a GPU, blocks of each size
        (9, (1300, 3), 8),
        (17, (3000, 1), 8),
        (32, (3300, 31), 8),
    ],
)
def test_every_row_and_token(tokens, heights, width, device):
    def placed(tensors):
        return [t.bfloat16().to(device) for t in tensors]

    x = whole_numbers(tokens, width)
    weights, biases = ([whole_numbers(n, *rest) for n in heights] for rest in ([width], []))
    got = mt.multi_linear(*placed([x]), placed(weights), placed(biases))
    for y, weight, bias in zip(got, weights, biases, strict=True):
        assert y.cpu().float().equal(x @ weight.T + bias)

    gate, up = weights[0][: heights[0] // 2], weights[0][-(heights[0] // 2) :]
    torch.testing.assert_close(
        mt.gated_linear(*placed([x, gate, up])).cpu(),
        mt.reference.gated_linear(x, gate, up).bfloat16(),
    )


@pytest.mark.parametrize("size", [6e4, 1e-6])
def test_a_norm_brings_float16_into_range_before_it_is_rounded(size, device):
    x = (whole_numbers(8, 64) * size * torch.linspace(0.3, 1, 8)[:, None]).half()
    weight, norm = torch.eye(64).half(), torch.linspace(0.01, 4, 64).half()
    [y] = mt.multi_linear(x.to(device), [weight.to(device)], None, norm.to(device), eps=0)
    expected = mt.reference.rms_norm(x.float(), norm.float(), eps=0)
    torch.testing.assert_close(y.cpu(), expected.half())


@pytest.mark.parametrize("tokens", [7, 12])
def test_a_nan_stays_in_its_token_and_row(tokens, device):
    x, weight = torch.ones(tokens, 40), torch.ones(10, 40)
    x[-1, -1], weight[-1, 0] = torch.nan, torch.inf
    inputs = x.bfloat16().to(device), weight.bfloat16().to(device)
    assert_same_bits(mt.linear(*inputs), (x @ weight.T).bfloat16())
