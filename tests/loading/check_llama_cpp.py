"""Against llama.cpp's own tools, which must be on the PATH. Too large an install for every run:

python -m pytest -s tests/loading/check_llama_cpp.py
"""

import io
import json
import pydoc_data.topics
import re
import unicodedata
import warnings

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers

import torch_metaltile as mt
from torch_metaltile.loading.gguf.tokenizer import SPLITTINGS

from ..helpers import run
from ..models import SMOLLM2, VOCAB, each_family
from . import gguf_files, more_gguf_files
from .architectures import LONG_ROPE, each_architecture, model_of, rope
from .checkpoints import small
from .test_gguf_tokenizer import TEXT

# Prose with some code, which every Python has.
PROSE = "\n".join(pydoc_data.topics.topics[name] for name in ("assignment", "types", "compound"))
MIXED = TEXT + "DON'T camelCase/x 1234567+$8 e\u0301 नमस्ते\r\n\r\n   \n" + PROSE[:20000]
CONTEXT, CHUNKS = 256, 8
LETTERS = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<0x0A>", *map(chr, range(35, 31 + VOCAB))],
    "tokenizer.ggml.token_type": [2, 3, 3, 6] + [1] * (VOCAB - 4),
    "tokenizer.ggml.add_space_prefix": False,
}


def their_ids(file, text):
    (source := file.with_suffix(".txt")).write_bytes(text.encode())
    command = "llama-tokenize", "-m", file, "-f", source, "--ids", "--no-escape", "--log-disable"
    return json.loads(run(*command).stdout)


def logits_error(file, *options):
    """For the last token of a text. llama.cpp keeps keys and values in float32 for this."""
    text, exact = "Some:tokens,and+more", ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    run(
        "llama-debug",
        "-m",
        file,
        "-p",
        text,
        *exact,
        *options,
        "--save-logits",
        "--logits-output-dir",
        file.parent,
    )
    expected = torch.from_numpy(np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), "f4"))
    model = mt.load(file, dtype=torch.float32, device="cpu")
    with torch.no_grad():
        got = model(**mt.load_tokenizer(file)(text, return_tensors="pt")).logits[0, -1]
    error = float((got - expected).norm() / expected.norm())
    print(f"relative RMS: {error:.1e}")
    return error


@each_family
def test_llama_cpp_reads_each_architecture_as_we_do(family, tmp_path):
    # llama.cpp has no window for Mistral.
    model = small(family, **{"sliding_window": None} if family == "mistral" else {})
    gguf_files.save(model, tmp_path / "a.gguf", keys=LETTERS)
    assert logits_error(tmp_path / "a.gguf") <= 2e-3


@each_architecture
def test_llama_cpp_reads_each_further_architecture_as_we_do(name, tmp_path):
    # It rounds the ends of gpt-oss's YaRN ramp, and takes every fourth layer of OLMo 3 as full.
    changes = {"gpt_oss": rope(), "olmo3": {"num_hidden_layers": 4, "layer_types": None}}
    more_gguf_files.save(model_of(name, **changes.get(name, {})), tmp_path / "a.gguf", keys=LETTERS)
    assert logits_error(tmp_path / "a.gguf") <= 2e-3


def test_phi_3_within_its_short_rope(tmp_path):
    more_gguf_files.save(model_of("phi3", **LONG_ROPE), tmp_path / "a.gguf", keys=LETTERS)
    assert logits_error(tmp_path / "a.gguf", "-c", 256) <= 2e-3


@pytest.mark.parametrize("kind", ["llama3", "yarn", "linear"])
def test_scaled_rope(kind, tmp_path):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 512} if kind != "linear" else {}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    gguf_files.save(small("llama", rope_parameters=rope), tmp_path / "a.gguf", keys=LETTERS)
    assert logits_error(tmp_path / "a.gguf") <= 2e-3


