"""A bad file gets an error that names it and the cause, before any weight is read."""

import json
import shutil
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metaltile as mt
from torch_metaltile.loading.gguf.reader import read_gguf
from torch_metaltile.loading.weights import Reading

from . import gguf_files
from .checkpoints import edit_config, edit_tensors, small
from .test_gguf_tokenizer import SENTENCEPIECE

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def dense():
    return small("llama")


@pytest.fixture(scope="module")
def originals(dense, tmp_path_factory):
    folder, packed = tmp_path_factory.mktemp("originals"), small("llama")
    gguf_files.save(dense, folder / "a.gguf", lambda _: "Q4_0", SENTENCEPIECE)
    mt.quantize(packed)
    packed.save_pretrained(folder)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "model")


@pytest.fixture
def refused(monkeypatch):
    def check(path, message, error=ValueError):
        monkeypatch.setattr(Reading, "weights", lambda *_: pytest.fail("it read the weights"))
        with pytest.raises(error, match=message):
            mt.load(path)

    return check


def overwrite(file, offset, data):
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(data)


@pytest.mark.parametrize("name", ["a.gguf", "model.safetensors", "config.json"])
@pytest.mark.parametrize("kept", [0, 2, 20, 300, -40, POINTER])
def test_a_file_that_is_cut_short_or_is_a_pointer(name, kept, folder, refused):
    file = folder / name
    file.write_bytes(POINTER.encode() if kept == POINTER else file.read_bytes()[:kept])
    cause = "Git LFS pointer" if kept == POINTER else "cut short"
    refused(file if name == "a.gguf" else folder, f"{name}: .*{cause}")


@pytest.mark.parametrize(
    ("after", "skip"),
    [
        (b"GGUF", 4),  # the count of tensors
        (b"GGUF", 12),  # of keys
        (b"general.architecture", 4),  # a string's length
        (b"tokenizer.ggml.tokens", 8),
        (b"tokenizer.ggml.scores", 8),
        (b"token_embd.weight", 12),  # its rows
        (b"token_embd.weight", 24),  # its offset
    ],
)
def test_a_gguf_header_that_claims_more_than_the_file_holds(after, skip, folder, refused):
    file = folder / "a.gguf"
    overwrite(file, file.read_bytes().index(after) + len(after) + skip, struct.pack("<Q", 1 << 40))
    refused(file, "a.gguf: .*header claims")


def test_a_safetensors_header_that_claims_more_than_the_file_holds(folder, refused):
    overwrite(folder / "model.safetensors", 0, struct.pack("<Q", 1 << 40))
    refused(folder, "model.safetensors: .*header claims")


@settings(max_examples=40)
@given(offset=st.integers(0, 2500), byte=st.sampled_from([0, 1, 9, 127, 255]))
def test_any_damage_to_a_header_is_harmless_or_names_the_file(offset, byte, originals):
    file = shutil.copy(originals / "a.gguf", originals.with_name("damaged.gguf"))
    overwrite(file, offset, bytes([byte]))
    try:
        assert read_gguf(file).recipes
    except ValueError as error:
        assert "damaged.gguf" in str(error)


