"""Builds a tokenizer from a GGUF's vocabulary, which splits text as llama.cpp does."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from ..checkpoint import bad, blaming
from .file import File

TOKENS = "tokenizer.ggml.tokens"
# Files name one end of text, and often not the token that ends a chat's turn.
_STOPS = {
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>", "</s>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
}
# Where the second token ends a text, the first does not: it ends gpt-oss's thoughts, or is HTML.
_UNLESS = {"<|end|>": "<|return|>", "</s>": "<eos>"}
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words, within which it merges."""

    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whatever the merges would make of it.
    whole_words: bool = False
    adds_bos: bool = False


def _words(letter: str, other: str, digits: str) -> tuple[str]:
    spaces = r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return (rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}| ?{other}+[\r\n]*|{spaces}",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str, digits: str) -> tuple[str]:
    words = f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"
    rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return ("|".join([*(rf"[^\r\n\p{{L}}\p{{N}}]?{w}{ending}" for w in words), digits, rest]),)


_THREE_DIGITS = _words(r"\p{L}", r"[^\s\p{L}\p{N}]", r"\p{N}{1,3}")
# By the names that `tokenizer.ggml.pre` may have.
_SPLITTINGS = {
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 olmo mpt": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone": Splitting((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2": Splitting(_THREE_DIGITS, True, True),
    "smaug-bpe dbrx glm4 chatglm-bpe": Splitting(_THREE_DIGITS),
    "tekken": Splitting(_cased_words("", r"\p{N}"), True, True),
    "gpt-4o": Splitting(_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen megrez": Splitting(_words(r"\p{L}", r"[^\s\p{L}\p{N}]", r"\p{N}")),
    "qwen35": Splitting(_words(r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]", r"\p{N}")),
}
SPLITTINGS = {name: value for names, value in _SPLITTINGS.items() for name in names.split()}


def token_id(file: File, role: str, vocab_size: int) -> int | None:
    is_sentencepiece = file.get("tokenizer.ggml.model", str, None) == "llama"
    usual = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    number = file.get(f"tokenizer.ggml.{role}_token_id", int, usual.get(role, -1))
    return number if 0 <= number < vocab_size else None


def stop_tokens(file: File, vocab_size: int) -> list[int]:
    stops = [token_id(file, role, vocab_size) for role in ("eos", "eot", "eom")]
    if TOKENS in file:
        types = file.get("tokenizer.ggml.token_type", list, [])
        named = {
            token: number
            for number, token in enumerate(file.strings(TOKENS))
            if token in _STOPS and types[number : number + 1] != [TokenType.NORMAL]
        }
        stops += [number for token, number in named.items() if _UNLESS.get(token) not in named]
    return [stop for stop in dict.fromkeys(stops) if stop is not None and stop < vocab_size]


def read_tokenizer(file: File) -> PreTrainedTokenizerFast:
    kind = file.get("tokenizer.ggml.model", str, "none")
    if TOKENS not in file or kind in ("none", "no_vocab"):
        raise bad(file.path, "it holds no tokenizer; load that of the model that it was made from")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise bad(file.path, f"its kind of tokenizer, {kind!r}, is unknown")
    with blaming(file.path, "its tokenizer is damaged"):
        tokens = list(file.strings(TOKENS))
        types = file.get("tokenizer.ggml.token_type", list, [TokenType.NORMAL] * len(tokens))
        vocabulary = {token: number for number, token in enumerate(tokens)}
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {role: token_id(file, key, len(tokens)) for role, key in roles.items()}
        if kind == "gpt2":
            backend, adds_bos = _byte_level(file, vocabulary)
        else:
            unknown = None if ids["unk"] is None else tokens[ids["unk"]]
            backend, adds_bos = _sentencepiece(file, vocabulary, unknown), True
        # No key says that Phi-3's markers take the white space after them.
        name = file.get("general.name", str, "").lower()
        strips = "phi-3" in name or "phi3" in name
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    normalized=False,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                    special=type_ != TokenType.USER_DEFINED,
                )
                for token, type_ in zip(tokens, types, strict=True)
                if type_ in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
            ]
        )
        ends = {
            role: (tokens[number], number)
            for role, default in (("bos", adds_bos), ("eos", False))
            if (number := ids[role]) is not None
            and file.get(f"tokenizer.ggml.add_{role}_token", bool, default)
        }
        backend.post_processor = _adding(ends)
        named = {f"{role}_token": tokens[n] for role, n in ids.items() if n is not None}
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=_chat_templates(file),
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
            **named,
        )


def _adding(ends: dict[str, tuple[str, int]]) -> TemplateProcessing:
    def around(text: str) -> list[str]:
        return [part for part in ("bos", text, "eos") if part == text or part in ends]

    special = [{"id": role, "ids": [n], "tokens": [token]} for role, (token, n) in ends.items()]
    return TemplateProcessing(around("$A"), around("$A") + around("$B:1"), special)


def _chat_templates(file: File) -> Any:
    key = "tokenizer.chat_template"
    default = file.get(key, str, None)
    if f"{key}s" not in file:
        return default
    named = {name: file.get(f"{key}.{name}", str) for name in file.strings(f"{key}s")}
    return named if default is None else named | {"default": default}


def _listed_merges(file: File) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in file.strings("tokenizer.ggml.merges")]


def _byte_level(file: File, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = file.get("tokenizer.ggml.pre", str, "default")
    if name not in SPLITTINGS:
        cause = f"its way of splitting text, {name!r}, is unknown"
        raise bad(file.path, f"{cause}; load the tokenizer of the model that it was made from")
    splitting = SPLITTINGS[name]
    backend = Tokenizer(BPE(vocabulary, _listed_merges(file), ignore_merges=splitting.whole_words))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _scored_merges(file: File, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece lists no merges: it joins the neighbours whose union has the best score."""
    scores = file.get("tokenizer.ggml.scores", list, None)
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda t: -scores[vocabulary[t]] if scores else 0)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _sentencepiece(file: File, vocabulary: dict[str, int], unknown: str | None) -> Tokenizer:
    is_gemma4 = file.get("tokenizer.ggml.model", str) == "gemma4"
    merges = _listed_merges(file) if is_gemma4 else _scored_merges(file, vocabulary)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    spelling: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma4):
        spelling.append(normalizers.Prepend(_SPACE))
        reading.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(spelling)
    backend.decoder = decoders.Sequence(reading)
    return backend
