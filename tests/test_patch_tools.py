"""What worked on the stock model still works."""

import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref

import peft
import pytest
import torch
import transformers

import torch_metaltile as mt

from .helpers import python
from .models import (
    assert_close,
    assert_same_gradients,
    build,
    greedy,
    left_padded,
    no_failed_trials,
    ours_in,
    pair,
    tokens,
    train_step,
)

pytestmark = no_failed_trials


def test_only_this_model_changes_and_unpatch_restores_it():
    model, other, ids = build("qwen3_next"), build("qwen3_next"), tokens()
    attributes = [set(vars(module)) for module in model.modules()]
    signature, expected = inspect.signature(model.forward), model(ids).logits
    mt.patch(model)
    once = ours_in(lambda: model(ids))
    mt.patch(model)
    assert once and ours_in(lambda: model(ids)) == once
    assert ours_in(lambda: other(ids)) == ""
    assert inspect.signature(model.forward) == signature
    mt.unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(ids).logits, expected)


def test_unpatch_reaches_under_a_later_wrapper():
    norm = torch.nn.RMSNorm(8)
    mt.patch(norm)
    inner = norm.forward
    norm.forward = lambda x: -inner(x)
    mt.unpatch(norm)
    assert ours_in(lambda: norm(torch.ones(8))) == ""
    assert (norm(torch.ones(8)) < 0).all()


def test_saving_and_loading(tmp_path):
    stock, ours = pair("qwen3_moe")
    assert list(ours.state_dict()) == list(stock.state_dict())
    ours.save_pretrained(tmp_path)
    loaded, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens()
    assert loaded.config.architectures == ["Qwen3MoeForCausalLM"]
    assert_close(loaded(ids).logits, stock(ids).logits)


@torch.no_grad()
def test_a_loaded_model_stays_patched_through_train_and_eval(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens("cpu", 1, 1)
    mt.patch(model)
    kernels = ours_in(lambda: model(ids))
    assert "moe_down" in kernels
    for each in (model, copy.deepcopy(model), through_a_file(model)):
        each.train().eval()
        assert ours_in(functools.partial(each, ids)) == kernels


@torch.no_grad()
def test_a_kernel_from_the_hub_gives_way_until_unpatch():
    stock, ours = pair("llama")
    ids, layer = tokens("cpu", 1, 1), stock.model.layers[0]
    for module in (layer.input_layernorm, layer.mlp.act_fn):
        module.forward = types.MethodType(type(module).forward, module)
        module._kernel_repo = "a repository"
    theirs = layer.input_layernorm.forward
    mt.patch(stock)
    assert ours_in(lambda: stock(ids)) == ours_in(lambda: ours(ids))
    mt.unpatch(stock)
    assert layer.input_layernorm.forward is theirs


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, through_a_file, lambda model: pickle.loads(pickle.dumps(model))]
)
@torch.no_grad()
def test_a_copy_is_patched_and_runs_on_its_own_weights(duplicate):
    stock, ours = pair("qwen3_moe")
    ids = tokens("cpu", 1, 3)
    kernels = ours_in(lambda: ours(ids))
    copied = duplicate(ours)
    for parameter in ours.parameters():
        parameter.zero_()
    assert_close(copied(ids).logits, stock(ids).logits)
    assert ours_in(lambda: copied(ids)) == kernels


def test_a_deleted_model_is_freed_at_once():
    _, ours = pair("llama")
    weight = weakref.ref(ours.model.norm.weight)
    gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()


def test_a_replica_for_data_parallel_runs_on_its_own_weights():
    norm = torch.nn.RMSNorm(4)
    mt.patch(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.full((4,), 3.0)
    assert_close(replica(torch.ones(4)), torch.full((4,), 3.0))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_from_the_first_use(reentrant, device):
    stock, ours = pair("qwen3_moe", device)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ids = tokens(device)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]], ids=str)
def test_lora(patch_first, targets, device):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False
        )
        return peft.get_peft_model(model, config).to(device)

    stock, ours = pair("qwen3")
    if not patch_first:
        mt.unpatch(ours)
    stock, ours, ids = adapted(stock), adapted(ours), tokens(device)
    if not patch_first:
        mt.patch(ours)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)
    assert "rope" in ours_in(lambda: ours(ids))
    with torch.no_grad():
        assert_close(ours(ids[:, :2]).logits, stock(ids[:, :2]).logits)


def test_gradients_for_each_sample():
    norm, x = torch.nn.RMSNorm(8), torch.randn(3, 8)
    gradients = torch.func.vmap(torch.func.grad(lambda row: norm(row).sum()))
    expected = gradients(x)
    mt.patch(norm)
    assert torch.equal(gradients(x), expected)


def test_a_model_with_a_vision_tower():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=build("gemma3").config.to_dict(),
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model, inputs = transformers.Gemma3ForConditionalGeneration(config).eval(), left_padded("cpu")
    expected = greedy(model, **inputs)
    mt.patch(model)
    assert greedy(model, **inputs) == expected
    assert "gated_linear" in ours_in(lambda: greedy(model, **inputs))


def test_trainer_with_gradient_accumulation(tmp_path):
    stock, ours = pair("llama")
    # Unequal counts of labels make the mean of the means wrong.
    data = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < row, -100)}
        for row, ids in enumerate(tokens("cpu", 8, 12))
    ]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    got, expected = (
        transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        for model in (ours, stock)
    )
    assert got == pytest.approx(expected, rel=1e-5)
    for parameters in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(*parameters)
    assert "withholding the logits\n    cpu float32" in str(mt.patch(ours))


def compiled(model, graphs):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize("tried", [False, True], ids=["first use", "tried"])
def test_training_compiles_to_one_graph(tried, device):
    stock, ours = pair("qwen3", device, num_hidden_layers=1)
    ids, graphs = tokens(device), []
    if tried:
        ours.train()(ids, labels=ids)
    got = train_step(compiled(ours, graphs), ids, use_cache=False)
    assert_close(got.loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)
    [code] = graphs
    for op in ("add_rms_norm", "qk_norm_rope", "silu_mul", "linear_cross_entropy"):
        assert f"metaltile.{op}" in code


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_decoding_compiles_without_a_break(family, device):
    stock, ours = pair(family, device, num_hidden_layers=1)
    inputs, graphs = left_padded(device, 2, 3) | {"cache_implementation": "static"}, []
    ours.forward = compiled(ours.forward, graphs)
    inputs["disable_compile"] = True
    assert greedy(ours, **inputs) == greedy(stock, **inputs)
    assert len(graphs) == 2 and "metaltile.multi_linear" in graphs[-1]


def test_ddp_and_fsdp2_match_one_process(tmp_path):
    done = python("-m", "tests.two_processes", tmp_path / "rendezvous")
    assert done.stdout.count("matches") == 6
