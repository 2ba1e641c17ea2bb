"""The cache as a ring: what is written to it, and what each query sees of it."""

import math

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.launches import all_launches

from ..helpers import FLOATS, assert_same_bits, assert_values

EXTREMES = [-(2**63), -(2**31), -1, 0, 1, 2**32 + 3, 2**63 - 1]


def on(device, *tensors):
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def check_attention(device, capacity, lengths, starts=None, *, heads=(4, 2), queries=1, **options):
    """Against one softmax for each query, with NaN in every slot that no query sees."""
    width, window = options.pop("width", 16), options.get("window") or capacity
    q = torch.randn(len(lengths), heads[0], queries, width)
    tokens = torch.randn(2, len(lengths), heads[1], capacity, width)
    cache, expected = torch.full_like(tokens, torch.nan), torch.zeros_like(q)
    sinks, cap = options.pop("sinks", None), options.get("softcap")
    for b, length in enumerate(lengths):
        for i, end in enumerate(range(length - queries + 1, length + 1)):
            first = max(starts[b] if starts else 0, length - capacity, end - window, 0)
            slots = [t % capacity for t in range(first, end)]
            cache[:, b, :, slots] = tokens[:, b, :, slots]
            k, v = tokens[:, b, :, slots].double().repeat_interleave(heads[0] // heads[1], 1)
            scores = q[b, :, i, None].double() @ k.mT / math.sqrt(width)
            weights = (cap * torch.tanh(scores / cap) if cap else scores).exp()
            total = weights.sum(2, True) + (
                0 if sinks is None else sinks.double().exp()[:, None, None]
            )
            expected[b, :, i] = ((weights / total) @ v)[:, 0]
    given = on(device, q, *cache, torch.tensor(lengths), starts and torch.tensor(starts), sinks)
    y = mt.decode_attention(*given[:5], sinks=given[5], **options)
    assert_values(y, expected, atol=1e-5)


@pytest.mark.parametrize("capacity", [1, 64, 65, 200])
def test_short_full_and_wrapped_rings(capacity, device):
    lengths = [0, 1, capacity - 1, capacity, capacity + 1, 3 * capacity + 37]
    check_attention(device, capacity, lengths, heads=(2, 1))


@pytest.mark.parametrize("window", [1, 3, 4, 5, 8, 9, 31, 32, 33, 64, 65, 97, 130, 131, 2**40])
def test_windows(window, device):
    check_attention(device, 130, [40, 300], heads=(2, 1), queries=2, window=window)


def test_left_padding_and_queries_that_see_nothing(device):
    check_attention(device, 100, [90, 90, 90, 150, 2], [37, 88, 90, 70, 0], heads=(1, 1), queries=3)


@pytest.mark.parametrize("heads", [(1, 1), (9, 3), (8, 2), (10, 2), (9, 1)])
@pytest.mark.parametrize("capacity", [40, 70])
def test_shared_heads_each_have_their_sink_under_a_soft_cap(heads, capacity, device):
    sinks = torch.randn(heads[0]).bfloat16()
    check_attention(device, capacity, [55], heads=heads, width=40, softcap=0.5, sinks=sinks)


def test_splits_of_many_turns_and_many_splits(device):
    check_attention(device, 9000, [9500], heads=(1, 1), width=72)


@pytest.mark.parametrize("capacity", [8, 70])
def test_any_lengths_and_starts(capacity, device):
    lengths, starts = zip(*((a, b) for a in EXTREMES for b in EXTREMES[::3]), strict=True)
    check_attention(device, capacity, lengths, starts, heads=(1, 1), queries=2)


@pytest.mark.parametrize("scale", [None, 0.0, 30.0])
@pytest.mark.parametrize("window", [None, 64])
def test_a_sink_counts_once(scale, window, device):
    q, cache = torch.zeros(2, 1, 1, 8), torch.ones(2, 1, 1024, 8)
    lengths, starts = torch.tensor([1024, 1024]), torch.tensor([512, 1024])
    sinks = torch.tensor([math.log(window or 512)], device=device)
    given = on(device, q, cache, cache, lengths, starts)
    y = mt.decode_attention(*given, scale=scale, window=window, sinks=sinks)
    assert_values(y.flatten(1), [[0.5], [0.0]], atol=1e-6)


@pytest.mark.parametrize("score", [-1e30, 1e30])
def test_equal_scores_of_any_size_give_the_mean_and_a_nan_shows(score, device):
    q, keys = torch.full((2, 1, 1, 1), score), torch.ones(2, 1, 100, 1)
    keys[1, 0, 77] = torch.nan
    values = torch.arange(100.0)[:, None].expand_as(keys)
    y = mt.decode_attention(*on(device, q, keys, values, torch.tensor([100, 100]))).flatten()
    assert_values(y[0], 49.5)
    assert y[1].isnan()


def projections(tokens, width, dtype, device):
    """q, k and v of two rows, as a model has them: transposed, and q one half of a chunk."""
    q, k, v = (
        torch.randn(2, tokens, heads, size).to(device, dtype)
        for heads, size in [(4, 2 * width), (2, width), (2, width)]
    )
    return q.chunk(2, -1)[0].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("width", "rotating"), [(128, 128), (256, 64), (10, 6)])
