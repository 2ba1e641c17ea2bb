"""A patched model computes what the stock one does, in fewer launches."""

import pytest
import torch

import torch_metaltile as mt
from benchmarks.models.generating import decode_step
from torch_metaltile.tuning import choices

from ..models import (
    assert_close,
    assert_same_gradients,
    build,
    each_family,
    greedy,
    left_padded,
    no_failed_trials,
    ours_in,
    pair,
    tokens,
    train_step,
)

pytestmark = no_failed_trials


@each_family
def test_logits_and_gradients_match(family, device):
    stock, ours = pair(family, device)
    ids = tokens(device)
    with torch.no_grad():
        assert_close(ours(ids).logits, stock(ids).logits)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)


@each_family
def test_every_fusion_of_a_family_is_used(family, device):
    _, ours = pair(family, device, torch.bfloat16)
    greedy(ours, 2, **left_padded(device))
    train_step(ours, tokens(device))
    report = mt.patch(ours)
    rows = report.rows()
    assert all(verdict.used for row in rows for verdict in row.verdicts.values())
    assert not any(row.refusals for row in rows) and not report.left
    unused = {row.fuses for row in rows} - {row.fuses for row in rows if row.verdicts}
    # The other loss ran, and no row was packed.
    assert unused - {"packed rows, kept apart"} == {"loss of the logits"}


@each_family
def test_decoding_matches_on_a_left_padded_batch(family, device):
    stock, ours = pair(family, device)
    inputs = left_padded(device)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, expected = ours.generate(**inputs, **options), stock.generate(**inputs, **options)
    assert got.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@each_family
@torch.no_grad()
def test_a_16_bit_prompt_on_the_cpu_goes_through_our_linear_ops(family):
    stock, ours = pair(family, dtype=torch.float16)
    inputs = left_padded("cpu", length=17)  # more tokens in all than our own kernels take
    real = inputs["attention_mask"].bool()
    assert_close(ours(**inputs).logits[real], stock(**inputs).logits[real], 6 * 2.0**-10)
    launched = ours_in(lambda: ours(**inputs))
    assert "aten::linear" in launched and "moe_gate_up" not in launched
    assert "aten::linear" not in ours_in(lambda: ours.train()(**inputs))


@pytest.mark.parametrize("seed", range(5))
@torch.no_grad()
def test_no_router_of_a_16_bit_model_is_near_a_tie(seed):
    torch.manual_seed(seed)
    output = build("qwen3_next", dtype=torch.bfloat16)(tokens(length=30), output_router_logits=True)
    ranked = torch.cat(output.router_logits).float().sort().values
    assert ranked.diff().min() > 0.05


@torch.no_grad()
def test_a_prompt_keeps_the_rounding_of_its_norms():
    stock, ours = pair("llama", dtype=torch.bfloat16)
    ids = tokens(length=20)
    got, expected = (model(ids).past_key_values.layers[0].values for model in (ours, stock))
    assert (got == expected).float().mean() > 0.98


@torch.no_grad()
@pytest.mark.parametrize("length", [2, 20])
def test_a_sparse_weight_stays_with_its_module(length):
    stock, ours = pair("llama", dtype=torch.bfloat16)
    up = ours.model.layers[-1].mlp.up_proj
    up.weight = torch.nn.Parameter(up.weight.to_sparse())
    ids = tokens(length=length)
    assert_close(ours(ids).logits, stock(ids).logits, 6 * 2.0**-7)


def test_a_patched_model_exports():
    stock, ours = pair("llama")
    ids, options = tokens(), {"use_cache": False}
    exported = torch.export.export(ours, (ids,), options).module()
    assert_close(exported(ids, **options).logits, stock(ids).logits)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_greedy_text_is_the_same_for_batches_of_1_to_9(family, device):
    stock, ours = pair(family, device)
    for batch in range(1, 10):
        inputs = left_padded(device, batch)
        assert greedy(ours, 3, **inputs) == greedy(stock, 3, **inputs)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_static_cache(family, device):
    stock, ours = pair(family, device)
    inputs = left_padded(device) | {"cache_implementation": "static", "disable_compile": True}
    assert greedy(ours, **inputs) == greedy(stock, **inputs)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_act": "gelu", "tie_word_embeddings": True}),
        ("llama", {"hidden_act": "relu"}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("gemma3", {"final_logit_softcapping": 2.0}),
    ],
)
def test_options_of_a_config(family, changes, device):
    stock, ours = pair(family, device, **changes)
    ids = tokens(device, 1, 5)
    with torch.no_grad():
        assert_close(ours(ids).logits, stock(ids).logits)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize(
    ("family", "most"), [("llama", 8), ("qwen3", 8), ("gemma3", 12), ("qwen3_moe", 10)]
)
def test_launches_a_layer(family, most, device):
    _, ours = pair(family, device, torch.bfloat16)
    _, launches = decode_step(ours, tokens(device, 1), -1)
    assert 0 < len(launches) <= most, launches


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gemma3"])
def test_autocast(family, device):
    stock, ours = pair(family, device, rounded=True)
    ids = tokens(device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = (model(ids, labels=ids) for model in (ours, stock))
        got.loss.backward()
        withheld = ours.train()(ids, labels=ids).loss
        with torch.no_grad():
            assert ours(ids[:, :1]).logits.dtype == torch.bfloat16
    assert got.logits.dtype == expected.logits.dtype
    assert_close(got.loss, expected.loss, 2**-7)
    assert_close(withheld, expected.loss, 2**-7)
    assert all(p.grad.dtype == torch.float32 for p in ours.parameters())


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_norm_keeps_its_family_s_rounding_and_result_type(family, device):
    stock, ours = pair(family, device)
    x = torch.randn(64, 64).to(device, torch.bfloat16)
    for dtype in (torch.float32, torch.bfloat16):
        got, expected = (model.model.norm.to(dtype)(x) for model in (ours, stock))
        assert got.dtype == expected.dtype
        assert (got == expected).float().mean() > 0.999


def test_torch_s_own_norm_in_any_model(device):
    norms = torch.nn.RMSNorm((3, 8)), torch.nn.RMSNorm(8, elementwise_affine=False)
    model = torch.nn.Sequential(*norms).to(device)
    x = torch.randn(2, 3, 8, device=device)
    expected = model(x)
    mt.patch(model)
    assert_close(model(x), expected)
    assert ours_in(lambda: model(x)).count("rms_norm") == 2


@pytest.mark.parametrize("training", [True, False])
def test_arguments_of_the_loss(training, device):
    stock, ours = pair("llama", device)
    ids = tokens(device)
    for options in (
        {"num_items_in_batch": 5},
        {"num_items_in_batch": torch.tensor(5)},
        {"shift_labels": tokens(device)},
        {"ignore_index": int(ids[0, 3])},
    ):
        got, expected = (m.train(training)(ids, labels=ids, **options) for m in (ours, stock))
        assert_close(got.loss, expected.loss)


def test_a_loss_function_of_the_user_s_is_kept():
    _, ours = pair("llama")
    ours.loss_function = lambda logits, **_: logits.sum()
    output = train_step(ours, tokens())
    assert output.loss == output.logits.sum()


def test_an_expert_without_tokens(device):
    stock, ours = pair("qwen3_moe", device, num_experts=32)
    ids = tokens(device, 1, 3)
    assert "moe_combine" in ours_in(lambda: ours(ids))
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)


