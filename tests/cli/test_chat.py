"""`python -m torch_metaltile chat`."""

import io
import os
import re
import signal
import sys

import huggingface_hub
import peft
import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.__main__ import main
from torch_metaltile.cli import chat
from torch_metaltile.cli.conversation import Conversation

from ..loading import gguf_files
from ..loading.checkpoints import small

# As in Qwen3's template, an answer loses its thoughts, here its first characters, at the next turn.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content[THOUGHTS:] if m.role == 'assistant' else m.content }}|{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CHARACTERS = ["▁", *map(chr, range(33, 123)), "|", "\x1b", "<0xC3>", "<0xA9>", "</s>"]
VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": CHARACTERS,
    "tokenizer.ggml.token_type": [1] * 93 + [6, 6, 3],
    **{f"tokenizer.ggml.{role}_token_id": 95 for role in ("bos", "eos", "unknown")},
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.chat_template": TEMPLATE.replace("THOUGHTS", "0"),
}
# Bytes need not spell a character, and so need not be the same tokens when they are read back.
PLAIN = {"do_sample": False, "suppress_tokens": [93, 94, 95]}


def saved(folder, family="llama", **changes):
    gguf_files.save(small(family, **changes), folder / "a.gguf", lambda _: "Q8_0", VOCABULARY)
    return folder / "a.gguf"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    torch.manual_seed(0)
    return saved(tmp_path_factory.mktemp("chat"))


def conversation_with(file, thoughts=0, tokens=8, sampling=PLAIN):
    model, tokenizer = mt.load(file, dtype=torch.float32, device="cpu"), mt.load_tokenizer(file)
    tokenizer.chat_template = TEMPLATE.replace("THOUGHTS", str(thoughts))
    return Conversation(model, tokenizer, "Be brief", tokens, sampling)


def without_a_cache(conversation, tokens=8):
    """The last answer, had it been made afresh."""
    tokenizer, messages = conversation.tokenizer, conversation.system + conversation.messages[:-1]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    text = conversation.model.generate(**inputs, max_new_tokens=tokens, **PLAIN)
    return tokenizer.decode(text[0, inputs.input_ids.shape[1] :])


@pytest.mark.parametrize("thoughts", [0, 3])
@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3_5"])
def test_the_cache_is_kept_as_far_as_the_template_allows(family, thoughts, tmp_path):
    conversation = conversation_with(saved(tmp_path, family), thoughts)
    before = None
    for question in "One", "Two", "Three":
        pieces = []
        answer = conversation.ask(question, pieces.append)
        assert len(pieces) == 8 and "".join(pieces) == without_a_cache(conversation)
        if before and not thoughts:
            assert answer.cached_tokens == before.prompt_tokens + 7
        elif before:
            # A window or a recurrent state goes back to the end of the question.
            assert answer.cached_tokens >= before.prompt_tokens - (0 if family == "qwen3" else 2)
        before = answer


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_ends_the_answer_and_the_chat_goes_on(presses, file):
    conversation, pieces = conversation_with(file), []

    def show(piece):
        pieces.append(piece)
        for _ in range(presses if len(pieces) == 3 else 0):
            signal.raise_signal(signal.SIGINT)

    with chat._interruptible(conversation):
        first = conversation.ask("One", show)
    assert (first.tokens, first.cut) == (3, "interrupted")
    assert conversation.messages[-1]["content"] == "".join(pieces)
    with chat._interruptible(conversation):
        second = conversation.ask("Two", show)
    assert second.cached_tokens == (first.prompt_tokens + 2 if presses == 1 else 0)
    assert "".join(pieces[3:]) == without_a_cache(conversation)


def test_a_character_of_two_tokens_comes_whole_and_a_stop_token_not_at_all(file):
    bias = [[[93], 50.0], [[93, 94], 99.0], [[94, 95], 99.0]]
    pieces = []
    answer = conversation_with(file, sampling={"sequence_bias": bias}).ask("Hi", pieces.append)
    assert (pieces, answer.tokens, answer.cut) == (["é"], 3, None)


def test_a_full_context_forgets_the_oldest_turns(tmp_path):
    conversation = conversation_with(saved(tmp_path, max_position_embeddings=52))
    assert [conversation.ask("Hello", len).forgotten for _ in range(3)] == [0, 0, 1]
    with pytest.raises(ValueError, match="the prompt has 76 tokens"):
        conversation.ask("x" * 60, len)
    assert conversation.messages[-1]["content"] == without_a_cache(conversation)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, typed=None, piped="Hello\n"):
        stdin = io.StringIO(piped if typed is None else typed)
        stdin.isatty = lambda: typed is not None
        monkeypatch.setattr(sys, "stdin", stdin)
        words = ["--device", "cpu", "chat", "--dtype=float32", "--tokens=8", *map(str, arguments)]
        monkeypatch.setattr(sys, "argv", ["torch_metaltile", *words])
        return main(), *capsys.readouterr()

    return run


