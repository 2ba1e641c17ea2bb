"""`mt.load` of GGUF files, against the dense model with the weights that the library decodes."""

import types

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import torch_metaltile as mt
from torch_metaltile.loading.gguf import blocks
from torch_metaltile.ops.packed_format import BITS, pack_codes, unpack_reference

from ..models import assert_close, each_family, no_failed_trials
from . import gguf_files
from .checkpoints import assert_same_logits, packed_weights, small

pytestmark = no_failed_trials
EXACT = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4", "NVFP4", "TQ1_0", "TQ2_0"}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def load(path, **options):
    return mt.load(path, **{"dtype": torch.float32, "device": "cpu"} | options)


def read(data, kind, shape):
    return blocks.read(types.SimpleNamespace(tensor_type=kind, data=data, shape=np.flip(shape)))


@pytest.mark.parametrize("name", sorted(blocks.FORMATS.keys() - {"Q1_0"}))
def test_each_type_has_the_values_that_the_library_decodes(name, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE", 2048)
    shape = 3, 7, 512
    data = gguf_files.random_blocks(shape, Type[name])
    got, expected = read(data, Type[name], shape), gguf.dequantize(data, Type[name])
    groups = torch.from_numpy(expected).unflatten(-1, (-1, got.group_size))
    error = (unpack_reference(got).view_as(groups) - groups).abs()
    # A scale and an offset are each rounded to 11 bits, and their terms may cancel.
    size = groups.abs().amax(-1, True) + (
        0 if got.offsets is None else got.offsets.abs()[..., None]
    )
    assert groups.any() and (error <= (2e-7 if name in EXACT else 2**-10) * size).all()


def test_one_bit_is_the_sign():
    block = np.concatenate([np.float16([0.5]).view(np.uint8), np.uint8([0b101] + [0] * 15)])
    got = unpack_reference(read(block, Type.Q1_0, (1, 128)))
    assert got.tolist() == [[0.5, -0.5, 0.5] + [-0.5] * 125]


@pytest.mark.parametrize("bits", BITS)
def test_the_quick_bit_stream_is_the_defined_one(bits):
    codes = torch.randint(2**bits, (3, 64), dtype=torch.uint8)
    assert (
        blocks._stream(codes.numpy(), bits).tobytes() == pack_codes(codes, bits).numpy().tobytes()
    )


@each_family
@pytest.mark.filterwarnings("ignore:.*joins two formats")
def test_every_architecture_loads_packed(family, tmp_path, device):
    def mixed(name):
        kinds = {"attn_v": "Q8_0", "attn_gate": "Q4_1", "ffn_up": "Q5_0", "ffn_down": "Q5_1"}
        return next((kind for key, kind in kinds.items() if key in name), "Q4_0")

    dense = gguf_files.save(small(family), tmp_path / "a.gguf", mixed)
    model = load(tmp_path / "a.gguf", device=device)
    assert_same_logits(model, dense)
    assert type(model).__name__ == type(dense).__name__ and not model.training
    matrices = {name for name, weight in model.named_parameters() if weight.dim() > 1}
    left = matrices - packed_weights(model).keys()
    assert all(name.endswith(("conv1d.weight", "gate.weight")) for name in left), left
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert is_tied == dense.config.tie_word_embeddings
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(load(tmp_path / "saved", device=device), dense)


def test_types_mixed_as_q4_k_m_mixes_them(tmp_path):
    def choose(name):
        return "Q6_K" if any(key in name for key in ("attn_v", "ffn_down", "output.")) else "Q4_K"

    dense = gguf_files.save(small("llama", **WIDE), tmp_path / "a.gguf", choose)
    model = load(tmp_path / "a.gguf")
    assert_same_logits(model, dense, 1e-2)
    bits = {name.split(".")[-2]: weight.bits for name, weight in packed_weights(model).items()}
    assert (bits["q_proj"], bits["v_proj"], bits["down_proj"]) == (4, 6, 6)


def test_experts_whose_gate_and_up_differ_in_type(tmp_path):
    kinds = {"blk.0.ffn_up_exps.weight": "IQ4_NL", "blk.1.ffn_gate_exps.weight": "MXFP4"}
    kinds |= {"output.weight": "IQ4_NL", "token_embd.weight": "MXFP4"}
    dense = gguf_files.save(small("qwen3_moe"), tmp_path / "a.gguf", lambda n: kinds.get(n, "Q4_1"))
    with pytest.warns(UserWarning, match=r"layers\.0\.mlp\.experts\.gate_up_proj.*is widened"):
        assert_same_logits(model := load(tmp_path / "a.gguf"), dense)
    # 8 and 5 bits with float32 scales and offsets, from 5 and 4.5 bits, and 4.25 and 5.
    assert model.load_report.endswith(f"{2 * (10 + 7) / (9.5 + 9.25):.2f} times")
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(load(tmp_path / "saved"), dense)


def test_the_report_has_a_matrix_whose_groups_cross_reordered_heads(tmp_path):
    dense = small("qwen3_5", linear_value_head_dim=16)
    dense = gguf_files.save(dense, tmp_path / "a.gguf", lambda _: "Q4_0")
    with pytest.warns(UserWarning, match=r": model\.layers\.0\.linear_attn\.out_proj: each is wid"):
        assert_same_logits(model := load(tmp_path / "a.gguf"), dense)
    assert model.load_report.endswith(f"{32 / 4.5:.2f} times")


@pytest.mark.parametrize("kind", ["F16", "BF16", "F32"])
def test_a_dense_file_loads_and_can_be_packed(kind, tmp_path):
    dense = gguf_files.save(small("llama"), tmp_path / "a.gguf", lambda _: kind)
    assert_same_logits(load(tmp_path / "a.gguf"), dense)
    default = mt.load(tmp_path / "a.gguf", device="cpu").dtype
    assert default == (torch.float32 if kind == "F32" else torch.bfloat16)
    mt.quantize(dense, bits=8)
    assert_same_logits(load(tmp_path / "a.gguf", bits=8), dense)


@pytest.mark.parametrize(("family", "order"), [("llama", [0, 3, 1, 4, 2, 5]), ("qwen3", range(6))])
def test_the_rows_of_each_head_are_restored_with_their_scales(family, order, tmp_path):
    model = small(family, head_dim=6)
    tensors, expected = gguf_files.tensors_of(model), {}
    for name, heads in ("q", 4), ("k", 2):
        rows = torch.randn(heads, 6, 64) * torch.arange(1, 7)[:, None]
        data = gguf.quantize(rows.numpy(), Type.Q4_1)
        expected[name] = torch.from_numpy(gguf.dequantize(data, Type.Q4_1)).flatten(0, 1)
        tensors[f"blk.0.attn_{name}.weight"] = data[:, order].reshape(heads * 6, -1), Type.Q4_1
    gguf_files.write(tmp_path / "a.gguf", family, gguf_files.keys_of(model.config), tensors)
    weights = packed_weights(load(tmp_path / "a.gguf"))
    for name, rows in expected.items():
        got = unpack_reference(weights[f"model.layers.0.self_attn.{name}_proj.weight"])
        assert_close(got, rows, 1e-7)


def test_a_norm_that_stores_1_25_scales_by_1_25(tmp_path):
    model = small("gemma3")
    tensors = gguf_files.tensors_of(model) | {"output_norm.weight": np.full(64, 1.25, np.float32)}
    gguf_files.write(tmp_path / "a.gguf", "gemma3", gguf_files.keys_of(model.config), tensors)
    assert_close(load(tmp_path / "a.gguf").model.norm(torch.ones(64)), torch.full((64,), 1.25))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "read_as"),
    [
        (LLAMA3 | {"original_max_position_embeddings": 64}, "llama3"),
        (LLAMA3 | {"original_max_position_embeddings": 64, "high_freq_factor": 9.0}, "longrope"),
        ({"rope_type": "linear", "factor": 4.0}, "linear"),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}, "yarn"),
    ],
)
def test_scaled_rope(rope, read_as, tmp_path):
    dense = small("llama", rope_parameters=rope | {"rope_theta": 5e4}, attention_bias=True)
    gguf_files.save(dense, tmp_path / "a.gguf")
    model = load(tmp_path / "a.gguf")
    assert model.config.rope_parameters["rope_type"] == read_as
    assert_same_logits(model, dense)


def test_layers_that_draft_tokens_and_a_vision_tower_are_left_out(tmp_path):
    dense = small("qwen3_5")
    keys = gguf_files.keys_of(dense.config)
    keys |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    others = dict.fromkeys(("blk.2.nextn.eh_proj.weight", "v.blk.0.ln1.weight"), np.float32([1]))
    gguf_files.write(tmp_path / "a.gguf", "qwen35", keys, gguf_files.tensors_of(dense) | others)
    assert_same_logits(load(tmp_path / "a.gguf"), dense)


def test_a_rare_type_loads_and_the_report_has_its_cost(tmp_path):
    choose = {"blk.0.ffn_up.weight": "IQ3_S", "blk.0.ffn_down.weight": "IQ1_S"}
    dense = gguf_files.save(small("qwen3", **WIDE), tmp_path / "a", lambda n: choose.get(n, "Q8_0"))
    with pytest.warns(UserWarning, match="widened"):
        model = load(tmp_path / "a")
    assert_same_logits(model, dense, 1e-2)
    report = model.load_report
    assert "IQ3_S" in report and "from 3.44 to 5.00 bits" in report
    assert "IQ1_S" in report and "from 1.56 to 3.00 bits" in report
