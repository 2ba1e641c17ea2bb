"""Models with linear attention run on the gated delta rule's kernels, and agree with stock."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import torch_metaltile as mt
from benchmarks.models.generating import decode_step
from torch_metaltile.patching.run import delta

from ..models import (
    assert_close,
    assert_same_gradients,
    compiled,
    greedy,
    left_padded,
    no_failed_trials,
    ours_in,
    pair,
    report_on,
    tokens,
    train_step,
)

pytestmark = no_failed_trials
each_layout = pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
LENGTHS = [3, 5, 1, 4]


def cache_for(model):
    name = "cache" if "cache" in model.forward.__signature__.parameters else "past_key_values"
    return {name: transformers.DynamicCache(config=model.config)}


@each_layout
def test_a_step_replays_on_our_kernels_alone(family, device):
    stock, ours = pair(family, device)
    inputs = left_padded(device)
    assert greedy(ours, 6, **inputs) == greedy(stock, 6, **inputs)
    assert "in use, on our kernels alone" in report_on(ours)


def test_launches_a_layer(device):
    _, ours = pair("qwen3_5", device, torch.bfloat16)
    # In a forward call of one's own, the cache also counts its tokens.
    launches = [n for n in decode_step(ours, tokens(device, 1))[1] if n != "aten::add_.Tensor"]
    assert len(launches) == 7, launches


@each_layout
@torch.no_grad()
def test_a_continued_prompt_is_as_one_call(family, device):
    stock, ours = pair(family, device)
    ids, cache = tokens(device, 2, 131), cache_for(ours)
    logits = [ours(piece, **cache).logits for piece in ids.split([2, 61, 2, 1, 65], 1)]
    expected = stock(ids, use_cache=True)
    assert_close(torch.cat(logits, 1), expected.logits)
    got, theirs = (c.layers[0] for c in (*cache.values(), expected[1]))
    assert_close(got.conv_states[0], theirs.conv_states[0])
    assert_close(got.recurrent_states[0], theirs.recurrent_states[0])


def test_a_cache_from_generate_goes_on_in_the_stock_model(device):
    stock, ours = pair("qwen3_5", device)
    ids, cache = tokens(device), cache_for(ours)
    text = ours.generate(ids, max_new_tokens=4, **cache)
    [layer, attention] = next(iter(cache.values())).layers
    assert getattr(layer, "cumulative_length_linear", 10) == attention.get_seq_length() == 10
    assert greedy(stock, 3, input_ids=text, **cache) == greedy(stock, 7, input_ids=ids)


@each_layout
def test_left_padding_stays_out_of_the_state(family, device):
    _, ours = pair(family, device)
    ids, mask = tokens(device, 1, 8), (torch.arange(8) >= 3).long()[None].to(device)
    logits = ours.train()(ids, attention_mask=mask).logits[:, 3:]
    assert_close(logits, ours(ids[:, 3:]).logits)
    logits.sum().backward()
    assert all(p.grad.isfinite().all() for p in ours.parameters())


def marks_of(kind, device):
    lengths = torch.tensor(LENGTHS)
    marks = {
        "position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None],
        "cu_seq_lens_q": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
        "seq_idx": torch.arange(len(LENGTHS)).repeat_interleave(lengths)[None].int(),
    }
    return {name: mark.to(device) for name, mark in marks.items() if kind in (name, "all")}


@each_layout
@pytest.mark.parametrize("kind", ["position_ids", "cu_seq_lens_q", "seq_idx", "all"])
def test_packed_rows_are_as_their_sequences_run_apart(family, kind, device):
    stock, ours = pair(family, device)
    ids = tokens(device, 1, sum(LENGTHS))
    got = ours.train()(ids, **marks_of(kind, device)).logits
    expected = torch.cat([stock.train()(part).logits for part in ids.split(LENGTHS, 1)], 1)
    assert_close(got, expected)
    for logits in got, expected:
        logits.square().sum().backward()
    assert_same_gradients(ours, stock)


def test_several_packed_rows_eager_and_compiled():
    stock, ours = pair("qwen3_5")
    ids, positions = tokens(length=5), torch.tensor([[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]])
    apart = [stock(part).logits for part in ids.view(1, -1).split([2, 3, 4, 1], 1)]
    graphs, ours.config.use_cache = [], False  # as the Trainer sets it
    for model in ours, compiled(ours, graphs):
        got = model(ids, position_ids=positions).logits
        assert_close(got, torch.cat(apart, 1).view_as(got))
    assert "gated_delta_rule" in graphs[0]


def test_packed_rows_that_cannot_be_kept_apart_raise():
    _, ours = pair("qwen3_5")
    given = {"input_ids": tokens(batch=1, length=4), "position_ids": torch.tensor([[0, 1, 0, 1]])}
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="hook on all modules"):
        ours(**given)
    with pytest.raises(ValueError, match=r"seq_idx must have the shape \(1, 4\)"):
        ours(**given, seq_idx=torch.zeros(1, 3))
    with pytest.raises(RuntimeError, match="need use_cache=False"):
        torch.compile(ours, backend="eager")(**given)


def test_the_trial_does_not_hang_on_the_rounding_of_a_few_sums():
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "hidden_size": 128}
    _, ours = pair("qwen3_5", dtype=torch.bfloat16, linear_num_value_heads=2, **sizes)
    assert "delta" in ours_in(lambda: train_step(ours, tokens()))


def test_a_gap_in_the_positions_is_within_one_sequence_where_it_is_for_stock():
    stock, ours = pair("qwen3_5")
    ids, positions = tokens(batch=1, length=5), torch.tensor([[0, 1, 10, 11, 12]])
    got, expected = (model(ids, position_ids=positions) for model in (ours, stock))
    assert got.keys() == expected.keys()
    assert_close(got.logits, expected.logits)


def test_many_short_sequences_share_their_states(monkeypatch):
    stock, ours = pair("qwen3_5")
    ids, runs = tokens(batch=1, length=300), []

    def noting(*given, cu_seqlens):
        runs.append(cu_seqlens)
        return mt.gated_delta_rule(*given, cu_seqlens=cu_seqlens)

    monkeypatch.setattr(delta, "gated_delta_rule", noting)
    got = ours(ids, position_ids=torch.arange(3).repeat(100)[None]).logits
    assert_close(got.view(100, 3, -1), stock(ids.view(100, 3)).logits)
    assert runs[-1].tolist() == [0, 129, 258, 300]


def test_packed_rows_are_refused_where_they_would_leak():
    _, ours = pair("qwen3_5")
    ids = tokens(length=4)
    with pytest.raises(ValueError, match="by way of each row's end"):
        ours(ids, cu_seq_lens_q=torch.tensor([0, 3, 8]))
    ours.model.layers[0].linear_attn.conv1d.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="need the fused linear attention"):
        ours(ids, cu_seq_lens_q=torch.tensor([0, 3, 4, 8]))


def test_packed_rows_with_a_cache_or_padding_are_refused():
    _, ours = pair("qwen3_5")
    ids, marks = tokens(batch=1, length=sum(LENGTHS)), marks_of("cu_seq_lens_q", "cpu")
    with pytest.raises(ValueError, match="cannot go on from a cache"):
        ours(ids, **marks, **cache_for(ours))
    with pytest.raises(ValueError, match="take no attention_mask"):
        ours(ids, **marks, attention_mask=(torch.arange(ids.shape[1]) > 0).long()[None])


@each_layout
def test_lora_with_checkpointing_and_then_decoding(family, device):
    import peft

    models = []
    for model in pair(family, device):
        torch.manual_seed(1)
        names = r".*linear_attn\.(in|out)_proj.*"
        config = peft.LoraConfig(target_modules=names, init_lora_weights=False)
        model.gradient_checkpointing_enable()
        models.append(peft.get_peft_model(model, config))
    (stock, ours), ids = models, tokens(device)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)
    assert "delta_across" in ours_in(lambda: train_step(ours, ids))
    assert greedy(ours.eval(), input_ids=ids) == greedy(stock.eval(), input_ids=ids)
    assert "delta_step" in ours_in(lambda: greedy(ours, input_ids=ids))


def test_beam_search_reorders_the_states(device):
    stock, ours = pair("qwen3_5", device)
    inputs = left_padded(device) | {"num_beams": 2}
    assert greedy(ours, **inputs) == greedy(stock, **inputs)


@each_layout
def test_a_quantised_hybrid_replays_on_our_kernels_alone(family, device):
    _, ours = pair(family, device, intermediate_size=96, linear_value_head_dim=16)
    mt.quantize(ours, group_size=32)
    ids = tokens(device)
    text = ours.generate(ids, max_new_tokens=4)
    assert "in use, on our kernels alone" in report_on(ours)
    assert ours(text).logits[:, 6:-1].argmax(-1).tolist() == text[:, 7:].tolist()