def test_router_logits_and_their_loss(device):
    stock, ours = pair("qwen3_moe", device, router_aux_loss_coef=0.5)
    ids = tokens(device)
    got, expected = (train_step(m, ids, output_router_logits=True) for m in (ours, stock))
    assert_close(got.aux_loss, expected.aux_loss)
    assert_close(got.loss, expected.loss)
    assert_same_gradients(ours, stock)
    with torch.no_grad():
        got, expected = (m(ids[:, :2], output_router_logits=True) for m in (ours, stock))
    assert_close(torch.stack(got.router_logits), torch.stack(expected.router_logits))


@torch.no_grad()
def test_recorded_outputs_and_the_hooks_that_they_leave(device):
    stock, ours = pair("qwen3_moe", device)
    ids = tokens(device, 1, 4)
    before = ours_in(lambda: ours(ids))
    for model in (stock, ours):
        model.set_attn_implementation("eager")
    got, expected = (
        m(ids, output_hidden_states=True, output_attentions=True) for m in (ours, stock)
    )
    for name in ("hidden_states", "attentions"):
        assert_close(torch.stack(got[name]), torch.stack(expected[name]))
    ours.set_attn_implementation("sdpa")
    assert ours_in(lambda: ours(ids)) == before


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next", "gemma3"])
@torch.no_grad()
def test_a_hook_on_any_one_module_sees_what_it_would_have(family):
    stock, ours = pair(family)
    ids = tokens("cpu", 1, 3)
    ours(ids)

    def seen(model, name):
        outputs = []
        with model.get_submodule(name).register_forward_hook(lambda *call: outputs.append(call[2])):
            model(ids)
        return [output[0] if isinstance(output, tuple) else output for output in outputs]

    layer = stock.model.layers[1].named_modules(prefix="model.layers.1")
    for name in ["lm_head", *dict(layer)]:
        for got, expected in zip(seen(ours, name), seen(stock, name), strict=True):
            assert_close(got, expected)


def test_other_kinds_of_hook_fire():
    stock, ours = pair("llama")
    ids = tokens()

    def calls(model):
        norm, seen = model.model.layers[0].post_attention_layernorm, []
        for module in (norm, model.lm_head):
            for register in (module.register_forward_pre_hook, module.register_full_backward_hook):
                with register(lambda module, *_: seen.append(str(type(module)))):
                    train_step(model, ids)
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_: seen.append(str(type(module)))
        ):
            greedy(model.eval(), 2, input_ids=ids)
        return seen

    assert calls(ours) == calls(stock)


def test_float64_stays_with_the_original():
    model = build("llama", dtype=torch.float64)
    ids = tokens()
    expected = model(ids).logits
    report = mt.patch(model)
    assert torch.equal(model(ids).logits, expected)
    assert "NOT in use, the ops do not take" in str(report)


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma3"])
@pytest.mark.parametrize("padded", [False, True])
def test_our_attention_trains_where_it_wins_with_padding_and_windows(
    family, padded, device, monkeypatch
):
    if device != "mps":
        kind = choices.kind_of_call(torch.float32, 16, 6, not padded, True)
        won = {kind: {"auto": "fused"}, kind.replace("causal", "full"): {"auto": "fused"}}
        monkeypatch.setattr(choices, "winners", {device: won})
        monkeypatch.setattr(choices, "FEWEST_QUERIES", 2)
    stock, ours = pair(family, device)
    inputs = left_padded(device) if padded else {"input_ids": tokens(device)}
    ids = inputs.pop("input_ids")
    assert "attention_backward" in ours_in(lambda: train_step(ours, ids, **inputs))
    ours.zero_grad()
    assert_close(train_step(ours, ids, **inputs).loss, train_step(stock, ids, **inputs).loss)
    assert_same_gradients(ours, stock)
