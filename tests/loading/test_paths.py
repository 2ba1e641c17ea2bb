"""A path works as people give it."""

import shutil

import huggingface_hub
import pytest

import torch_metaltile as mt
from torch_metaltile import machine

from . import gguf_files
from .checkpoints import assert_same_logits, small
from .test_gguf_tokenizer import SENTENCEPIECE


@pytest.fixture(scope="module")
def dense():
    return small("llama", num_hidden_layers=1)


@pytest.fixture(scope="module")
def home(dense, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for folder in "my [models]", "split/Q8_0", "several":
        (home / folder).mkdir(parents=True)
    file = home / "my [models]/A b.GGUF"
    gguf_files.save(dense, file, keys=SENTENCEPIECE)
    gguf_files.write(home / "my [models]/mmproj-F16.gguf", "clip", {}, {})
    (home / "my [models]/._A b.GGUF").write_text("macOS leaves these")
    gguf_files.save(dense, home / "split/Q8_0/a.gguf", keys=SENTENCEPIECE, split_max_tensors=5)
    gguf_files.save(dense, home / "several/two.gguf", keys=SENTENCEPIECE, split_max_tensors=5)
    shutil.copy(file, home / "several/one.gguf")
    dense.save_pretrained(home / "folder")
    mt.load_tokenizer(file).save_pretrained(home / "folder")
    (home / "link").symlink_to("folder")
    (home / "link.gguf").symlink_to("split/Q8_0/a-00002-of-00003.gguf")
    (home / "tuned.safetensors").symlink_to("folder/model.safetensors")
    (home / "split/model.safetensors").symlink_to("../tuned.safetensors")
    (home / "dangling").symlink_to("nowhere")
    # As in the Hub's cache, where only the links have names.
    (home / "snapshot").mkdir()
    for number, part in enumerate((home / "split/Q8_0").iterdir()):
        (home / "snapshot" / part.name).symlink_to(shutil.copy(part, home / f"blob{number}"))
    return home


@pytest.mark.parametrize(
    ("path", "file"),
    [
        ("~/my [models]/A b.GGUF", None),
        ("my [models]/", None),
        ("split", None),
        ("split/Q8_0/a-00003-of-00003.gguf", None),
        ("split", "a-00002-of-00003.gguf"),
        ("snapshot/a-00002-of-00003.gguf", None),
        ("link.gguf", None),
        ("several", "one.gguf"),
        ("./link/", None),
        ("folder/model.safetensors", None),
        ("tuned.safetensors", None),
        ("split/model.safetensors", None),
    ],
)
def test_a_path_loads(path, file, home, dense, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    assert_same_logits(mt.load(path, file=file, device="cpu"), dense)
    assert mt.load_tokenizer(path, file=file).bos_token == "<s>"


def test_auto_is_the_best_device_and_an_absent_one_is_named(home):
    present = machine.devices()
    assert mt.load(home / "folder", device="auto").device.type == present[0]
    for absent in {"cuda", "mps"} - set(present):
        with pytest.raises(ValueError, match=f"'{absent}' cannot be used"):
            mt.load(home / "folder", device=absent)


def test_a_folder_with_several_lists_them(home):
    listing = r"\n  one\.gguf\n  two-00001-of-00003\.gguf$"
    with pytest.raises(ValueError, match=f"several GGUF files.*file=.*{listing}"):
        mt.load(home / "several")
    with pytest.raises(FileNotFoundError, match=f"no file three.gguf.*{listing}"):
        mt.load(home / "several", file="three.gguf")


@pytest.mark.parametrize(
    ("path", "options", "error", "cause"),
    [
        ("./absent", {}, FileNotFoundError, "no such file or folder"),
        ("absent.gguf", {}, FileNotFoundError, "no such file or folder"),
        ("~nouser/model", {}, FileNotFoundError, "no such file or folder"),
        ("folder", {"device": "gpu"}, ValueError, "'gpu' cannot be used; this machine has: .*cpu"),
        ("folder", {"device": "cuda:99"}, ValueError, "'cuda:99' cannot be used"),
        ("folder", {"device": "xla"}, ValueError, "'xla' cannot be used"),
        ("dangling", {}, FileNotFoundError, "links to a file that does not exist"),
        ("", {}, ValueError, "empty"),
        ("my [models]/mmproj-F16.gguf", {}, ValueError, "vision tower"),
        ("folder", {"revision": "v1"}, ValueError, "revision is for a Hub name"),
        ("link.gguf", {"file": "a"}, ValueError, "not a folder"),
        ("folder", {"bits": 7}, ValueError, "bits must be"),
        ("folder", {"dtype": "int8"}, ValueError, "dtype must be"),
    ],
)
def test_a_wrong_path_or_option_is_named(path, options, error, cause, home, monkeypatch):
    monkeypatch.chdir(home)
    with pytest.raises(error, match=cause):
        mt.load(path, **options)


def test_only_the_chosen_file_of_a_repository_is_downloaded(home, dense, tmp_path, monkeypatch):
    names = sorted(path.name for path in (home / "several").iterdir())

    def listing(repository, revision):
        assert (repository, revision) == ("some/one", "v2")
        return names

    def download(repository, revision, allow_patterns, local_files_only=False):
        assert (repository, revision) == ("some/one", "v2")
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(home / "several" / name, tmp_path)
        return str(tmp_path)

    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    where = {"file": names[2], "revision": "v2"}
    mt.load_tokenizer("some/one", **where)
    assert [path.name for path in tmp_path.iterdir()] == names[1:2]
    assert_same_logits(mt.load("some/one", **where, device="cpu"), dense)
    assert sorted(path.name for path in tmp_path.iterdir()) == names[1:]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert_same_logits(mt.load("some/one", **where, device="cpu"), dense)
