"""What a recording froze is checked in every call, and what cannot be frozen is not recorded."""

import functools
import gc
import sys
import threading
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import torch_metaltile as mt

from ..models import COMMON, left_padded, no_failed_trials, pair, tokens, train_step
from .helpers import CACHE, SAMPLING, assert_generates_alike, outcome, seeded, unknown_pair

pytestmark = no_failed_trials
FACTOR = 1.0


class Scaled(nn.Module):
    offset = 0.0

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * FACTOR + self.offset


def latest_step(model):
    return vars(model)["_metaltile"].kept["recordings"]._idle[0][1]


def last(model):
    return model.model.layers[-1]


def replace_data(model):
    last(model).mlp.up_proj.weight.data = last(model).mlp.up_proj.weight.data.flip(0)


CHANGES = {
    "weight in place": lambda m: last(m).mlp.up_proj.weight.data.mul_(-2),
    "weight's data": replace_data,
    "parameter": lambda m: setattr(m.lm_head, "weight", nn.Parameter(m.lm_head.weight.flip(0))),
    "buffer": lambda m: setattr(m.model.rotary_emb, "inv_freq", m.model.rotary_emb.inv_freq / 9),
    "attribute": lambda m: setattr(last(m).self_attn, "scaling", 2.0),
    "module": lambda m: setattr(last(m).mlp, "act_fn", nn.Tanh()),
    "config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "dtype": lambda m: m.half().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(device, change):
    stock, ours = pair("qwen3", device)
    ids = tokens(device, 1)
    before, _ = assert_generates_alike(stock, ours, 3, input_ids=ids)
    for model in stock, ours:
        CHANGES[change](model)
    after, _ = assert_generates_alike(stock, ours, 3, input_ids=ids)
    assert not torch.equal(before.logits[-1], after.logits[-1])


def test_globals_and_class_attributes_of_ones_own_module_are_noticed(device, monkeypatch):
    stock, ours = pair("llama", device)
    ids = tokens(device, 1)
    for model in stock, ours:
        last(model).mlp = Scaled(last(model).mlp)
    for holder, name in (Scaled, "offset"), (sys.modules[__name__], "FACTOR"), (Scaled, "unused"):
        assert_generates_alike(stock, ours, 3, input_ids=ids)
        monkeypatch.setattr(holder, name, 3.0, raising=False)


def test_functions_that_a_module_holds_are_watched(device):
    stock, ours = pair("llama", device)
    ids, factor = tokens(device, 1), [1.0]
    functions = [lambda x: x * factor[0], *(functools.partial(torch.mul, other=i) for i in (2, 5))]
    for model in stock, ours:
        last(model).mlp = Scaled(functions[0])
        last(model).mlp.register_buffer("unused", torch.eye(2).to_sparse())
    for function in functions[:1] + functions:
        last(stock).mlp.inner = last(ours).mlp.inner = function
        assert_generates_alike(stock, ours, 3, input_ids=ids)
        factor[0] += 2


class ByKeyLength(transformers.models.gpt2.modeling_gpt2.GPT2Attention):
    """Right on a cache with room for 8 tokens, and on no larger one."""

    def forward(self, hidden_states, **kwargs):
        y, weights = super().forward(hidden_states, **kwargs)
        room = kwargs[CACHE].layers[self.layer_idx].keys.shape[2]
        return y * max(room, 8) / 8, weights


def test_each_capacity_is_tried_and_a_failure_finishes_on_the_stock_cache(device, small_limits):
    stock, ours = unknown_pair("gpt2", device)
    for model in stock, ours:
        model.transformer.h[0].attn.__class__ = ByKeyLength
    assert_generates_alike(stock, ours, 9, "in use for part", **left_padded(device, 2, 4))


def test_a_window_that_only_the_model_knows_is_refused():
    config = transformers.GPTNeoConfig(
        **COMMON, num_heads=4, attention_types=[[["global", "local"], 1]], num_layers=2
    )
    model = transformers.GPTNeoForCausalLM(config).eval()
    mt.patch(model)
    seeded(model, 3, input_ids=tokens())
    assert outcome(model).startswith("NOT in use: it has a window")


def test_no_step_runs_ahead_past_the_last_position(device, either_order):
    stock, ours = unknown_pair("gpt2", device)
    for model in stock, ours:
        model.config.n_positions = 7
        model.transformer.wpe.weight.data = model.transformer.wpe.weight.data[:7]
    ids = tokens(device, 1, 5)
    assert_generates_alike(
        stock,
        ours,
        9,
        input_ids=ids,
        min_new_tokens=2,
        eos_token_id=list(range(3, 96)),
        suppress_tokens=[0, 1],
        sequence_bias=[[[2], -50.0]],
    )


def test_ones_own_criterion_sees_the_cache_grow(device):
    models, ids, results = pair("mistral", device), tokens(device, 1), []
    for model in models:
        cache = transformers.DynamicCache(config=model.config)

        def stop(input_ids, scores, cache=cache):
            return torch.tensor([cache.get_seq_length() >= 10], device=device)

        results.append(
            seeded(model, 9, input_ids=ids, stopping_criteria=[stop], **{CACHE: cache})[0]
        )
    assert torch.equal(*results) and results[0].shape[1] == 11
    assert outcome(models[1]) == "in use, on our kernels alone"


def test_a_change_by_a_callback_holds_from_the_next_step(device):
    models, ids, results = pair("llama", device), tokens(device, 1), []
    for model in models:

        def steer(input_ids, scores, model=model):
            if input_ids.shape[1] == 9:
                last(model).mlp.register_forward_hook(lambda module, args, y: -y)
            return scores

        results.append(seeded(model, 8, input_ids=ids, logits_processor=[steer])[0].tolist())
    assert results[0] == results[1] and outcome(models[1]).startswith("in use")


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def test_unmerged_lora_replays_with_our_base_products(device, recordings):
    stock, ours = (with_lora(model).eval() for model in pair("qwen3", device))
    ids = tokens(device, 1)
    for _ in range(2):
        assert_generates_alike(stock, ours, 3, input_ids=ids)
        with stock.disable_adapter(), ours.disable_adapter():
            assert_generates_alike(stock, ours, 3, "in use, on our kernels alone", input_ids=ids)
    assert len(recordings) == 2
    for model in stock, ours:
        last(model.base_model.model).mlp.up_proj.set_scale("default", 3.0)
    assert_generates_alike(stock, ours, 3, input_ids=ids)
    step = latest_step(ours.base_model.model)
    assert not {"aten::mm", "aten::addmm", "aten::linear"} & set(step.other_ops())


def test_dropout_in_training_mode_draws_what_the_stock_model_draws(device):
    stock, ours = (with_lora(m, lora_dropout=0.3).train() for m in pair("llama", device))
    for _ in range(2):
        assert_generates_alike(stock, ours, 4, input_ids=tokens(device, 1), **SAMPLING)


def test_autocast_and_inference_mode_come_and_go(device):
    stock, ours = pair("llama", device)
    ids = tokens(device, 1)
    with torch.inference_mode():
        assert_generates_alike(stock, ours, 3, input_ids=ids, **SAMPLING)
    with torch.autocast(device, torch.bfloat16):
        logits = [
            m.generate(
                ids, max_new_tokens=2, return_dict_in_generate=True, output_logits=True
            ).logits
            for m in (stock, ours)
        ]
    assert outcome(ours).startswith("in use") and torch.equal(
        logits[1][1].bfloat16().float(), logits[1][1]
    )
    assert_generates_alike(stock, ours, 3, input_ids=ids, **SAMPLING)


def test_hooks_that_transformers_leaves_behind_are_no_reason_to_stop(device):
    stock, ours = pair("llama", device)
    for model in stock, ours:
        model.enable_input_require_grads()
        train_step(model, tokens(device), output_hidden_states=True)
    assert_generates_alike(stock, ours, 3, input_ids=tokens(device, 1))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class CounterOnDevice(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), device=device))

    def forward(self, x):
        return x * self.calls.add_(1)


