"""The further architectures: packed, saved, and read from their folders and GGUF files."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import torch_metaltile as mt
from torch_metaltile.loading.saving import _keys_for_mlx
from torch_metaltile.nn.packed import PackedWeight, stored
from torch_metaltile.ops.packed_format import unpack_reference

from ..models import assert_close, compiled, no_failed_trials, tokens
from ..packed_models import packed_names, saved_for_backward
from . import more_gguf_files
from .architectures import LONG_ROPE, YARN, config_of, each_architecture, model_of, randomised, rope
from .checkpoints import assert_same_logits, edit_config, edit_tensors
from .test_mlx import compare, converted

pytestmark = [no_failed_trials, pytest.mark.filterwarnings("ignore:.*only `generate` is faster")]
EXPERTS = "model.layers.0.mlp.experts."


@torch.no_grad()
def packed_pair(stock):
    """`stock` gets the packed model's values."""
    ours = copy.deepcopy(stock)
    mt.quantize(ours, group_size=32)
    for name in packed_names(ours):
        weight = ours.get_parameter(name)
        values = unpack_reference(weight.packed)
        stock.get_parameter(name).copy_(values.mT if weight.transposed else values)
    return stock, ours


def beside_mlx_lm(folder):
    mx = pytest.importorskip("mlx.core")
    mx.disable_compile()  # which on a CPU calls the C++ compiler
    try:
        return compare(folder)
    finally:
        mx.enable_compile()


def load(folder, **options):
    return mt.load(folder, **{"device": "cpu", "dtype": torch.float32} | options)


@each_architecture
def test_it_is_packed_saved_and_loaded(name, tmp_path):
    dense = model_of(name)
    dense.save_pretrained(tmp_path / "dense")
    assert_same_logits(load(tmp_path / "dense"), dense)
    stock, ours = packed_pair(dense)
    left = [n for n, w in ours.named_parameters() if w.dim() > 1 and type(w) is not PackedWeight]
    spared = "gate.weight", "router.weight", "router.proj.weight", "_bias", "conv.conv.weight"
    assert all(each.endswith(spared) for each in left), left
    assert not any(n.endswith((".gate.weight", *spared[1:])) for n in packed_names(ours))
    assert_same_logits(ours, stock)
    ours.save_pretrained(tmp_path / "packed")
    for again in load(tmp_path / "packed"), load(tmp_path / "dense", bits=4, group_size=32):
        assert packed_names(again) == packed_names(ours) and not again.load_report
        assert_same_logits(again, stock)
    beside_mlx_lm(tmp_path / "packed")


@pytest.mark.slow
@each_architecture
def test_what_mlx_lm_converts(name, tmp_path):
    dense = model_of(name, **{"hidden_size_per_layer_input": 64} if name == "gemma4" else {})
    dense.bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, **_keys_for_mlx(dense.config))
    if name == "gpt_oss":  # mlx-lm takes its experts only in the published form
        publish(tmp_path)
        edit_config(tmp_path, quantization={"group_size": 32, "bits": 4, "mode": "mxfp4"})
    model = beside_mlx_lm(converted(tmp_path))
    assert {n for n, _ in dense.named_parameters() if n.endswith("_proj")} < {*packed_names(model)}


@each_architecture
def test_its_gguf_loads_packed(name, tmp_path):
    changes = {"gpt_oss": rope(**YARN, truncate=False), "phi3": LONG_ROPE}.get(name, {})
    file, stock = tmp_path / "a.gguf", model_of(name, **changes)
    more_gguf_files.save(stock, file, "MXFP4" if name == "gpt_oss" else "Q4_0")
    model = load(file)
    assert type(model).__name__ == type(stock).__name__
    assert packed_names(model) == packed_names(packed_pair(copy.deepcopy(stock))[1])
    assert_same_logits(model, stock)
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), stock)


def publish(folder):
    """Gives a gpt-oss random experts in MXFP4. Returns their values, as transformers has them."""
    values = {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, width, height = tensors.pop(name).shape
            blocks = torch.randint(256, (count, height, width // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(folder, change)
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})
    return values


def test_the_published_gpt_oss_stays_in_mxfp4(tmp_path):
    stock = model_of("gpt_oss", intermediate_size=96)
    stock.save_pretrained(tmp_path)
    values = publish(tmp_path)
    stock.load_state_dict(values, strict=False)
    model = load(tmp_path)
    assert sorted(packed_names(model)) == sorted(values)
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert stored(weight.mT).kind == "mxfp4" and torch.equal(weight.dequantize(), expected)
    assert_same_logits(model, stock)
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), stock)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(f"{EXPERTS}down_proj_scales"))
    with pytest.raises(ValueError, match="down_proj_scales is missing"):
        load(tmp_path)
    beside_mlx_lm(tmp_path / "again")


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_transposed_experts_in_transformers_loops(implementation, device):
    pair = packed_pair(model_of("gpt_oss", experts_implementation=implementation))
    mt.unpatch(pair[1])
    x, ids = torch.randn(5, 64), torch.rand(5, 4).topk(2).indices.to(device)
    results = []
    for model in pair:
        model.config._experts_implementation = implementation
        experts, given = model.to(device).model.layers[0].mlp.experts, x.to(device, copy=True)
        with saved_for_backward() as saved:
            y = experts(given.requires_grad_(), ids, x[:, :2].to(device))
        with torch.no_grad():
            assert_close(experts(given, ids, x[:, :2].to(device)), y)
        results.append((y, *torch.autograd.grad(y.square().sum(), given)))
    for got, expected in zip(*reversed(results), strict=True):
        assert_close(got, expected)
    assert implementation == "batched_mm" or all(t.numel() < 64 * 64 for t in saved.values())