@pytest.mark.parametrize("normed", [False, True])
def test_the_cache_gets_the_bits_of_rope_and_nothing_else(dtype, width, rotating, normed, device):
    q, k, v = projections(3, width, dtype, device)
    cos, sin = torch.randn(2, 1, 3, rotating).to(device, dtype)
    weights = list(torch.rand(2, width).to(device, dtype)) if normed else []
    options = {"weight_offset": 1.0, "rounding": "llama"}
    q_out, k_out = (
        mt.qk_norm_rope(q, k, *weights, cos, sin, **options) if normed else mt.rope(q, k, cos, sin)
    )
    expected = torch.randn(2, 2, 2, 5, width).to(dtype)
    cache = expected.to(device, copy=True)
    for b, slots in enumerate([[0, 1, 2], [4, 0, 1]]):
        expected[0, b, :, slots], expected[1, b, :, slots] = k_out[b].cpu(), v[b].cpu()
    lengths = torch.tensor([3, 12], device=device)
    got = mt.rope_into_cache(q, k, v, cos, sin, *cache, lengths, *weights, **options)
    assert_same_bits(got, q_out)
    assert_same_bits(cache, expected)


def test_any_length_names_a_slot(device):
    x = torch.ones(len(EXTREMES), 1, 2, 2, device=device)
    cache = torch.zeros(2, len(EXTREMES), 1, 7, 2, device=device)
    mt.rope_into_cache(x, x, x, x[:, 0], 0 * x[:, 0], *cache, torch.tensor(EXTREMES, device=device))
    expected = [[float((n - 1 - slot) % 7 < 2) for slot in range(7)] for n in EXTREMES]
    assert_values(cache, torch.tensor(expected)[:, None, :, None], atol=0)


def test_a_cache_that_overlaps_another_argument_is_refused(device):
    x, memory = torch.ones(1, 1, 1, 2, device=device), torch.zeros(1, 1, 6, 2, device=device)
    keys, values, lengths = memory[:, :, :3], memory[:, :, 3:], torch.tensor([1], device=device)
    for v, other in [(x, keys), (x, memory[:, :, 2:5]), (values[:, :, 1:2], values)]:
        with pytest.raises(RuntimeError, match="must share no memory with another argument"):
            mt.rope_into_cache(x, x, v, x[0], x[0], keys, other, lengths)
    assert not memory.any()


@pytest.mark.parametrize(("capacity", "count"), [(64, 3), (65, 4)])
def test_a_step_launches_only_our_kernels_whatever_the_lengths(capacity, count, device):
    q, k, v = projections(1, 64, torch.bfloat16, device)
    keys, values = torch.zeros(2, capacity, 2, 2, 64).to(q).permute(2, 0, 3, 1, 4)
    inv_freq, sinks = torch.rand(32, device=device), torch.rand(8, device=device)[::2]
    plans = []
    for length in (1, 1000):
        lengths = torch.tensor([length], device=device).expand(2)
        starts = torch.tensor([0, 1, 0, 1], device=device)[::2]
        with all_launches() as everything, mt.record_launches() as launches:
            cos, sin = mt.rope_angles(lengths[:, None], inv_freq, out_dtype=q.dtype)
            turned = mt.rope_into_cache(q, k, v, cos, sin, keys, values, lengths)
            y = mt.decode_attention(turned, keys, values, lengths, starts, sinks=sinks)
        assert len(everything) == count and y.transpose(1, 2).is_contiguous()
        assert all(launch.aligned for launch in launches)
        plans.append(list(launches))
    assert plans[0] == plans[1]


def test_angles_are_rounded_to_float32_and_right_for_large_positions(device):
    positions = torch.tensor([[0, 1, 105_616, 3_000_001, 2**24 + 1, 2**40]])
    inv_freq = 1e6 ** -(torch.arange(64) / 64)
    angles = (positions.float()[..., None] * inv_freq).repeat(1, 1, 2).double()
    cos, sin = mt.rope_angles(*on(device, positions, inv_freq), 1.5)
    assert_values(cos, 1.5 * angles.cos(), atol=5e-7)
    assert_values(sin, 1.5 * angles.sin(), atol=5e-7)
