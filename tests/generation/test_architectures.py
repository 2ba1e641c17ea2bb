"""`generate` replays for the further architectures, and for models that also take images."""

import copy

import pytest
import torch
import transformers

import torch_metaltile as mt

from ..loading.architectures import (
    LONG_ROPE,
    config_of,
    each_architecture,
    model_of,
    randomised,
)
from ..loading.test_architectures import packed_pair
from ..models import COMMON, EXPERTS, VOCAB, build, left_padded, no_failed_trials
from .helpers import CACHE, assert_generates_alike, outcome, seeded

pytestmark = [no_failed_trials, pytest.mark.filterwarnings("ignore:.*only `generate` is faster")]
IMAGE = VOCAB - 1
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "patch_size": 4}
# A model must not go on with an image's token: a later turn would lack its pixels.
TEXT_ONLY = {"suppress_tokens": [IMAGE]}


def patched_pair(stock, device):
    ours = copy.deepcopy(stock)
    mt.patch(ours)
    return stock.to(device), ours.to(device)


@each_architecture
def test_each_architecture_replays(name, device, small_limits):
    # In Gemma 2's eager attention padding sees every key, so its own change if it goes in pieces.
    inputs = left_padded(device, 1 if name == "gemma2" else 3)
    assert_generates_alike(*patched_pair(model_of(name), device), 6, "in use,", **inputs)


@pytest.mark.parametrize("name", ["gemma2", "gemma4", "gemma4_moe", "gpt_oss", "glm4_moe", "lfm2"])
def test_a_packed_one_replays(name, device):
    stock, ours = (model.to(device) for model in packed_pair(model_of(name)))
    assert_generates_alike(stock, ours, 4, "in use,", **left_padded(device))


def test_phi_3_replays_within_its_short_rope(device):
    settings = LONG_ROPE | {"original_max_position_embeddings": 12}
    stock, ours = patched_pair(model_of("phi3", **settings), device)
    # Before transformers 5.27, its RoPE reads the position from the host.
    says = "in use," if CACHE == "cache" else "NOT in use"
    assert_generates_alike(stock, ours, 6, says, **left_padded(device))
    assert_generates_alike(stock, ours, 8, "NOT in use: it may start again", **left_padded(device))


class Patches(torch.nn.Module):
    """A tower's convolution, on the CPU: the simulated Mac has none in two or three dimensions."""

    def __init__(self, convolution):
        super().__init__()
        self.weight, self.stride = convolution.weight, convolution.stride

    def forward(self, x):
        convolve = torch.conv2d if x.dim() == 4 else torch.conv3d
        return convolve(x.cpu(), self.weight.cpu(), stride=self.stride).to(x.device)


def with_tower(name):
    vision = TOWER | {"num_hidden_layers": 1}
    if name.startswith("qwen"):
        rope = {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        more = {}
        if "vl" in name:
            rope = {"rope_theta": 50.0, "mrope_section": [4, 2, 2]}
            text = transformers.AutoConfig.for_model(
                f"{name}_text", **COMMON | EXPERTS, rope_parameters=rope
            )
            vision["deepstack_visual_indexes"] = [0]
        else:
            text = build(name, rope_parameters=rope).config
        vision |= {"depth": 1, "out_hidden_size": 64, "num_position_embeddings": 16}
    elif name == "gemma4":
        text, more = config_of(name, use_bidirectional_attention="vision"), {}
        vision |= {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
        vision |= {"position_embedding_size": 8}
    else:
        text = build("llama" if name == "llava" else name).config
        more = {} if name == "llava" else {"mm_tokens_per_image": 4}
        vision |= {"image_size": 8}
    config = transformers.AutoConfig.for_model(
        name, text_config=text.to_dict(), vision_config=vision, **more
    )
    config.image_token_id = IMAGE
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for path, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            model.set_submodule(path, Patches(module))
    return randomised(model)


def prompt(name, device, with_images=True, after=2):
    """Two rows, one of them padded. An image takes four tokens."""
    ids = torch.randint(1, IMAGE, (2, 7 + after))
    ids[1, :2] = 0
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    if with_images:
        ids[:, 3:7] = IMAGE
        if name.startswith("qwen"):
            inputs["pixel_values"] = torch.randn(32, 3 * 2 * 16)
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 8]])
        elif name == "gemma4":
            inputs["pixel_values"] = torch.rand(2, 16, 3 * 16)
            inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(4)] * 2).repeat(
                2, 1, 1
            )
        else:
            inputs["pixel_values"] = torch.randn(2, 3, 8, 8)
    if name != "llava":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (
            ids == IMAGE
        ).long()
    return {key: value.to(device) for key, value in inputs.items()} | TEXT_ONLY


@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "gemma3", "gemma4", "llava"]
)
def test_a_model_with_a_tower_records_once(name, device, recordings, monkeypatch):
    monkeypatch.setattr("torch_metaltile.generation.prompt.PIECE", 5)
    stock, ours = patched_pair(with_tower(name), device)
    for with_images, after in (True, 1), (False, 1), (True, 2):
        assert_generates_alike(
            stock, ours, 3, "in use,", **prompt(name, device, with_images, after)
        )
    assert len(recordings) == 1


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_second_turn_after_an_image(name, device):
    models = patched_pair(with_tower(name), device)
    results = assert_generates_alike(*models, 4, "in use,", **prompt(name, device))
    ids = torch.cat((results[0].sequences, results[0].sequences[:, 2:3].expand(2, 3)), 1)
    inputs = {"input_ids": ids, "attention_mask": (ids.cumsum(1) > 0).long()} | TEXT_ONLY
    expected, got = (
        seeded(model, 4, **inputs, **{CACHE: result[CACHE]})[0].tolist()
        for model, result in zip(models, results, strict=True)
    )
    assert got == expected and outcome(models[1]).startswith("in use,")


def test_a_prompt_that_ends_inside_an_image(device):
    stock, ours = patched_pair(with_tower("qwen3_5"), device)
    says = "NOT in use: its prompt ends inside an image"
    assert_generates_alike(stock, ours, 3, says, **prompt("qwen3_5", device, after=0))


def test_a_subclass_may_read_any_argument_in_a_step(device):
    stock = with_tower("qwen3_5")
    stock.__class__ = type("Mine", (type(stock),), {})
    says = "NOT in use: the model is given"
    assert_generates_alike(*patched_pair(stock, device), 3, says, **prompt("qwen3_5", device))