def test_a_transposed_weight_keeps_its_values():
    stock, ours = packed_pair(model_of("gpt_oss"))
    name = f"{EXPERTS}down_proj"
    weight, expected = ours.get_parameter(name), stock.get_parameter(name)
    assert stored(weight.mT).codes is weight.codes and stored(weight) is weight
    other = packed_pair(model_of("gpt_oss"))[1]
    other.load_state_dict(ours.state_dict())
    copies = pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight), weight.half().float()
    for each in *copies, weight.clone(), weight.data, other.get_parameter(name):
        assert type(each) is PackedWeight
        assert_close(each.dequantize(), expected)
    assert_close(weight[1][2].clone(), expected[1][2])
    weight.data += 1
    assert_close(weight, expected + 1)


def test_a_transposed_weight_is_traced():
    stock, ours = packed_pair(model_of("gpt_oss"))
    x, name = torch.randn(4, 3, 64), f"{EXPERTS}down_proj"
    weight = ours.get_parameter(name)
    assert_close(compiled(lambda x: torch.bmm(x, weight), [])(x), x @ stock.get_parameter(name))


def test_a_gemma_4_with_a_vision_tower(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=config_of("gemma4").to_dict(),
        vision_config=vision | {"position_embedding_size": 8},
    )
    dense = randomised(transformers.Gemma4ForConditionalGeneration(config))
    dense.save_pretrained(tmp_path / "dense")
    assert_same_logits(load(tmp_path / "dense"), dense)
    stock, ours = packed_pair(dense)
    ours.save_pretrained(tmp_path / "packed")
    assert_same_logits(load(tmp_path / "packed"), stock)
    beside_mlx_lm(tmp_path / "packed")


def test_an_adapter_on_transposed_experts():
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    ids, gradients = tokens(), []
    for model in packed_pair(model_of("gpt_oss")):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        peft.get_peft_model(model, config)(ids, labels=ids).loss.backward()
        gradients.append(
            torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])
        )
    assert_close(*gradients, 1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("glm4_moe", "bfloat16"), ("gpt_oss", "float16")])
def test_what_transformers_keeps_in_float32_stays_so(name, dtype, tmp_path):
    model_of(name).save_pretrained(tmp_path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).state_dict()
    kept = {key for key, value in expected.items() if value.dtype == torch.float32}
    load(tmp_path, dtype=dtype, bits=4).save_pretrained(tmp_path / "packed")
    got = mt.load(tmp_path / "packed", device="cpu").state_dict()
    assert kept and kept == {key for key, value in got.items() if value.dtype == torch.float32}
    assert all(torch.equal(got[key], expected[key]) for key in kept)


@pytest.mark.parametrize(
    ("name", "spare", "needed"),
    [("glm4_moe", "2.enorm", "3.enorm"), ("gemma4", "2.self_attn.k_norm", "1.self_attn.v_norm")],
)
def test_tensors_that_published_checkpoints_do_not_use(name, spare, needed, tmp_path):
    stock = model_of(name)
    stock.save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda tensors: tensors | {f"model.layers.{spare}.weight": torch.ones(4)}
    )
    assert_same_logits(load(tmp_path), stock)
    edit_tensors(
        tmp_path, lambda tensors: tensors | {f"model.layers.{needed}.weight": torch.ones(4)}
    )
    with pytest.raises(ValueError, match="no place for"):
        load(tmp_path)


def test_a_mixtral_whose_experts_mlx_stored_apart(tmp_path):
    stock, ours = packed_pair(model_of("mixtral"))
    ours.save_pretrained(tmp_path)

    def unstack(tensors):
        for key in [key for key in tensors if "switch_mlp" in key]:
            block, _, projection, part = key.rsplit(".", 3)
            own = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[projection]
            for number, value in enumerate(tensors.pop(key)):
                tensors[f"{block}.experts.{number}.{own}.{part}"] = value.clone()

    edit_tensors(tmp_path, unstack)
    model = load(tmp_path)
    assert packed_names(model) == packed_names(ours)
    assert_same_logits(model, stock)
    beside_mlx_lm(tmp_path)
