"""Chats with a model. A prompt that is piped in gets one answer, alone on standard output."""

import argparse
import contextlib
import io
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from .. import machine
from ..loading.checkpoint import bad, blaming, printable
from ..loading.load import load, load_tokenizer
from ..loading.locate import expanded, is_hub_name
from ..manifest.expressions import FLOATS
from ..ops.packed_format import BITS

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from .conversation import Answer, Conversation

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def _within(kind: type, least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (least <= (value := kind(text)) <= most and math.isfinite(value)):
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"it must be {bounds}")
        return value

    return number


def _text(argument: str) -> str:
    """Python keeps bytes that are not UTF-8 as surrogates, which tokenizers refuse."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m torch_metaltile chat", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hub name, a folder or a GGUF file")
    add("--file", help="which GGUF of a folder or Hub repository")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--adapter", metavar="NAME_OR_FOLDER", help="a PEFT adapter")
    add("--bits", type=int, choices=BITS, help="pack dense weights as they are read")
    add("--dtype", choices=FLOATS, help="by default the checkpoint's")
    add("--device", choices=["auto", *machine.devices()], help="by default the best one")
    add("--system", type=_text, help="the system prompt")
    add("--prompt", type=_text, help="answer this, followed by any piped text, and exit")
    add("--tokens", "--max-tokens", type=_within(int, 1), default=4096, help="in an answer at most")
    add = parser.add_argument_group("sampling; by default as the checkpoint says").add_argument
    add("--temperature", type=_within(float, 0), help="0 takes the likeliest token")
    add("--top-k", type=_within(int, 0), help="0 for no limit")
    add("--top-p", type=_within(float, 0, 1))
    add("--min-p", type=_within(float, 0, 1))
    add("--repetition-penalty", type=_within(float, 0.01), help="1 for none")
    add("--seed", type=_within(int, 0, 2**63))
    return parser


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    if given:
        given = {"do_sample": False} if options.temperature == 0 else given | {"do_sample": True}
    if options.repetition_penalty is not None:
        given["repetition_penalty"] = options.repetition_penalty
    return given


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)


def _adapter_folder(name: str) -> Path:
    """Without its safetensors file, PEFT would unpickle another."""
    from ..loading.safetensor_files import read_json, tensors_in

    folder = expanded(name)
    if not folder.exists():
        if not is_hub_name(name):
            raise bad(name, "there is no such folder")
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(name, allow_patterns=list(_ADAPTER_FILES)))
        except Exception as error:  # Its HTTP library's errors have no base in common with its own.
            cause = "there is no such folder, and no such adapter could be fetched from the Hub"
            raise bad(name, f"{cause} ({type(error).__name__})") from error
    for file in _ADAPTER_FILES:
        if not (folder / file).is_file():
            raise bad(name, f"it has no {file}")
    read_json(folder / _ADAPTER_FILES[0])
    tensors_in([folder / _ADAPTER_FILES[1]])  # which raises for a damaged file
    return folder


def _with_adapter(model: "PreTrainedModel", folder: Path) -> "PreTrainedModel":
    from peft import PeftModel

    with blaming(folder, "the adapter does not fit this model"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(model, str(folder), torch_device="cpu").eval()


def _start(options: argparse.Namespace) -> "Conversation":
    where = {"file": options.file, "revision": options.revision}
    _note(f"Loading {options.model}")
    adapter = None if options.adapter is None else _adapter_folder(options.adapter)
    tokenizer = load_tokenizer(options.model, **where)
    columns = TextColumn("Reading weights"), BarColumn(), DownloadColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.start()  # Not before, since a download has bars of its own.
        bar.update(task, completed=done, total=total)

    how = {"dtype": options.dtype, "device": options.device, "bits": options.bits}
    try:
        model = load(options.model, **where, **how, progress=advance)
    finally:
        if bar.live.is_started:
            bar.stop()
    if adapter:
        model = _with_adapter(model, adapter)
    dtype = str(model.dtype).removeprefix("torch.")
    _note(f"Running in {dtype}, on {machine.describe(model.device.type)}")
    if not tokenizer.chat_template:
        _note("It has no chat template, so it will continue your text.")
    from .conversation import Conversation

    return Conversation(model, tokenizer, options.system, options.tokens, _sampling(options))


@contextlib.contextmanager
def _interruptible(conversation: "Conversation") -> Iterator[None]:
    """Ctrl-C waits for the next token, where the cache is whole. A second one does not."""

    def interrupt(*_: object) -> None:
        if conversation.should_stop:
            raise KeyboardInterrupt
        conversation.should_stop = True

    conversation.should_stop = False
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _summary(answer: "Answer") -> str:
    rate = (
        "" if answer.tokens_a_second is None else f", {answer.tokens_a_second:.1f} tokens a second"
    )
    parts = [
        f"{answer.tokens} token{'s' * (answer.tokens != 1)}{rate}",
        f"{answer.cached_tokens} of the prompt's {answer.prompt_tokens} were cached",
    ]
    if answer.forgotten:
        parts.append(f"earliest turns forgotten, to fit the context: {answer.forgotten}")
    return f"[{'; '.join([*parts, answer.cut] if answer.cut else parts)}]"


def _answer(conversation: "Conversation", question: str) -> bool:
    from jinja2 import TemplateError

    try:
        with _interruptible(conversation):
            answer = conversation.ask(question, _show)
    except TemplateError as error:
        _note(f"The model's chat template refuses this conversation: {error}")
        return False
    except ValueError as error:
        _note(f"No answer: {error}")
        return False
    _show("\n")
    _note(_summary(answer))
    return True


def _converse(conversation: "Conversation") -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and a history)
    _note("Ctrl-C ends an answer, and Ctrl-D the chat.")
    while True:
        try:
            if question := input("\n> ").strip():
                _answer(conversation, question)
        except KeyboardInterrupt:
            _note("\nCtrl-D ends the chat.")
        except EOFError:
            return _show("\n")


def _prompt(given: str | None) -> str | None:
    """The argument and then the piped text, or None for a conversation."""
    if sys.stdin is not None and sys.stdin.isatty():
        return given
    piped = "" if sys.stdin is None else sys.stdin.read().rstrip("\r\n")
    return "\n\n".join(part for part in (given, piped) if part)


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        prompt = _prompt(options.prompt)
        if any(text is not None and not text.strip() for text in (options.prompt, prompt)):
            parser.error("the prompt is empty")
        try:
            conversation = _start(options)
        except (ImportError, OSError, ValueError) as error:
            _note(str(error))
            return 1
        if options.seed is not None:
            torch.manual_seed(options.seed)
        if prompt is not None:
            return 0 if _answer(conversation, prompt) else 1
        _converse(conversation)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`. Python would fail again, flushing at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
