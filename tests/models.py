"""A small random model of each family, and how to compare it with its patched copy."""

import copy
import warnings

import pytest
import torch
import transformers

import torch_metaltile as mt
from torch_metaltile.patching import Report

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 96
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 48}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = WINDOWS | {
    "num_hidden_layers": 4,
    "layer_types": WINDOWS["layer_types"] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 2.0,
}
FAMILIES = {
    "llama": ("LlamaConfig", {}),
    "mistral": ("MistralConfig", {"sliding_window": 4}),
    "qwen2": ("Qwen2Config", {}),
    "qwen3": ("Qwen3Config", {}),
    "qwen3_moe": ("Qwen3MoeConfig", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("Qwen3NextConfig", SHARED | HYBRID),
    "qwen3_5": ("Qwen3_5TextConfig", HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", SHARED | HYBRID),
    "gemma3": (
        "Gemma3TextConfig",
        WINDOWS,
    ),
}
# Read by their structure. They have fewer tests, in tests/patching/test_architectures.py.
MORE_FAMILIES = {
    "gemma2": (
        "Gemma2Config",
        WINDOWS
        | {
            "attn_implementation": "eager",  # transformers 5.17's SDPA would drop the cap
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 16,
        },
    ),
    "gemma4": (
        "Gemma4TextConfig",
        GEMMA4
        | {
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB,
        },
    ),
    "gemma4_moe": (
        "Gemma4TextConfig",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
    ),
    "gpt_oss": (
        "GptOssConfig",
        WINDOWS
        | {
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "intermediate_size": 32,
            "swiglu_limit": 1.0,
        },
    ),
    "phi3": ("Phi3Config", {"sliding_window": 4, "partial_rotary_factor": 0.5}),
    "glm4": ("Glm4Config", {}),
    "glm4_moe": (
        "Glm4MoeConfig",
        {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    ),
    "granite": (
        "GraniteConfig",
        {
            "residual_multiplier": 0.3,
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3.0,
            "logits_scaling": 4.0,
        },
    ),
    "olmo2": ("Olmo2Config", {}),
    "olmo3": ("Olmo3Config", WINDOWS),
    "smollm3": ("SmolLM3Config", {"no_rope_layer_interval": 2}),
    "lfm2": (
        "Lfm2Config",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "mixtral": (
        "MixtralConfig",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 32},
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES)
# A failed trial would otherwise pass every comparison with the stock model.
no_failed_trials = pytest.mark.filterwarnings("error::torch_metaltile.PatchWarning")


def build(family, device="cpu", dtype=torch.float32, *, rounded=False, **changes):
    """With `rounded`, or in 16 bits, the model is for comparisons that allow for rounding."""
    name, own = (FAMILIES | MORE_FAMILIES)[family]
    config = getattr(transformers, name)(**copy.deepcopy(COMMON | own | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.dim() == 1 else 0.1)
        if (rounded or dtype.itemsize == 2) and hasattr(config, "num_experts_per_tok"):
            _keep_routers_from_ties(model)
    return model.to(device, dtype).eval()


def _keep_routers_from_ties(model):
    """Rounding tips a near tie either way, and the token's result with it.

    So the routers read one channel alone, whose sign each token fixes and no layer changes.
    """
    table = model.get_input_embeddings().weight.mul_(10)
    table[:, 0] = 2 - 4 * (torch.arange(len(table)) % 2)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj", "down_proj.weight")):
            parameter[..., 0, :] = 0
        elif name.endswith("post_attention_layernorm.weight"):
            parameter[0] = 1
        elif name.endswith(("mlp.gate.weight", "mlp.router.weight")):
            parameter.zero_()[:, 0] = torch.randperm(len(parameter)) / 4


def pair(family, device="cpu", dtype=torch.float32, *, rounded=False, **changes):
    """A stock model and a copy of it, which is patched before it moves to the device."""
    stock = build(family, rounded=rounded or dtype.itemsize == 2, **changes)
    ours = copy.deepcopy(stock)
    mt.patch(ours)
    return stock.to(device, dtype), ours.to(device, dtype)


def report_on(model):
    return str(Report(model))


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if each.category is mt.PatchWarning]


def tokens(device="cpu", batch=2, length=7):
    return torch.randint(1, VOCAB, (batch, length)).to(device)


def left_padded(device, batch=3, length=6):
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] % length).long()
    ids = tokens("cpu", batch, length) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def assert_close(got, expected, bound=1e-5):
    """In relative RMS."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    assert (got - expected).norm() <= bound * expected.norm()


def assert_same_gradients(ours, stock, bound=1e-4):
    expected = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    got = {name: p.grad for name, p in ours.named_parameters() if p.grad is not None}
    assert expected and got.keys() == expected.keys()
    for name in expected:
        assert_close(got[name], expected[name], bound)


def train_step(model, ids, **options):
    output = model.train()(input_ids=ids, labels=ids, **options)
    output.loss.backward()
    return output


def greedy(model, new=4, **inputs):
    with warnings.catch_warnings():
        warnings.simplefilter("error", mt.PatchWarning)
        return model.generate(**inputs, max_new_tokens=new, do_sample=False).tolist()


def ours_in(call):
    """The names of our kernels that a call launches, once its trials are over."""
    call()
    with mt.record_launches() as launches:
        call()
    return " ".join(launch.kernel for launch in launches)


def compiled(model, graphs):
    """As one graph, whose code is added to `graphs`."""

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)
