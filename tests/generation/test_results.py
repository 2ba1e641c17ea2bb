"""A replayed `generate` gives what transformers' own loop gives."""

import copy

import pytest
import torch
import transformers

import torch_metaltile as mt
from torch_metaltile.launches import all_launches

from ..helpers import python_calls
from ..models import VOCAB, each_family, left_padded, no_failed_trials, pair, tokens
from .helpers import (
    CACHE,
    SAMPLING,
    UNKNOWN,
    assert_generates_alike,
    assert_same_caches,
    outcome,
    seeded,
    unknown_pair,
)

pytestmark = no_failed_trials
HYBRIDS = ("qwen3_next", "qwen3_5", "qwen3_5_moe")


def any_pair(name, device):
    return unknown_pair(name, device) if name in UNKNOWN else pair(name, device)


@each_family
def test_known_architectures_past_every_window_and_capacity(device, family, small_limits):
    stock, ours = pair(family, device)
    says = "in use" if family in HYBRIDS else "in use, on our kernels alone"
    assert_generates_alike(stock, ours, 12, says, **left_padded(device), **SAMPLING)


@pytest.mark.parametrize("name", UNKNOWN)
def test_unknown_architectures_replay_their_own_ops(device, name, small_limits, recordings):
    stock, ours = unknown_pair(name, device)
    for options in {}, SAMPLING:
        assert_generates_alike(
            stock, ours, 16, "in use, with", **left_padded(device, 3, 3), **options
        )
    assert len(recordings) <= 3  # one for each capacity


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "qwen3_moe", "gpt2"])
@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampling"])
def test_a_token_takes_few_python_calls_and_our_launches(device, name, options):
    _, ours = any_pair(name, device)
    ids = tokens(device, 1, 4)

    def generate(new):
        return lambda: seeded(
            ours, new, input_ids=ids, min_new_tokens=new, eos_token_id=1, **options
        )

    generate(4)()
    assert (python_calls(generate(8)) - python_calls(generate(4))) / 4 <= 100
    if name not in UNKNOWN:
        with all_launches() as few:
            generate(3)()
        with all_launches() as more:
            generate(4)()
        added = {n for n in more if n.startswith("aten::") and more.count(n) > few.count(n)}
        # The draw, and the copy that brings the token to the host.
        assert added <= {"aten::exponential_", "aten::_to_copy"}


@pytest.mark.parametrize("rows", [9, 33])
def test_large_batches(device, rows):
    stock, ours = pair("qwen3", device)
    assert_generates_alike(stock, ours, 3, **left_padded(device, rows, 3))


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_16_bits(device, family):
    stock, ours = pair(family, device, torch.bfloat16)
    inputs = left_padded(device)
    result = ours.generate(
        **inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True
    )
    assert outcome(ours) == "in use, on our kernels alone"
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = stock.float()(result.sequences, mask, positions).logits[:, -7:-1]
    assert (torch.stack(result.logits, 1) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", ["mistral", "qwen3_5", "cohere2"])
def test_rows_end_apart_and_a_step_ahead_never_shows(device, name, either_order):
    stock, ours = any_pair(name, device)
    inputs = left_padded(device, 2) | SAMPLING
    text = seeded(stock, 8, **inputs)[0][:, 6:]
    ends = [int(text[0, 2]), int(text[1, 5])]

    class Streamer(transformers.TextStreamer):
        def __init__(self):
            self.seen = []

        def put(self, value):
            self.seen.append(value.tolist())

        def end(self):
            self.seen.append("end")

    expected, _ = assert_generates_alike(stock, ours, 20, eos_token_id=ends, **inputs)
    assert expected.sequences.shape[1] <= 12
    streamers = Streamer(), Streamer()
    for model, streamer in zip((stock, ours), streamers, strict=True):
        seeded(model, 20, eos_token_id=ends, streamer=streamer, **inputs)
    assert streamers[0].seen == streamers[1].seen
    assert_generates_alike(stock, ours, 9, eos_token_id=ends, min_new_tokens=7, **inputs)


class Counting(transformers.LogitsProcessor):
    def __init__(self):
        self.lengths = []

    def __call__(self, input_ids, scores):
        self.lengths.append(input_ids.shape[1])
        scores[:, len(self.lengths)] += 3
        return scores


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5]]},
        {"typical_p": 0.8, "renormalize_logits": True},
        {"num_return_sequences": 2, "min_length": 9, "eos_token_id": [3, 4]},
        {"do_sample": False, "guidance_scale": 1.5},
    ],
    ids=str,
)
def test_scores_with_transformers_other_processors(device, options):
    stock, ours = pair("llama", device)
    options = left_padded(device, 1) | SAMPLING | options
    expected, got = assert_generates_alike(stock, ours, 5, output_scores=True, **options)
    torch.testing.assert_close(got.scores, expected.scores, rtol=1e-4, atol=1e-4)


