"""The filters and the draw, against transformers' processors and `torch.multinomial`."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from transformers.generation import logits_process as stock

import torch_metaltile as mt
from torch_metaltile.launches import all_launches
from torch_metaltile.ops.sample import append_token

from ..helpers import FLOATS, assert_same_bits, assert_values

INF, NAN = torch.inf, torch.nan
USUAL = {"penalty": 1.1, "temperature": 0.7, "top_k": 50, "top_p": 0.9}


def stock_scores(logits, history=None, banned=None, **options):
    steps = {
        "penalty": stock.RepetitionPenaltyLogitsProcessor,
        "banned": lambda ids: stock.MinLengthLogitsProcessor(1 << 30, ids),
        "temperature": stock.TemperatureLogitsWarper,
        "top_k": stock.TopKLogitsWarper,
        "top_p": stock.TopPLogitsWarper,
        "min_p": stock.MinPLogitsWarper,
    }
    options |= {} if banned is None else {"banned": banned}
    processors = [step(options[name]) for name, step in steps.items() if name in options]
    # Top-p's sort leaves the order of equal scores open, and ours is the stable one.
    with mock.patch("torch.sort", partial(torch.sort, stable=True)):
        return stock.LogitsProcessorList(processors)(history, logits.float())


def probabilities(logits, device, **options):
    return mt.filter_logits(logits.to(device), **options).cpu().softmax(1)


def noise_for(logits):
    return torch.empty(logits.shape, device=logits.device).exponential_()


@pytest.mark.parametrize("batch", [1, 8])
def test_top_k_keeps_ties(batch, device):
    logits = torch.tensor([[2.0, 1, 1, 0]] * batch)
    assert_values(probabilities(logits, device, top_k=2), [0.576, 0.212, 0.212, 0], 1e-3)


def test_the_largest_survives_any_top_p(device):
    logits = torch.randn(3, 4096).bfloat16()
    logits[:, 77] = 5
    logits = logits.to(device)
    assert mt.sample(logits, noise_for(logits), top_p=1e-4).tolist() == [77] * 3


def test_top_p_follows_top_k(device):
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
    assert_values(probabilities(logits, device, top_k=2, top_p=0.5), [1, 0, 0, 0])


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1.0, [0.667, 0.333, 0]), (2.0, [0.473, 0.334, 0.193])]
)
def test_min_p_follows_the_temperature(temperature, expected, device):
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log()
    assert_values(probabilities(logits, device, min_p=0.3, temperature=temperature), expected, 1e-3)


def test_draws_vary_and_a_seed_repeats_multinomials(device):
    logits = torch.zeros(1, 1000, device=device)
    torch.manual_seed(5)
    ours = [mt.sample(logits, noise_for(logits)).item() for _ in range(64)]
    torch.manual_seed(5)
    assert ours == [torch.multinomial(logits.softmax(1), 1).item() for _ in range(64)]
    assert len(set(ours)) > 50


def check_against_stock(logits, options, device):
    history = torch.cat(
        [logits.topk(3).indices, torch.randint(logits.shape[1], (len(logits), 9))], 1
    )
    seen = torch.zeros(logits.shape, dtype=torch.bool).scatter(1, history, True)
    banned = torch.tensor([history[0, 1], -1, logits.shape[1], (1 << 32) + history[0, 0]])
    expected = stock_scores(logits, history, banned, **options)
    logits, seen, banned = (t.to(device) for t in (logits, seen, banned))
    got = mt.filter_logits(logits, seen, banned, **options).cpu()
    torch.testing.assert_close(got, expected, atol=0, rtol=5e-7, msg=lambda m: f"{options}: {m}")
    assert mt.sample(logits, None, seen, banned, **options).tolist() == expected.argmax(1).tolist()
    torch.manual_seed(1)
    tokens = mt.sample(logits, noise_for(logits), seen, banned, **options)
    torch.manual_seed(1)
    assert tokens.tolist() == torch.multinomial(expected.softmax(1).to(device), 1)[:, 0].tolist()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 151936), USUAL),
        ((2, 49152), {"top_p": 0.8, "min_p": 0.001}),
        ((1, 50257), {"top_k": 400, "temperature": 1.5}),
    ],
)
def test_real_vocabularies_match_transformers(shape, options, device):
    check_against_stock((3 * torch.randn(shape)).bfloat16(), options, device)


@pytest.mark.parametrize("seed", range(24))
def test_any_options_match_transformers(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    logits = torch.randn(rng.choice([1, 3]), rng.choice([5, 300, 2049, 3000]))
    logits = rng.choice([logits * 4, logits / 50, logits.round(), logits - 1000])
    options = {
        "penalty": rng.uniform(0.5, 2),
        "temperature": rng.choice([0.01, 0.6, 3.0]),
        "top_k": rng.choice([1, 2, 7, 100, 5000]),
        "top_p": rng.random(),
        "min_p": rng.random() ** 4,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.6}
    check_against_stock(logits.to(rng.choice(FLOATS)), options, device)


@pytest.mark.parametrize(("top_p", "kept"), [(0.0, 1), (0.25, 1024), (0.5001, 2049)])
def test_top_p_removes_equal_scores_from_the_lowest_id(top_p, kept, device):
    logits = torch.ones(1, 4096, device=device)
    scores = mt.filter_logits(logits, top_p=top_p)
    assert scores[0].tolist() == [-INF] * (4096 - kept) + [1] * kept
    assert mt.sample(logits, top_p=top_p).item() == 4096 - kept


def odd_rows():
    logits = torch.randn(7, 700)
    logits[1, [300, 650]] = NAN
    logits[1:3, [5, 400]] = INF
    logits[3:5] = -INF
    logits[4, [299, 699]] = torch.tensor([-3e38, 3e38])
    logits[5, 100:] = torch.finfo(torch.float32).min
    logits[6, [270, 271, 600]] = 9
    return logits


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}])
def test_nan_and_infinities_are_as_in_transformers(options, device):
    logits = odd_rows()
    expected = stock_scores(logits, **options)
    assert_same_bits(mt.filter_logits(logits.to(device), **options), expected)
    assert mt.sample(logits.to(device), **options).tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize("row", [1, 2, 3], ids=["nan", "inf", "nothing left"])
@pytest.mark.parametrize("options", [{}, USUAL])
def test_a_row_without_a_softmax_raises(row, options, device):
    logits = odd_rows()[[0, row, row]].to(device)
    with pytest.raises(RuntimeError, match=r"^sample: .*NaN.* in row 1"):
        tokens = mt.sample(logits, noise_for(logits), **options)
        assert tokens[1:].tolist() == [0, 0]
        mt.neg(logits)  # a GPU reports at a launch after it has finished


def test_a_removed_token_loses_even_with_a_draw_of_zero(device):
    logits, noise = torch.tensor([[0.0, 3, 2], [0, 1, 1]], device=device).split(1)
    assert mt.sample(logits, noise, top_k=2).item() == 1


def test_the_last_position_is_read_in_place(device):
    logits = torch.randn(3, 2, 600, device=device)[:, -1]
    seen, noise = torch.ones(3, 700, dtype=torch.bool, device=device)[:, :600], noise_for(logits)
    with all_launches() as greedy:
        tokens = mt.sample(logits)
    with all_launches() as drawn:
        mt.sample(logits, noise, seen, **USUAL)
    assert torch.equal(tokens, logits.argmax(1))
    assert (len(greedy), len(drawn)) == (2, 4)
    assert not any(name.startswith("aten::") for name in greedy + drawn)


def step_state(device):
    ids, counters = torch.zeros(4, 2, dtype=torch.int64), torch.arange(8).view(2, 4)
    state = torch.tensor([1, 2, 3, 9]), ids, counters, torch.tensor([1, 1, 0, 1])
    chosen, ids, counters, unfinished = (t.to(device) for t in state)
    return chosen, ids[:, 1], counters, unfinished, torch.zeros(4, 5, device=device).bool()


@pytest.mark.parametrize(
    ("ends", "tokens", "going_on"),
    [
        (None, [1, 2, 3, 9], [1, 1, 0, 1]),
        ([], [1, 2, -1, 9], [1, 1, 0, 1]),
        ([7, 2], [1, 2, -1, 9], [1, 0, 0, 1]),
    ],
)
def test_append_token(ends, tokens, going_on, device):
    _, ids, counters, unfinished, seen = state = step_state(device)
    ends = None if ends is None else torch.tensor(ends, dtype=torch.int64, device=device)
    with all_launches() as launches:
        result = append_token(*state, ends, -1)
    assert len(launches) == 1
    assert result.tolist() == [ids.tolist(), unfinished.tolist()] == [tokens, going_on]
    assert counters.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert seen.nonzero().tolist() == [[b, t] for b, t in enumerate(tokens) if 0 <= t < 5]


def test_append_token_declares_what_it_writes():
    *state, seen = step_state("cpu")
    for optional in [(None, None), (seen, torch.tensor([2]))]:
        torch.library.opcheck(torch.ops.metaltile.append_token.default, (*state, *optional, 0))


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, torch.Tensor.int, "chosen must be int64"),
        (1, lambda t: t[:3], "ids must have shape"),
        (2, lambda t: t.t().contiguous().t(), "must be contiguous"),
        (3, lambda t: t[:1].expand(4), "must not be expanded"),
        (4, lambda t: t[:2], "seen must have shape"),
    ],
)
def test_append_token_refuses_bad_state(position, change, message):
    state = list(step_state("cpu"))
    state[position] = change(state[position])
    with pytest.raises(RuntimeError, match=f"^append_token: .*{message}"):
        append_token(*state, None, 0)
