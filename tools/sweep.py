"""Runs every causal language model of transformers small, patched beside stock.

It writes docs/supported.md, or with types named prints their rows.
"""

import argparse
import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import torch_metaltile as mt
from benchmarks.isolation import Outcome, in_processes
from torch_metaltile.launches import all_launches

from .pages.markdown import code, table, text

PAGE = Path(__file__).resolve().parents[1] / "docs" / "supported.md"
MOST_PARAMETERS = 8_000_000
# Relative RMS differences in float32. A gradient is measured against all of them together.
BOUND = 1e-4
VOCAB = 96
# Whichever of these a config has. A window is shorter than the texts.
SMALL: dict[str, Any] = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "ffn_dim"), 64),
    **dict.fromkeys(
        ("head_dim", "global_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "linear_num_key_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    **dict.fromkeys(("rotary_dim", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("sliding_window", "window_size"), 5),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "n_shared_experts", "attn_layer_offset"), 1),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "depth", "mamba_n_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "shared_intermediate_size"), 80),
    **dict.fromkeys(("mamba_d_state", "mamba_chunk_size", "linear_head_dim"), 16),
    **dict.fromkeys(("attn_layer_period", "linear_num_heads", "index_num_heads"), 2),
    "attn_layer_indices": [1, 3],
    "num_kv_shared_layers": 0,
    "intermediate_size": 80,
    "pad_token_id": 0,
    "is_decoder": True,
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
# The words for a fusion, by the start of its description in the report.
WORDS = {
    "norm": "norms",
    "RoPE": "attention",
    "convolution and": "linear attention",
    "short convolution": "convolution",
    "gated activation and expert": "experts",
    "gated activation": "MLP",
    "decode: norm": "decode",
    "head and loss": "loss",
}


def _small(usual: Any, mixed: bool) -> Any:
    """With `mixed`, it has each of its kinds of layer in turn."""
    kind = type(usual)
    known = {*vars(usual), *usual.attribute_map, *inspect.signature(kind).parameters}
    sizes = {
        key: value
        for key, value in SMALL.items()
        if key in known and not isinstance(getattr(kind, key, None), property)
    }
    if vars(usual).get("sliding_window") is None:
        sizes.pop("sliding_window", None)
    if "kv_lora_rank" in known:
        sizes |= LATENT | {"v_head_dim": 16, "num_key_value_heads": 4}
        sizes.pop("head_dim", None)
    if mixed and "layer_types" in known:
        kinds = dict.fromkeys([*(vars(usual).get("layer_types") or ["conv"]), "full_attention"])
        sizes["layer_types"] = ([*kinds] * 4)[:4]
    inner = {key: each for key in usual.sub_configs if (each := getattr(usual, key)) is not None}
    return kind(**sizes, **{key: _small(each, mixed) for key, each in inner.items()})


def build(name: str, mixed: bool = False) -> Any:
    """Raises if the type cannot be built small from its own config."""
    config = _small(transformers.CONFIG_MAPPING[name](), mixed)
    automatic = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if automatic.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = automatic.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def _inputs() -> tuple[Tensor, Tensor]:
    ids = torch.randint(1, VOCAB, (2, 7), generator=torch.Generator().manual_seed(1))
    return ids, (torch.arange(7) >= torch.arange(2)[:, None]).long()


def _logits(model: Any) -> Tensor:
    with torch.no_grad():
        return model.eval()(input_ids=_inputs()[0]).logits


def _gradients(model: Any) -> Tensor:
    ids, _ = _inputs()
    torch.manual_seed(2)  # for dropout
    loss = model.train()(input_ids=ids, labels=ids).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([loss[None], *(each.flatten() for each in gradients)]).detach()


def _generation(model: Any) -> Tensor:
    ids, mask = _inputs()
    options = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    options |= {"eos_token_id": None, "pad_token_id": 0}  # type: ignore[dict-item]
    result = model.eval().generate(ids * mask, attention_mask=mask, max_new_tokens=6, **options)
    return torch.stack(result.logits)


@torch.no_grad()
def launches_for_a_token(model: Any) -> int:
    """Those of a forward call of one token, after a prompt."""
    ids = _inputs()[0][:1].to(model.device)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {name: model.eval()(input_ids=ids, use_cache=True)[name]}
    model(input_ids=ids[:, :1], **cache)
    with all_launches() as launches:
        model(input_ids=ids[:, :1], **cache)
    return len(launches)


def _stock_results(model: Any) -> Iterator[tuple[Any, Any]]:
    """Of the checks that the stock model passes."""
    for check in _logits, _gradients, _generation, launches_for_a_token:
        try:
            result = check(model)
        except Exception:
            continue
        if not isinstance(result, Tensor) or result.isfinite().all():
            yield check, result


def compare(name: str) -> Outcome:
    """Raises where the patched model is wrong, fails a trial, or raises where stock does not."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for mixed in False, True:
        with contextlib.suppress(Exception):
            if _logits(stock := build(name, mixed)).isfinite().all():
                break
    else:
        return {"left_out": True}
    ours, expected = copy.deepcopy(stock), dict(_stock_results(stock))
    report, row = mt.patch(ours), {}
    warnings.simplefilter("error", mt.PatchWarning)
    for check, theirs in expected.items():
        got = check(ours)
        if check is launches_for_a_token:
            row["launches"] = got / theirs
        elif not (got - theirs).norm() <= BOUND * theirs.norm():
            raise AssertionError(f"wrong {check.__name__[1:]}")
    used = [each.fuses for each in report.rows() if any(v.used for v in each.verdicts.values())]
    starts = {next((start for start in WORDS if fuses.startswith(start)), "") for fuses in used}
    generation = str(report).partition("recorded and replayed\n")[2].strip()
    return row | {
        "fused": [word for start, word in WORDS.items() if start in starts],
        "replayed": generation.startswith("in use"),
    }


def row_of(name: str, outcome: Outcome) -> dict[str, str]:
    if "error" in outcome:
        return {"Type": code(name), "Fused": text(f"FAILED: {outcome['error']}")}
    return {
        "Type": code(name),
        "Fused": ", ".join(outcome["fused"]),
        "Replayed": "yes" if outcome["replayed"] else "no",
        "Launches": f"{outcome['launches']:.2f}" if "launches" in outcome else "",
    }


def page_of(outcomes: dict[str, Outcome]) -> str:
    rows = [row_of(name, each) for name, each in outcomes.items() if "left_out" not in each]
    left = ", ".join(code(name) for name, each in outcomes.items() if "left_out" in each)
    return f"""# Supported models

<!-- Written by `python -m tools.sweep`. Do not edit. -->

[`mt.patch`](models.md) takes any model. Below is what it does for each causal language model type
of transformers {transformers.__version__}, built with 4 small layers and random weights, in float32
on a CPU. Each one's logits, gradients and generated logits were within {BOUND:g} of the stock
model's, in relative RMS, wherever the stock model could compute them. A real checkpoint may have
options, such as another activation, that change its row; the report of `mt.patch` tells.

"Decode" is a layer's [halves](models.md#decoding) on our linear ops, and "replayed" is about
[`generate`](generation.md). "Launches" are those of a forward call of one token, as a share of the
stock model's.

{table(rows, left=["Type", "Fused", "Replayed"])}

These could not be built and run small from their own configs:
{left}.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    names = parser.parse_args(arguments).types
    if unknown := {*names} - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"{min(unknown)} is no causal language model type of transformers")
    outcomes = {}
    for name, outcome in in_processes(
        compare, names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), 300
    ):
        outcomes[name] = outcome
        cells = ["left out"] if "left_out" in outcome else row_of(name, outcome).values()
        print(name, " | ".join(cells), flush=True)
    if not names:
        PAGE.write_text(page_of(outcomes), encoding="utf-8")
    return int(any("error" in outcome for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
