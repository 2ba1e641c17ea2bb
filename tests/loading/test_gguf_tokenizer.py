"""A GGUF's tokenizer, stop tokens and chat template."""

import pytest
import torch
import transformers

import torch_metaltile as mt

from ..models import SMOLLM2
from . import gguf_files
from .checkpoints import small

TEXT = "  It's 12345 o'clock,\n\n\tand naïve 東京 🙂!!  <|im_start|>x<|im_end|> \n"
PIECES = ["<unk>", "<s>", "</s>", "<end_of_turn>", "<think>", "<0xC3>", "<0xA9>", "<|end|>"]
PIECES += ["▁", "a", "b", "c", "ab", "bc", "▁a"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.token_type": [2, 3, 3, 3, 4, 6, 6, 1] + [1] * 7,
    "tokenizer.ggml.scores": [0.0] * 12 + [-2.0, -1.0, -3.0],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}


def tokenizer_of(path, keys):
    return mt.load_tokenizer(gguf_files.write(path / "a.gguf", "llama", keys, {}))


def test_smollm2_has_its_own_ids_text_and_template(tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    ours = tokenizer_of(tmp_path, gguf_files.vocabulary_of(theirs, "smollm"))
    ids = ours(TEXT).input_ids
    assert ids == theirs(TEXT).input_ids and ours.decode(ids) == TEXT
    assert (len(ours), ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    chat = [{"role": "user", "content": TEXT}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokenizer = tokenizer_of(tmp_path, SENTENCEPIECE)
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in tokenizer, mt.load_tokenizer(tmp_path / "saved"):
        ids = each("abc é<think><end_of_turn>").input_ids
        expected = ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "<think>", "<end_of_turn>"]
        assert [PIECES[number] for number in ids] == expected
        assert each.decode(ids, skip_special_tokens=True) == "abc é<think>"


def test_the_files_flags_and_named_templates_hold(tmp_path):
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    keys = {f"tokenizer.ggml.{key}": value for key, value in flags.items()}
    keys |= {"tokenizer.chat_templates": ["rag"], "tokenizer.chat_template.rag": "r"}
    tokenizer = tokenizer_of(tmp_path, SENTENCEPIECE | keys | {"tokenizer.chat_template": "d"})
    assert tokenizer.convert_ids_to_tokens(tokenizer("ab").input_ids) == ["ab", "</s>"]
    assert tokenizer.chat_template == {"default": "d", "rag": "r"}


def test_generate_stops_at_the_end_of_a_turn(tmp_path):
    keys = SENTENCEPIECE | {"tokenizer.ggml.eom_token_id": 4, "general.sampling.temp": 0.6}
    gguf_files.save(small("llama"), tmp_path / "a.gguf", keys=keys)
    model = mt.load(tmp_path / "a.gguf", device="cpu")
    config = model.generation_config
    assert (config.eos_token_id, config.do_sample, config.temperature) == ([2, 4, 3], True, 0.6)
    text = model.generate(torch.tensor([[1]]), max_new_tokens=5, sequence_bias=[[[3], 99.0]])
    assert text.tolist() == [[1, 3]]


def test_gpt_oss_goes_on_after_its_thoughts(tmp_path):
    tokens = {"tokens": ["<|end|>", "<|call|>", "<|return|>"], "token_type": [3, 3, 3]}
    keys = SENTENCEPIECE | {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    gguf_files.save(small("llama"), tmp_path / "a.gguf", keys=keys)
    assert mt.load(tmp_path / "a.gguf", device="cpu").generation_config.eos_token_id == [2, 1]


def test_gemma_4_lists_its_merges_and_phi_3_strips(tmp_path):
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["a b", "b c"]}
    for changes, expected in (
        (keys, ["<s>", "ab", "c", "<think>", "▁", "b"]),
        ({"general.name": "Phi3"}, ["<s>", "▁a", "bc", "<think>", "▁", "b"]),
    ):
        text = "abc<think> b" if changes is keys else "abc<think>\n b"
        ids = tokenizer_of(tmp_path, SENTENCEPIECE | changes)(text).input_ids
        assert [PIECES[number] for number in ids] == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "holds no tokenizer"),
        (SENTENCEPIECE | {"tokenizer.ggml.model": "rwkv"}, "'rwkv', is unknown"),
        (SENTENCEPIECE | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "x"}, "'x', is un"),
        (SENTENCEPIECE | {"tokenizer.ggml.token_type": [1]}, "tokenizer is damaged"),
    ],
)
def test_a_tokenizer_that_would_be_a_guess_is_refused(keys, cause, tmp_path):
    with pytest.raises(ValueError, match=f"a.gguf: .*{cause}"):
        tokenizer_of(tmp_path, keys)
