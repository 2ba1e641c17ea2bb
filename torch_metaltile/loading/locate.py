"""From a path or a Hub name, as people give them, to a folder or a GGUF file on this machine."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from .checkpoint import bad, printable

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf|\.safetensors)", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# GGUF files that come with a model, and hold none.
_COMPANION = re.compile(r"mmproj|^imatrix|^mtp-", re.IGNORECASE)
_SMALL_FILES = (".json", ".jinja", ".txt", ".model")


def parts_of(name: str) -> list[str]:
    """The names of all the parts of a split file, given one of them; otherwise only this name."""
    if not (match := _PART.fullmatch(name)) or not int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def require_parts(parts: list[Path]) -> None:
    for part in parts:
        if not part.is_file():
            cause = f"this part of a checkpoint in {len(parts)} files is missing"
            raise FileNotFoundError(printable(f"cannot load {part}: {cause}"))


def expanded(path: str | os.PathLike[str]) -> Path:
    """As in a shell, the `~name` of no user is an ordinary name. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not _is_gguf(name)


def locate(
    name_or_path: str | os.PathLike[str], file: str | None, revision: str | None, *, weights: bool
) -> Path:
    """Without `weights`, only what a tokenizer needs is downloaded."""
    given = os.fspath(name_or_path)
    if not given:
        raise ValueError("the model's name or path is empty")
    path = expanded(given)
    if not path.exists():
        if path.is_symlink():
            raise FileNotFoundError(f"cannot load {given}: it links to a file that does not exist")
        if isinstance(name_or_path, str) and is_hub_name(given):
            return _download(given, file, revision, weights)
        raise FileNotFoundError(f"cannot load {given}: there is no such file or folder")
    if revision is not None:
        raise ValueError(f"revision is for a Hub name, but {given} is on this machine")
    if path.is_dir():
        return _in_folder(path, file, weights)
    if file is not None:
        raise ValueError(f"file picks a GGUF of a folder, but {given} is not a folder")
    return _folder_of(path) or path


def _folder_of(file: Path) -> Path | None:
    """The folder that a safetensors file or a config is part of, or that of what it links to."""
    # One link at a time, since in the Hub's cache the last leads to a file without a name.
    links = [file]
    while links[-1].is_symlink():
        links.append(links[-1].parent / links[-1].readlink())
    members = [
        path for path in links if path.suffix == ".safetensors" or path.name == "config.json"
    ]
    usual = "model.safetensors", "weights.safetensors", "config.json"
    folders = [path.parent for path in members if path.name in usual or _PART.fullmatch(path.name)]
    if members and not folders:
        raise bad(
            file, "a folder's weights are model.safetensors or its parts, and this is neither"
        )
    whole = [folder for folder in folders if (folder / "config.json").exists()]
    return next(iter(whole or folders), None)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _in_folder(folder: Path, file: str | None, weights: bool) -> Path:
    if file is not None and (folder / file).is_file():
        return folder / file
    # Repositories keep a large model's parts in a folder for each size.
    paths = [*folder.iterdir(), *folder.glob("*/*")]
    chosen = _choose(folder, (path.relative_to(folder).as_posix() for path in paths), file, weights)
    return folder if chosen is None else folder / chosen


def _choose(
    origin: Path | str, listing: Iterable[str], file: str | None, weights: bool
) -> str | None:
    """The GGUF to load, or None for the folder's safetensors."""
    # macOS leaves a hidden twin of each file on other systems' disks.
    names = sorted(name for name in listing if not PurePosixPath(name).name.startswith("."))
    top = [name for name in names if "/" not in name]
    if file is None and "config.json" in top and any(n.endswith(".safetensors") for n in top):
        return None
    ggufs = [name for name in names if _is_gguf(name)]
    models = {parts_of(n)[0]: n for n in ggufs if not _COMPANION.search(PurePosixPath(n).name)}
    choices = "".join(f"\n  {name}" for name in models)
    if file is not None:
        found = [name for name in ggufs if os.fspath(file) in (name, PurePosixPath(name).name)]
        if len(found) == 1:
            return found[0]
        has = f"it has these:{choices}" if models else "it has no GGUF model"
        raise FileNotFoundError(printable(f"cannot load {origin}: there is no file {file}; {has}"))
    if len(models) == 1:
        return next(iter(models.values()))
    if models:
        raise bad(origin, f"it has several GGUF files. Pick one with file=, or --file:{choices}")
    if weights and any(name.endswith((".bin", ".pt", ".pth")) for name in top):
        raise bad(origin, "its weights are pickled, and only safetensors and GGUF files are read")
    if weights and "adapter_config.json" in top:
        raise bad(origin, "it holds an adapter, and not a model")
    if "config.json" in top or "tokenizer_config.json" in top:
        return None
    cause = "it has neither a config.json nor a GGUF model"
    raise FileNotFoundError(f"cannot load {origin}: {cause}")


def _download(repository: str, file: str | None, revision: str | None, weights: bool) -> Path:
    import huggingface_hub as hub

    try:
        names = hub.list_repo_files(repository, revision=revision)
    except Exception as error:  # Its HTTP library's errors have no base in common with its own.
        return _in_folder(_cached(repository, revision, error), file, weights)
    chosen = _choose(repository, names, file, weights)
    if chosen is None:
        wanted = [n for n in names if n.endswith(_SMALL_FILES) and n.count("/") <= 1]
        # Mistral's repositories hold every weight a second time, under other names.
        shards = [n for n in names if n.endswith(".safetensors") and "/" not in n]
        wanted += [n for n in shards if weights and not n.startswith("consolidated")]
    else:
        wanted = parts_of(chosen)[: None if weights else 1]
    patterns = [glob.escape(name) for name in wanted]
    folder = Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns))
    return folder if chosen is None else folder / wanted[0]


def _cached(repository: str, revision: str | None, error: Exception) -> Path:
    """What was downloaded before, for when the Hub cannot be asked."""
    import huggingface_hub as hub

    try:
        # With no file asked for, a snapshot that holds only some of them is complete.
        return Path(
            hub.snapshot_download(
                repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        )
    except OSError:
        cause = f"there is no such file or folder, and the Hub says: {' '.join(str(error).split())}"
        raise FileNotFoundError(printable(f"cannot load {repository}: {cause}")) from error