@pytest.mark.parametrize("recipe", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "IQ4_XS", "IQ3_M"])
def test_what_llama_cpp_quantises_and_splits(recipe, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "linear_value_head_dim": 64}
    model = small("qwen3_5_moe", **sizes, linear_key_head_dim=64)
    gguf_files.save(model, tmp_path / "a.gguf", keys=LETTERS)
    run("llama-quantize", tmp_path / "a.gguf", tmp_path / "b.gguf", recipe)
    run("llama-gguf-split", "--split-max-tensors", 20, tmp_path / "b.gguf", tmp_path / "c")
    stored = gguf.GGUFReader(tmp_path / "b.gguf").tensors
    tensors = {t.name: (t.data, t.tensor_type) if t.tensor_type else None for t in stored}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*widened")
        ours = mt.load(max(tmp_path.glob("c-*")), dtype=torch.float32, device="cpu")
    ids = torch.randint(VOCAB, (2, 12))
    with torch.no_grad():
        got, expected = ours(ids).logits, gguf_files.decoded(model, tensors)(ids).logits
    error = (got - expected).norm() / expected.norm()
    print(f"relative RMS: {error:.1e}")
    assert error <= 1e-2


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2)
    keys = gguf_files.vocabulary_of(transformers.AutoTokenizer.from_pretrained(SMOLLM2), "smollm")
    file = tmp_path_factory.mktemp("smollm2") / "f32.gguf"
    gguf_files.save(model, file, keys=keys)
    return file


@pytest.mark.parametrize("recipe", ["Q4_0", "Q4_K_M"])
def test_smollm2s_ids_and_perplexity(recipe, smollm2):
    run("llama-quantize", smollm2, file := smollm2.with_stem(recipe), recipe)
    ids = mt.load_tokenizer(file)(PROSE).input_ids
    assert ids == their_ids(file, PROSE)
    sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "-t", 1, "--no-escape"
    done = run("llama-perplexity", "-m", file, "-f", file.with_suffix(".txt"), *sizes)
    expected = float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])
    # llama.cpp scores the second half of each chunk.
    chunks = torch.tensor(ids[: CONTEXT * CHUNKS]).view(CHUNKS, CONTEXT)
    model, half = mt.load(file, dtype=torch.float32, device="cpu"), CONTEXT // 2
    with torch.no_grad():
        logits = model(chunks, logits_to_keep=half).logits[:, :-1].flatten(0, 1)
    got = torch.nn.functional.cross_entropy(logits, chunks[:, half + 1 :].flatten()).exp().item()
    print(f"{len(ids)} equal ids; perplexity {got:.3f}, and llama.cpp's {expected:.3f}")
    assert got == pytest.approx(expected, rel=0.01)


def assert_same_ids(folder, keys, text=MIXED):
    keys = gguf_files.keys_of(small("llama").config) | keys
    file = gguf_files.write(folder / "a.gguf", "llama", keys, {})
    assert mt.load_tokenizer(file)(text).input_ids == their_ids(file, text)


@pytest.fixture(scope="module")
def byte_level():
    """Trained without any splitting into words, so that its merges would cross every cut."""
    trained = ByteLevelBPETokenizer()
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [MIXED[start : start + 300] for start in range(0, len(MIXED), 200)] + [MIXED[:150]] * 9
    trained.train_from_iterator(pieces, 3000, special_tokens=["<s>", "<|im_start|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<s>"
    )


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_each_way_of_splitting_text(pre, byte_level, tmp_path):
    # We have the makers' own patterns. llama.cpp's stand-ins take no accent as part of a word.
    text = "".join(
        c for c in MIXED if pre not in ("tekken", "gpt-4o") or unicodedata.category(c)[0] != "M"
    )
    assert_same_ids(tmp_path, gguf_files.vocabulary_of(byte_level, pre), text)


@pytest.mark.parametrize("kind", ["prefix", "no prefix", "phi3", "gemma4"])
def test_sentencepiece(kind, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=2000,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=["<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(len(pieces)))
    types = 1 + np.dot(
        [1, 2, 5], [pieces.is_unknown(ids), pieces.is_control(ids), pieces.is_byte(ids)]
    )
    keys = {
        "model": "llama",
        "tokens": pieces.id_to_piece(ids),
        "scores": pieces.get_score(ids),
        "token_type": types.tolist(),
        "bos_token_id": 1,
        "add_space_prefix": kind in ("prefix", "phi3"),
    }
    if kind == "gemma4":
        known = dict.fromkeys(keys["tokens"])
        cuts = ((t[:n], t[n:]) for t in known for n in range(1, len(t)))
        keys |= {
            "model": kind,
            "merges": [f"{a} {b}" for a, b in cuts if a in known and b in known],
        }
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert_same_ids(tmp_path, keys | {"general.name": kind})