def test_a_piped_prompt_gets_only_the_answer_on_standard_output(command, file):
    status, answer, notes = command(file, "--system", "Be brief")
    pieces = []
    conversation_with(file, sampling={}).ask("Hello", pieces.append)
    assert (status, answer) == (0, chat.printable("".join(pieces)) + "\n")
    assert "Reading weights" in notes and re.search(r"[\d.]+ tokens a second", notes)
    assert command(file, "--system", "Be brief", "--prompt", "Hello", piped="")[1] == answer


def test_a_prompt_comes_before_piped_text_and_need_not_be_utf_8(command, file, monkeypatch):
    asked = []
    monkeypatch.setattr(
        chat, "_answer", lambda c, text: asked.append((c.system[0]["content"], text))
    )
    bad = os.fsdecode(b"caf\xe9")
    command(file, "--device=auto", "--system", bad, "--prompt", bad, piped="The text\n")
    assert asked == [("caf\ufffd", "caf\ufffd\n\nThe text")]


@pytest.mark.parametrize("name", ["./absent", "~nouser/adapter", "out/absent"])
def test_a_missing_adapter_is_named(name, command, file, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("the Hub's own words")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    status, _, notes = command(file, "--adapter", name)
    assert status == 1 and f"cannot load {name}: there is no such folder" in notes
    assert ("Hub" in notes) == (name == "out/absent") and "own words" not in notes


def test_typed_lines_are_turns(command, file):
    status, _, notes = command(file, typed="One\n\nTwo\n")
    cached = [int(count) for count in re.findall(r"(\d+) of the prompt's", notes)]
    assert status == 0 and len(cached) == 2 and cached[0] == 0 and cached[1] >= len("u:One|a:")


def test_sampling_flags(command, file):
    greedy = command(file, "--temperature", 0)[1]
    one, again, other = (command(file, "--temperature", 3, "--seed", n)[1] for n in (1, 1, 2))
    assert one == again and len({greedy, one, other}) == 3
    assert command(file, "--temperature", 3, "--top-k", 1)[1] == greedy


def test_a_models_text_stays_text(command, file, monkeypatch):
    bias = [[[CHARACTERS.index("\x1b")], 50.0]]
    for first, second in "\x1b[", "[b", "b]":
        bias.append([[CHARACTERS.index(first), CHARACTERS.index(second)], 99.0])
    monkeypatch.setattr(chat, "_sampling", lambda _: {"sequence_bias": bias})
    assert command(file)[1] == r"\x1b[b]" * 2 + "\n"


def test_an_adapter_changes_the_answer(command, file, tmp_path):
    conversation, pieces = conversation_with(file, sampling={}), []
    lora = peft.LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False)
    peft.get_peft_model(conversation.model, lora).eval().save_pretrained(tmp_path)
    conversation.ask("Hello", pieces.append)
    answer = command(file, "--system", "Be brief", "--adapter", tmp_path)[1]
    assert answer == chat.printable("".join(pieces)) + "\n"
    assert answer != command(file, "--system", "Be brief")[1]
    status, _, notes = command(saved(tmp_path, num_hidden_layers=3), "--adapter", tmp_path)
    assert status == 1 and "the adapter does not fit" in notes
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    assert f"{weights}: it is cut short" in command(file, "--adapter", tmp_path)[2]
    weights.rename(tmp_path / "adapter_model.bin")
    assert "no adapter_model.safetensors" in command(file, "--adapter", tmp_path)[2]


def test_bad_input_gets_a_plain_error(command, file, capsys):
    status, answer, notes = command("./absent")
    assert (status, answer) == (1, "") and notes.endswith("there is no such file or folder\n")
    for arguments, cause in (["--top-p=2"], "from 0 to 1"), (["--prompt", " "], "prompt is empty"):
        with pytest.raises(SystemExit, match="2"):
            command(file, *arguments)
        assert cause in capsys.readouterr().err


def test_the_model_command_takes_a_packed_checkpoint(file, monkeypatch, capsys):
    words = ["--model", str(file), "--device", "cpu", "--dtype", "float32", "--tokens", "4"]
    monkeypatch.setattr(sys, "argv", ["torch_metaltile", *words])
    assert main() == 0
    assert "The text is the same." in capsys.readouterr().out
