"""What worked on the stock model still works."""

import copy
import functools
import gc
import inspect
import io
import itertools
import pickle
import sys
import types
import weakref

import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import torch_metaltile as mt

from ..helpers import python
from ..models import (
    assert_close,
    assert_same_gradients,
    build,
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


def test_only_this_model_changes_and_unpatch_restores_it():
    model, other, ids = build("qwen3_next"), build("qwen3_next"), tokens()
    attributes = [(type(module), set(vars(module))) for module in model.modules()]
    signature, expected = inspect.signature(model.forward), model(ids).logits
    mt.patch(model)
    once = ours_in(lambda: model(ids))
    mt.patch(model)
    assert once and ours_in(lambda: model(ids)) == once
    assert ours_in(lambda: other(ids)) == ""
    assert inspect.signature(model.forward) == signature
    assert type(model).__name__ == "Qwen3NextForCausalLM" and isinstance(model, type(other))
    assert type(model.lm_head) is torch.nn.Linear
    report = mt.patch(model)
    mt.unpatch(model)
    assert ": in use" not in str(report) and "it has been unpatched" in str(report)
    assert [(type(module), set(vars(module))) for module in model.modules()] == attributes
    assert torch.equal(model(ids).logits, expected)


def test_unpatch_reaches_under_a_later_wrapper():
    norm = torch.nn.RMSNorm(8)
    mt.patch(norm)
    inner = norm.forward
    norm.forward = lambda x: -inner(x)
    mt.unpatch(norm)
    assert ours_in(lambda: norm(torch.ones(8))) == ""
    assert (norm(torch.ones(8)) < 0).all()


@pytest.mark.parametrize("after", range(1, 12, 2))
def test_unpatch_can_be_repeated_after_ctrl_c(after):
    stock, ours = pair("llama")
    ids, lines = tokens(), itertools.count()

    def interrupt(frame, event, argument):
        if frame.f_code.co_name == "detach" and next(lines) == after:
            raise KeyboardInterrupt
        return interrupt

    sys.settrace(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            mt.unpatch(ours)
    finally:
        sys.settrace(None)
    assert_close(ours(ids).logits, stock(ids).logits)
    mt.unpatch(ours)
    assert [type(m) for m in ours.modules()] == [type(m) for m in stock.modules()]
    assert ours_in(lambda: ours(ids)) == ""


def test_forward_is_a_method_that_keeps_its_model():
    stock, ours = pair("llama")
    ids, forward = tokens(), ours.forward
    assert_close(forward.__func__(ours, ids).logits, stock(ids).logits)
    del ours
    gc.collect()
    assert_close(forward(ids).logits, stock(ids).logits)
    assert "rope" in ours_in(lambda: forward(ids))


def test_a_wrong_call_raises_as_on_the_stock_model():
    _, ours = pair("llama")
    x = torch.ones(64)
    for call in (lambda m: m(x, x), lambda m: m(x, hidden_states=x), lambda m: m(x, scale=2)):
        with pytest.raises(TypeError, match="forward"):
            call(ours.model.norm)


def test_the_class_of_a_patched_model_builds_a_stock_one():
    _, ours = pair("llama")
    other = copy.deepcopy(type(ours)(ours.config))
    assert ours_in(lambda: other(tokens())) == ""
    mt.patch(other)
    assert "row_losses" in ours_in(lambda: train_step(other, tokens()))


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
def test_a_kernel_from_the_hub_does_not_stop_the_fusions_around_it():
    stock, ours = pair("llama")
    ids, layer = tokens("cpu", 1, 1), stock.model.layers[0]
    for module in (layer.input_layernorm, layer.mlp.act_fn):
        module.forward = types.MethodType(lambda self, x: type(self).forward(self, x), module)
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
    greedy(ours, input_ids=tokens())
    gc.collect()  # what transformers' `generate` leaves
    weight = weakref.ref(ours.model.layers[0].mlp.up_proj.weight)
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
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_checkpointed_layers_are_computed_again_and_save_no_more(family, reentrant, device):
    stock, ours = pair(family, device)
    ids = tokens(device, 2, 16)
    saved, losses = [], []
    for model in (ours, stock):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        sizes = {}

        def note(tensor, sizes=sizes):
            storage = tensor.untyped_storage()
            sizes[storage._cdata] = storage.nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            losses.append(model.train()(ids, labels=ids).loss)
        saved.append(sum(sizes.values()))
    assert saved[0] <= saved[1]
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(ours, stock)
    with mt.record_launches() as launches:
        train_step(ours, ids)
    # For each of two layers: forward, again, and backward.
    assert sum(launch.kernel.startswith("rope") for launch in launches) == 6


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


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@torch.no_grad()
def test_a_merged_adapter_gets_the_decode_kernels(family):
    stock, ours = pair(family)
    ids = tokens("cpu", 1, 2)
    plain = ours_in(lambda: ours(ids))
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock, ours = (peft.get_peft_model(model, config) for model in (stock, ours))
    stock.load_state_dict(ours.state_dict())
    adapted = stock(ids).logits
    assert_close(ours(ids).logits, adapted)
    assert "NOT in use on 2: q_proj has a LoRA adapter that is not merged" in report_on(ours)
    ours.merge_adapter()
    assert_close(ours(ids).logits, adapted)
    assert "NOT in use" not in report_on(ours)
    assert ours_in(lambda: ours(ids)) == plain
    with stock.disable_adapter(), ours.disable_adapter():
        assert_close(ours(ids).logits, stock(ids).logits)
        assert ours_in(lambda: ours(ids)) == plain
    assert_close(ours(ids).logits, adapted)


def test_lora_on_experts_leaves_no_classes_behind():
    ours = peft.get_peft_model(pair("qwen3_moe")[1], peft.LoraConfig(target_modules="all-linear"))
    patched = next(type(m) for m in ours.modules() if hasattr(m, "gate_up_proj"))
    for _ in range(2):
        train_step(ours, tokens())
    gc.collect()
    assert patched.__subclasses__() == []


@torch.no_grad()
def test_the_report_names_bitsandbytes(tmp_path):
    build("llama").save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu"
    )
    ids = tokens("cpu", 1, 2)
    expected = model(ids).logits
    report = mt.patch(model)
    assert_close(model(ids).logits, expected)
    assert "NOT in use on 2: q_proj is a Linear4bit from bitsandbytes" in str(report)


def test_gradients_for_each_sample():
    norm, x = torch.nn.RMSNorm(8), torch.randn(3, 8)
    gradients = torch.func.vmap(torch.func.grad(lambda row: norm(row).sum()))
    expected = gradients(x)
    mt.patch(norm)
    assert torch.equal(gradients(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_traces_the_original():
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.RMSNorm(8)), torch.randn(3, 8)
    expected = model(x)
    mt.patch(model)
    traced = torch.jit._trace.trace(model, x[:2])  # torch 2.16 has dropped the public name
    assert torch.equal(traced(x), expected) and "metaltile" not in str(traced.inlined_graph)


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
    ids = tokens()
    got = train_step(model, ids)
    mt.unpatch(model)
    expected = train_step(model, ids)
    assert_close(got.loss, expected.loss)
    assert_close(got.logits, expected.logits)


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


def test_compiled_code_notices_a_replaced_function(monkeypatch):
    stock, ours = pair("llama", num_hidden_layers=1)
    ids, call = tokens(), compiled(ours, [])
    call(ids, use_cache=False)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    assert_close(call(ids, use_cache=False).logits, stock(ids).logits)


def test_ddp_and_fsdp2_match_one_process(tmp_path):
    done = python("-m", "tests.patching.two_processes", tmp_path / "rendezvous")
    assert done.stdout.count("matches") == 14
