"""Folders that mlx-lm's own converter wrote, against mlx-lm's logits in float32."""

import contextlib
import json

import numpy as np
import pytest
import torch

import torch_metaltile as mt

from ..models import each_family, no_failed_trials, tokens
from .checkpoints import assert_same_logits, edit_config, edit_tensors, packed_weights, small

pytestmark = [pytest.mark.slow, no_failed_trials]
BOUND = 2e-3


def source(family, folder, **changes):
    """An ordinary checkpoint in bfloat16, with the keys and names that published ones have."""
    model = small(family, **changes).bfloat16()
    model.save_pretrained(folder)
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    keys |= {key: getattr(config, key) for key in ["num_experts"] if hasattr(config, key)}
    edit_config(folder, **keys, full_attention_interval=2, sliding_window_pattern=2)
    if family == "mistral":
        edit_config(folder, sliding_window=None)  # mlx-lm reads Mistral as Llama
    if family.startswith("qwen3_5"):
        text = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": family, "text_config": text}))
        state = model.state_dict()
        edit_tensors(
            folder,
            lambda _: {k.replace("model.", "model.language_model."): state[k] for k in state},
        )
    return folder


def converted(folder, bits=4, group_size=64, mode="affine", **options):
    from mlx_lm import utils

    model, config = utils.load_model(folder)
    if bits:
        model, config = utils.quantize_model(model, config, group_size, bits, mode, **options)
    utils.save_model(folder / "mlx", model)
    utils.save_config(config, folder / "mlx/config.json")
    return folder / "mlx"


def compare(folder):
    import mlx.core as mx
    from mlx_lm import utils

    ids = tokens(length=12)
    with mx.stream(mx.cpu):
        theirs, _ = utils.load_model(folder)
        theirs.set_dtype(mx.float32)
        expected = torch.from_numpy(np.array(theirs(mx.array(ids.numpy()))))
    model = mt.load(folder, dtype=torch.float32, device="cpu")
    with torch.no_grad():
        error = (model(ids).logits - expected).norm() / expected.norm()
    print(f"relative RMS: {error:.1e}")
    assert error <= BOUND
    return model


@pytest.fixture(autouse=True)
def without_compiling():
    """On a CPU, MLX would call the C++ compiler for each of its fused functions."""
    import mlx.core as mx

    mx.disable_compile()
    yield
    mx.enable_compile()


@each_family
def test_every_architecture(family, tmp_path):
    weights = packed_weights(compare(converted(source(family, tmp_path))))
    assert {"model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight"} <= weights.keys()


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe"])
def test_a_folder_that_is_converted_and_not_quantised(family, tmp_path):
    assert not packed_weights(compare(converted(source(family, tmp_path), bits=None)))


def test_every_width_and_group_mixed(tmp_path):
    formats = [(bits, group) for group in (32, 64, 128) for bits in (1, 2, 3, 4, 5, 6, 8)]
    remaining = iter(formats * 2)

    def predicate(path, module):
        return dict(zip(("bits", "group_size"), next(remaining), strict=True))

    folder = source("qwen3", tmp_path, hidden_size=128, num_hidden_layers=3, layer_types=None)
    weights = packed_weights(compare(converted(folder, quant_predicate=predicate)))
    assert {(weight.bits, weight.group_size) for weight in weights.values()} == set(formats)


@pytest.mark.parametrize(
    ("mode", "bits", "group"), [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
)
def test_the_floating_modes(mode, bits, group, tmp_path):
    folder = converted(source("qwen3_moe", tmp_path), bits, group, mode)
    with pytest.warns(UserWarning) if mode == "mxfp8" else contextlib.nullcontext():
        model = compare(folder)
    if mode == "mxfp8":
        assert "mxfp8" in model.load_report and "from 8.25 to 32.00 bits" in model.load_report
    else:
        assert packed_weights(model)["model.layers.0.mlp.experts.gate_up_proj"].kind == mode


def test_experts_with_global_scales_stay_at_4_bits(tmp_path):
    """mlx-lm runs these only on a GPU, so the oracle is their dense form."""
    import mlx.core as mx

    folder = converted(source("qwen3_moe", tmp_path), 4, 16, "nvfp4", global_scale=True)
    model = mt.load(folder, dtype=torch.float32, device="cpu")
    experts = packed_weights(model)["model.layers.0.mlp.experts.gate_up_proj"]
    assert (experts.bits, experts.factor.shape) == (4, (8,))
    tensors = mx.load(folder / "model.safetensors")
    for path in [name.removesuffix(".global_scale") for name in tensors if "global_scale" in name]:
        codes, scales, top = (
            tensors.pop(f"{path}.{x}") for x in ("weight", "scales", "global_scale")
        )
        values = mx.dequantize(codes, scales, mode="nvfp4", dtype=mx.float32)
        tensors[f"{path}.weight"] = values * top[:, None, None] / (6 * 448)
    mx.eval(tensors)
    mx.save_safetensors(folder / "model.safetensors", tensors)
    assert_same_logits(model, mt.load(folder, dtype=torch.float32, device="cpu"))