def test_a_state_of_ones_own_module_advances_once_a_step(device, either_order):
    stock, ours = pair("llama", device)
    for model in stock, ours:
        last(model).mlp = CounterOnDevice(device)
    ids = tokens(device, 1)
    assert_generates_alike(stock, ours, 4, input_ids=ids)
    assert_generates_alike(stock, ours, 9, input_ids=ids, eos_token_id=list(range(48)))
    assert last(ours).mlp.calls == last(stock).mlp.calls


class Reader(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


def own_forward(model):
    last(model).mlp.forward = lambda x: x


REFUSED = {
    "has a hook": lambda m: last(m).mlp.register_forward_hook(lambda module, args, y: -y),
    "has its own forward": own_forward,
    "changes an attribute": lambda m: setattr(last(m), "mlp", Counter()),
    "reads the device from the host": lambda m: setattr(last(m), "mlp", Reader()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_that_cannot_be_recorded_runs_the_stock_loop(device, reason, recordings):
    stock, ours = pair("llama", device)
    inputs = left_padded(device) | SAMPLING
    assert_generates_alike(stock, ours, 2, **inputs)
    for model in stock, ours:
        REFUSED[reason](model)
    for _ in range(2):
        assert_generates_alike(stock, ours, 3, "NOT in use", **inputs)
    assert reason in outcome(ours)
    # A refusal is remembered while the model stays as it is.
    assert len(recordings) <= 2 + (reason == "changes an attribute")


def test_dynamic_rope_is_noticed(device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, ours = pair("llama", device, rope_parameters=rope, max_position_embeddings=8)
    assert_generates_alike(stock, ours, 8, "NOT in use", input_ids=tokens(device, 1, 4))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted decoding"),
        ({"use_cache": False}, "without a cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({"output_hidden_states": True, "return_dict_in_generate": False}, "output_hidden_states"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1]])}, "not on the left"),
    ],
)
def test_calls_for_the_stock_loop_say_why(options, reason):
    stock, ours = pair("llama")
    ids = tokens("cpu", 1)
    assert torch.equal(*(seeded(m, 4, input_ids=ids, **options)[0] for m in (stock, ours)))
    assert outcome(ours).startswith("NOT in use") and reason in outcome(ours)


def test_recordings_keep_nothing_alive(device, monkeypatch):
    monkeypatch.setattr("torch_metaltile.generation.step._MOST_IDLE_BYTES", 1000)
    _, ours = pair("llama", device)
    ids = tokens(device, 1)

    def storage():
        seeded(ours, 4, input_ids=ids)
        assert outcome(ours).startswith("in use")
        return weakref.ref(last(ours).mlp.up_proj.weight.untyped_storage())

    old = storage()
    replace_data(ours)
    assert old() is None
    storage()
    step = weakref.ref(latest_step(ours))
    assert not any(t.numel() for t in step().cache.tensors())
    mt.unpatch(ours)
    assert step() is None
    report = mt.patch(ours)
    old, step = storage(), weakref.ref(latest_step(ours))
    ours = None
    gc.collect()
    assert old() is None and step() is None and "in use" in str(report)


@pytest.mark.parametrize("known", [True, False])
def test_two_threads_generate_from_one_model(device, known):
    stock, ours = pair("qwen3", device) if known else unknown_pair("gpt2", device)
    prompts = [tokens(device, 1, 3), tokens(device, 1, 5)]
    results, start = [[], []], threading.Barrier(2)

    def work(i):
        start.wait()
        for _ in range(2):
            results[i].append(ours.generate(prompts[i], max_new_tokens=6).tolist())

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[stock.generate(ids, max_new_tokens=6).tolist()] * 2 for ids in prompts]
    assert all(line.startswith("in use") for line in vars(ours)["_metaltile"].ledger.generations)


def test_an_interrupt_leaves_the_model_and_the_cache_usable(device, recordings):
    stock, ours = pair("mistral", device)
    ids, cache = tokens(device, 1), transformers.DynamicCache(config=ours.config)

    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 10:
            raise KeyboardInterrupt
        return torch.zeros(1, dtype=torch.bool, device=device)

    with pytest.raises(KeyboardInterrupt):
        seeded(ours, 9, input_ids=ids, stopping_criteria=[interrupt], **{CACHE: cache})
    expected, _ = assert_generates_alike(stock, ours, 6, input_ids=ids)
    text = expected.sequences[:, :10]
    resumed, _ = seeded(
        ours, 3, input_ids=text, attention_mask=torch.ones_like(text), **{CACHE: cache}
    )
    assert torch.equal(resumed, expected.sequences)
