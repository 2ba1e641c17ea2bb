"""How to compare `generate` with the stock model's, and to tell that it replayed."""

import copy
import inspect

import torch
import transformers

import torch_metaltile as mt

from ..models import COMMON, assert_close, report_on

CACHE = (
    "cache"
    if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters
    else "past_key_values"
)
SAMPLING = {
    "do_sample": True,
    "temperature": 1.3,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
}
# Architectures that the tests of `patch` do not have.
UNKNOWN = {
    "gpt2": ("GPT2Config", {}),
    "cohere2": (
        "Cohere2Config",
        {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "starcoder2": ("Starcoder2Config", {"sliding_window": 5}),
}


def unknown_pair(name, device):
    config, own = UNKNOWN[name]
    config = getattr(transformers, config)(**COMMON | own)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    ours = copy.deepcopy(stock)
    mt.patch(ours)
    return stock.to(device), ours.to(device)


def outcome(model):
    """What the report says of the last call of `generate`."""
    lines = report_on(model).split("recorded and replayed\n")[1].splitlines()
    return [line.strip() for line in lines if line.startswith("    ")][-1]


def seeded(model, new=8, **options):
    """The result, and the next random number."""
    torch.manual_seed(5)
    result = model.generate(**{"do_sample": False, "max_new_tokens": new} | options)
    return result, torch.rand(1, device=model.device).item()


def assert_same_caches(got, expected):
    assert type(got) is type(expected) and got.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(got.layers, expected.layers, strict=True):
        assert type(ours) is type(theirs)
        for name in "keys", "values":
            if getattr(theirs, name, None) is not None:
                assert_close(getattr(ours, name), getattr(theirs, name), 1e-4)
        for name in "conv_states", "recurrent_states":
            if hasattr(theirs, name) and getattr(theirs, name)[0] is not None:
                assert_close(getattr(ours, name)[0], getattr(theirs, name)[0], 1e-4)


def assert_generates_alike(stock, ours, new=8, says="in use", **options):
    """Tokens, logits, the cache and the next random number. Returns both results."""
    options = {"return_dict_in_generate": True, "output_logits": True} | options
    (expected, their_draw), (got, our_draw) = (seeded(m, new, **options) for m in (stock, ours))
    assert outcome(ours).startswith(says), outcome(ours)
    assert got.keys() == expected.keys()
    assert got.sequences.tolist() == expected.sequences.tolist() and our_draw == their_draw
    assert_close(torch.stack(got.logits), torch.stack(expected.logits), 1e-4)
    if says.startswith("in use"):
        assert_same_caches(got[CACHE], expected[CACHE])
    return expected, got
