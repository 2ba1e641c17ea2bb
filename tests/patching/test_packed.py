"""A packed model runs on the fused ops, and gives what the dense model of its values gives."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.nn.packed_state import as_parameter, set_parameter
from torch_metaltile.patching.run import decode

from ..generation.helpers import assert_generates_alike, outcome
from ..models import (
    assert_close,
    assert_same_gradients,
    compiled,
    each_family,
    left_padded,
    no_failed_trials,
    ours_in,
    report_on,
    tokens,
    train_step,
    warnings_of,
)
from ..packed_models import packed_pair, random_packed, saved_for_backward, values_of


@no_failed_trials
@each_family
def test_generate_replays_on_the_packed_kernels(family, device):
    stock, ours = packed_pair(family, device)
    assert_generates_alike(stock, ours, 4, **left_padded(device, 2))
    assert outcome(ours) == "in use, on our kernels alone"
    report = report_on(ours)
    for half in "residual of attention", "feed-forward block and residual", "language-model head":
        assert f"{half}\n    {ours.device} float32, 4-bit affine, 2 tokens: in use" in report
    prompt = tokens(device, 1, 1)
    # That kernel looks up each token's embedding, and must unpack nothing else.
    assert ours_in(lambda: ours.generate(prompt, max_new_tokens=3)).count("unpack") == 3


@no_failed_trials
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "qwen3_5_moe"])
def test_gradients_pass_through_and_nothing_unpacked_is_saved(family, device):
    stock, ours = packed_pair(family, device)
    ids = tokens(device, 3, 14)  # so that no activation has the shape of a weight
    expected = train_step(stock, ids)
    with saved_for_backward() as saved:
        got = ours.train()(input_ids=ids, labels=ids)
    got.loss.backward()
    assert_close(got.loss, expected.loss)
    assert_close(got.logits, expected.logits)
    assert_same_gradients(ours, stock)
    packed = [w for w in ours.parameters() if isinstance(w, mt.nn.PackedWeight)]
    shapes = {w.shape for w in packed} | {w.mT.shape for w in packed}
    shapes -= {w.squeeze(1).shape for w in ours.parameters() if w.dim() == 3 and w.shape[1] == 1}
    assert not [t.shape for t in saved.values() if t.is_floating_point() and t.shape in shapes]
    assert f"are read\n    {ours.device} float32, 4-bit affine, with gradients: in use" in (
        report_on(ours)
    )


@no_failed_trials
@pytest.mark.parametrize(
    "format_", [("symmetric", 6, 16), ("iq4", 4, 32), ("mxfp4", 4, 32), ("nvfp4", 4, 16)], ids=str
)
def test_each_mixture_of_formats_has_its_own_trial(format_):
    stock, ours = packed_pair("qwen3_moe")
    for path, name in [("self_attn.v_proj", "weight"), ("mlp.experts", "down_proj")]:
        dense = stock.model.layers[1].get_parameter(f"{path}.{name}")
        weight = as_parameter(random_packed(dense.shape, *format_), torch.float32)
        set_parameter(ours.model.layers[1].get_submodule(path), name, weight)
        dense.data = values_of(weight)
    assert_generates_alike(stock, ours, 3, says="in use, on our", input_ids=tokens(batch=1))
    kind, bits, _ = format_
    assert report_on(ours).count(f"4-bit affine and {bits}-bit {kind}, 1 token: in use") == 2


@torch.no_grad()
def test_a_trial_catches_a_fusion_that_misreads_packed_weights(monkeypatch):
    def without_offsets(weight):
        packed = stored(weight)
        return packed._replace(offsets=packed.offsets * 0) if packed is not weight else weight

    stored = decode.stored
    monkeypatch.setattr(decode, "stored", without_offsets)
    (stock, ours), ids = packed_pair("llama"), tokens(batch=1, length=1)
    messages = warnings_of(lambda: assert_close(ours(ids).logits, stock(ids).logits))
    assert len(messages) == 2 and all("4-bit affine, 1 token: differs" in m for m in messages)


@no_failed_trials
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_16_bits_and_autocast(dtype, device):
    stock, ours = packed_pair("qwen3_moe", device, rounded=True)
    for ids in tokens(device, 1, 1), tokens(device, 2, 40):
        expected = stock(ids).logits
        with torch.autocast(device, dtype):
            assert_close(ours.float()(ids).logits.float(), expected, 6 * torch.finfo(dtype).eps)
        assert_close(ours.to(dtype)(ids).logits.float(), expected, 6 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_an_unpatched_model_runs_too(implementation):
    stock, ours = packed_pair("qwen3_moe")
    mt.unpatch(ours)
    ours.set_experts_implementation(implementation)
    ids = tokens()
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)


@no_failed_trials
def test_torch_compile_makes_one_graph():
    (stock, ours), ids, graphs = packed_pair("qwen3_moe", num_hidden_layers=1), tokens(), []
    assert_close(train_step(compiled(ours, graphs), ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)
    assert len(graphs) == 1
    assert ours.bfloat16().dtype == torch.bfloat16