def test_ones_own_processor_and_criterion_are_called_as_by_transformers(device):
    stock, ours = pair("llama", device)
    inputs, results = left_padded(device) | SAMPLING, []

    def stop(input_ids, scores):
        return torch.arange(3, device=device) + 8 <= input_ids.shape[1]

    for model in stock, ours:
        own = {"logits_processor": [Counting()], "stopping_criteria": [stop], "eos_token_id": 95}
        text, draw = seeded(model, 20, **inputs, **own)
        results.append((text.tolist(), draw, own["logits_processor"][0].lengths))
    assert results[0] == results[1] and results[0][2] == [6, 7, 8, 9]
    assert outcome(ours).startswith("in use")


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "starcoder2"])
@pytest.mark.parametrize("configured", [True, False])
def test_a_cache_passed_in_is_updated_and_goes_on(device, name, configured, small_limits):
    models = any_pair(name, device)
    config = models[0].config if configured or name == "qwen3_5" else None
    first, more, results = tokens(device, 1, 3), tokens(device, 1, 7), []
    for model in models:
        cache = transformers.DynamicCache(config=config)
        text = torch.cat((seeded(model, 4, input_ids=first, **{CACHE: cache})[0], more), 1)
        kept = copy.deepcopy(cache)
        texts = [
            seeded(model, 4, input_ids=text, attention_mask=torch.ones_like(text), **{CACHE: each})[
                0
            ]
            for each in (cache, kept)
        ]
        results.append(([each.tolist() for each in texts], cache))
    assert results[0][0] == results[1][0] and outcome(models[1]).startswith("in use")
    assert_same_caches(results[1][1], results[0][1])


def test_a_returned_cache_is_the_callers_own(device):
    stock, ours = pair("qwen3", device)
    expected, got = assert_generates_alike(stock, ours, 3, input_ids=tokens(device, 1))
    seeded(ours, input_ids=tokens(device, 1))
    assert_same_caches(got[CACHE], expected[CACHE])


def test_later_calls_reuse_the_recording_and_nothing_else(device, small_limits, recordings):
    stock, ours = pair("qwen3", device)
    for length, new in (9, 4), (3, 12), (20, 6), (3, 4):
        assert_generates_alike(stock, ours, new, input_ids=tokens(device, 1, length))
    assert len(recordings) == 1


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_nan_in_one_call_does_not_reach_the_next(device, name):
    stock, ours = any_pair(name, device)
    ids = tokens(device, 1, 3)
    assert_generates_alike(stock, ours, 2, input_ids=ids)
    seeded(ours, 3, inputs_embeds=torch.full((1, 8, 64), torch.nan).to(device))
    assert_generates_alike(stock, ours, 2, input_ids=ids)


def test_embeddings_as_the_prompt(device, small_limits):
    stock, ours = pair("mistral", device)
    inputs = {"inputs_embeds": torch.randn(2, 12, 64).to(device)}
    inputs["attention_mask"] = left_padded(device, 2, 12)["attention_mask"]
    assert_generates_alike(stock, ours, 4, **inputs)


def test_a_long_prompt_goes_in_pieces_and_a_large_limit_costs_nothing(device, small_limits):
    stock, ours = pair("mistral", device)
    inputs = left_padded(device, 2, 23)
    assert_generates_alike(stock, ours, 2, **inputs)
    with mt.record_launches() as launches:
        text, _ = seeded(ours, 10**9, eos_token_id=list(range(VOCAB)), **inputs)
    assert text.shape == (2, 24)
    assert sum(launch.kernel.startswith("embedding") for launch in launches) <= 1
    assert sum(launch.kernel.startswith("rope_") for launch in launches) >= 5 * 2


def test_the_pipeline_with_stop_strings_and_a_streamer(capsys):
    from ..models import SMOLLM2

    generator = transformers.pipeline("text-generation", SMOLLM2, device="cpu", dtype=torch.float32)
    streamer = transformers.TextStreamer(generator.tokenizer)

    def complete():
        text = generator(
            "One, two, three,",
            do_sample=False,
            max_new_tokens=20,
            stop_strings=["six"],
            tokenizer=generator.tokenizer,
            streamer=streamer,
        )
        return text, capsys.readouterr().out

    expected = complete()
    mt.patch(generator.model)
    assert complete() == expected and expected[0][0]["generated_text"].endswith("six")
    assert outcome(generator.model) == "in use, on our kernels alone"
