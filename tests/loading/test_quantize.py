"""`mt.quantize` and `assemble` give models that compute with the values of their packed weights."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import torch_metaltile as mt
from torch_metaltile.loading.packing import join_rows, pack
from torch_metaltile.loading.quantizer import assemble, expected_shapes
from torch_metaltile.nn import PackedWeight
from torch_metaltile.nn.packed import stored
from torch_metaltile.ops.packed_format import BITS, unpack_reference

from ..models import assert_close, build, each_family, no_failed_trials, tokens
from ..packed_models import dense_model, packed_names, packed_pair, random_packed

pytestmark = no_failed_trials


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", BITS)
def test_rounding_errs_no_more_than_mlx(bits, dtype):
    mx = pytest.importorskip("mlx.core")
    weight = (torch.randn(64, 256) * torch.randn(64, 256).div(3).exp()).to(dtype)
    theirs = mx.array(weight.float().numpy()).astype(getattr(mx, str(dtype).split(".")[1]))
    codes, *rest = mx.quantize(theirs, 64, bits)
    theirs = mx.dequantize(codes, *(each.astype(mx.float32) for each in rest), 64, bits)
    ours = unpack_reference(pack(weight, bits))
    assert (ours - weight).norm() <= (torch.tensor(theirs.tolist()) - weight).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_flat_tiny_and_huge_groups(dtype, device):
    limits = torch.finfo(dtype)
    spread = torch.linspace(-1, 1, 32)
    rows = [0 * spread, 0 * spread - 0.3, spread * limits.tiny * 16, spread * limits.max / 4]
    weight = torch.stack([*rows, spread / 64 + 100]).to(dtype)
    values = unpack_reference(pack(weight.to(device), 4, 32).to("cpu"), torch.float64)
    assert torch.equal(values[:2], weight[:2].double())
    assert ((values - weight).abs().amax(1) <= weight.abs().amax(1).double() / 10).all()


FORMATS = [("affine", 3, 64), ("symmetric", 6, 16), ("iq4", 4, 32), ("nvfp4", 4, 16)]


@pytest.mark.parametrize("first", FORMATS)
@pytest.mark.parametrize("second", [*FORMATS, ("mxfp4", 4, 32), ("symmetric", 2, 32)])
def test_joining_two_formats_keeps_their_values(first, second):
    parts = [random_packed((3, 4, 64), *each) for each in (first, second)]
    joined = join_rows(*parts)
    assert_close(unpack_reference(joined), torch.cat([unpack_reference(p) for p in parts], 1), 1e-6)


def test_the_report_names_what_stays_dense():
    model = build("qwen3_moe", intermediate_size=80, mlp_only_layers=[0], moe_intermediate_size=64)
    model.model.layers[1].self_attn.o_proj.weight.data[3, 3] = torch.inf
    report = mt.quantize(model)
    assert report.dense.keys() == {
        "model.layers.0.mlp.down_proj",
        "model.layers.1.self_attn.o_proj",
        "model.layers.1.mlp.gate",
    }
    assert "layers.0.mlp.down_proj stays dense: its width, 80, is no multiple" in str(report)
    assert [name.removesuffix(".weight") for name in packed_names(model)] == report.packed
    assert {"lm_head", "model.embed_tokens", "model.layers.1.mlp.experts.down_proj"} < {
        *report.packed
    }
    assert model.get_memory_footprint(False) == pytest.approx(report.bytes_after)
    assert report.bytes_after < report.bytes_before / 3
    assert mt.quantize(model, bits=8).kept == report.packed


@pytest.mark.parametrize("options", [{"bits": 7}, {"bits": 4.0}, {"group_size": 48}])
def test_bad_options_change_nothing(options):
    model = dense_model("llama")
    with pytest.raises(ValueError, match=f"quantize: {next(iter(options))} must be one of"):
        mt.quantize(model, **options)
    assert not packed_names(model)


def test_any_module_can_be_packed():
    model = nn.Sequential(nn.Embedding(9, 64), nn.RMSNorm(64), nn.Linear(64, 5))
    ids = torch.arange(9)
    expected = model(ids)
    assert mt.quantize(model, bits=8).packed == ["0", "2"]
    assert_close(model(ids), expected, 0.02)


CHANGES = {
    "to": lambda model, device: model.to(device, torch.bfloat16),
    "half": lambda model, device: model.half().float(),
    "deepcopy": lambda model, device: copy.deepcopy(model.to(device)),
    "pickle": lambda model, device: pickle.loads(pickle.dumps(model)),
    "prepare": lambda model, device: peft.prepare_model_for_kbit_training(model),
    "tie": lambda model, device: model.tie_weights() or model,
}


@pytest.mark.parametrize("change", CHANGES)
def test_scales_stay_exact_and_tied_weights_tied(change, device):
    _, model = packed_pair("llama", tie_word_embeddings=True, num_hidden_layers=1)
    before = {name: copy.deepcopy(model.get_parameter(name).packed) for name in packed_names(model)}
    model = CHANGES[change](model, device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert packed_names(model) == list(before)
    for name, packed in before.items():
        now = model.get_parameter(name).packed.to("cpu")
        torch.testing.assert_close(now[:3], packed[:3], rtol=0, atol=0)
    assert model(tokens(model.device)).logits.dtype == model.model.norm.weight.dtype


def test_a_deleted_model_frees_its_weights_at_once():
    _, model = packed_pair("llama")
    model.to(torch.bfloat16).to("cpu")
    codes = weakref.ref(model.lm_head.weight.codes)
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


def test_dequantize_gives_an_ordinary_model(tmp_path):
    stock, ours = packed_pair("qwen3_moe")
    ours.save_pretrained(tmp_path / "packed")
    ours.dequantize().requires_grad_().save_pretrained(tmp_path / "dense")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict())


def test_resizing_the_embedding_keeps_its_rows():
    stock, ours = packed_pair("llama", tie_word_embeddings=True)
    ours.resize_token_embeddings(100, mean_resizing=False)
    ids = tokens()
    assert_close(ours(ids).logits[..., :96], stock(ids).logits)


def tensors_of(model):
    return {name: stored(weight.detach()) for name, weight in model.named_parameters()}


@each_family
def test_assemble_gives_the_model_back(family):
    stock, ours = packed_pair(family, tie_word_embeddings=family in ("gemma3", "qwen3"))
    tensors = tensors_of(ours)
    assert expected_shapes(ours.config) == {name: t.shape for name, t in tensors.items()}
    model = assemble(copy.deepcopy(ours.config), tensors.items(), dtype=torch.float32, device="cpu")
    assert packed_names(model) == packed_names(ours) and not model.training
    assert isinstance(model.lm_head.weight, PackedWeight)
    ids = tokens()
    with torch.no_grad():
        assert_close(model(ids).logits, stock(ids).logits, 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"lm_head.weight": random_packed((96, 32))}, r"lm_head.weight has the shape \(96, 32\)"),
        ({"extra": torch.ones(1)}, "extra is no part"),
    ],
)
def test_assemble_names_a_bad_tensor(changes, message):
    model = dense_model("llama")
    tensors = [pair for pair in (tensors_of(model) | changes).items() if pair[1] is not None]
    with pytest.raises(ValueError, match=message):
        assemble(model.config, tensors, dtype=torch.float32, device="cpu")