def test_a_missing_part(dense, tmp_path, refused):
    gguf_files.save(dense, tmp_path / "a.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    shutil.copy(third, second)
    refused(first, f"{second.name}: .*not part 2")
    first.unlink()
    refused(third, f"{first.name}: .*missing", FileNotFoundError)
    refused(third.rename(tmp_path / "b.gguf"), "b.gguf: it is one of 3 parts")
    dense.save_pretrained(tmp_path / "folder", max_shard_size="200KB")
    (last := max((tmp_path / "folder").glob("*.safetensors"))).unlink()
    refused(tmp_path / "folder", f"{last.name}: .*missing", FileNotFoundError)
    (tmp_path / "folder/model.safetensors.index.json").unlink()
    refused(tmp_path / "folder", f"{last.name}: .*missing", FileNotFoundError)


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("llama", {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight is missing"),
        ("llama", {"token_embd.weight": None}, "token_embd.weight is missing"),
        ("llama", {"blk.1.ffn_up.weight": (64, 128)}, r"ffn_up.weight has shape \[64, 128\]"),
        ("llama", {"blk.2.ffn_up.weight": (128, 64)}, "no place for the tensor blk.2.ffn_up"),
        ("llama", {"llama.block_count": 1 << 31}, "claims 2147483648 layers"),
        ("llama", {"llama.embedding_length": 1 << 24}, r"needs \[96, 16777216\]"),
        ("llama", {"llama.attention.key_length": 1 << 30}, "attn_q.weight has shape"),
        ("llama", {"llama.attention.head_count": 0}, "describe no model"),
        ("llama", {"llama.block_count": None}, "key llama.block_count is missing"),
        ("llama", {"llama.block_count": "2"}, "key llama.block_count is no int"),
        ("llama", {"llama.attention.causal": False}, "is not causal"),
        ("mamba\x1b[2J", {}, r"architecture, 'mamba\\x1b\[2J', is unknown"),
    ],
)
def test_a_gguf_that_does_not_fit(architecture, changes, cause, dense, tmp_path, refused):
    entries = gguf_files.keys_of(dense.config) | gguf_files.tensors_of(dense)
    entries |= {
        k: np.ones(v, np.float32) if isinstance(v, tuple) else v for k, v in changes.items()
    }
    tensors = {key: value for key, value in entries.items() if isinstance(value, np.ndarray)}
    keys = {key: value for key, value in entries.items() if isinstance(value, int | float | str)}
    refused(
        gguf_files.write(tmp_path / "a.gguf", architecture, keys, tensors), f"a.gguf: .*{cause}"
    )


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        *((f"{UP}.{part}", None, "is missing") for part in ("weight", "scales", "biases")),
        *(
            (f"{UP}.{part}", lambda t: t[1:], "has shape")
            for part in ("weight", "scales", "biases")
        ),
        (
            f"{UP}.weight",
            lambda t: t[:, 1:],
            r"has shape \[128, 7\], but the model needs \[128, 8\]",
        ),
        (f"{UP}.weight", lambda t: t.view(torch.float32), "has no known format"),
        ("model.norm.weight", None, "is missing"),
        ("model.norm.weight", lambda t: t.to(torch.int8), "is torch.int8"),
        (f"{UP}.bias", lambda _: torch.ones(128), ""),
    ],
)
def test_a_folder_with_a_bad_tensor(name, change, cause, folder, refused):
    edit_tensors(folder, lambda t: t | {name: change(t.get(name))} if change else t.pop(name))
    refused(folder, f"model.safetensors: .*{name} ?{cause}")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "newer"}, "config.json: its architecture, 'newer', is unknown"),
        ({"model_type": "cohere"}, "config.json: its architecture, 'cohere', is unknown"),
        ({"num_hidden_layers": 10**9}, "config.json: it claims 1000000000 layers"),
        ({"hidden_size": "wide"}, "config.json: it describes no model"),
        ({"vocab_size": 10**10}, "model.safetensors: model.embed_tokens.weight has shape"),
        ({"quantization": None, "quantization_config": {"quant_method": "awq"}}, "with awq"),
        ({"quantization": {"metaltile_format": 2}}, "config.json: .*version 2"),
        ({"quantization": {UP: {"bits": 8}}}, r"up_proj.weight has shape \[128, 8\]"),
    ],
)
def test_a_folder_with_a_bad_config(changes, cause, folder, refused):
    edit_config(folder, **changes)
    refused(folder, cause)


def test_nothing_is_unpickled(dense, tmp_path, refused):
    dense.config.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    refused(tmp_path, "pickled")


def test_code_that_a_checkpoint_names_is_not_run(folder, refused):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = ("AutoConfig", "AutoModelForCausalLM")
    code = {"auto_map": dict.fromkeys(classes, "own.Model"), "model_file": "own.py"}
    edit_config(folder, **code, attn_implementation="./own", _attn_implementation_internal="./own")
    assert mt.load(folder, device="cpu").config._attn_implementation == "sdpa"
    edit_config(folder, model_type="own")
    refused(folder, "'own', is unknown")
    own = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    (folder / "vocab.json").write_text("{}")
    with pytest.raises(ValueError, match=r"vocab\.json"):
        mt.load_tokenizer(folder)
    assert not (folder / "ran").exists()


def test_a_folder_without_a_whole_tokenizer(folder):
    with pytest.raises(ValueError, match="holds no tokenizer"):
        mt.load_tokenizer(folder)
    for text, cause in (POINTER, "Git LFS pointer"), ('{"model": {', "cut short"):
        (folder / "tokenizer.json").write_text(text)
        with pytest.raises(ValueError, match=f"tokenizer.json: .*{cause}"):
            mt.load_tokenizer(folder)
