"""What a reader makes of a checkpoint's headers, before any weight is read."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from ..ops.packed_format import Packed

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig

Weight = Tensor | Packed
Shape = tuple[int, ...]


class CheckpointError(ValueError):
    """A checkpoint cannot be loaded. The message names the file and the cause."""


def printable(text: str) -> str:
    """Control characters, but for newlines and tabs, as escapes that a terminal does not act on."""
    return text.translate(_ESCAPES)


_ESCAPES = {c: f"\\x{c:02x}" for c in (*range(32), *range(127, 160)) if chr(c) not in "\n\t"}


def bad(file: Path | str, cause: str) -> CheckpointError:
    return CheckpointError(printable(f"cannot load {file}: {cause}"))


@contextlib.contextmanager
def blaming(file: Path | str, what: str) -> Iterator[None]:
    """For libraries that are given a file's contents, and raise any kind of error for bad ones."""
    try:
        yield
    except (CheckpointError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise bad(file, f"{what} ({type(error).__name__}: {error})") from error


def first_bytes(file: Path) -> bytes:
    """Raises for what a failed download leaves in place of a file."""
    with file.open("rb") as stream:
        start = stream.read(64)
    if not start:
        raise bad(file, "it is empty, so it was cut short")
    if start.startswith(b"version https://git-lfs"):
        raise bad(file, "it is a Git LFS pointer, and not the file itself; run `git lfs pull`")
    return start


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. A dense one is read as a view of the mapped file."""

    file: Path
    name: str
    shape: Shape
    nbytes: int
    read: Callable[[], Weight]
    # The name of its format, if no `Packed` holds its values in as few bits.
    widened_from: str | None = None


def _only(weight: Weight) -> Weight:
    return weight


@dataclass(frozen=True)
class Recipe:
    """How one parameter of the model is made from stored tensors."""

    parts: Sequence[Stored]
    combine: Callable[..., Weight] = _only

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def then(self, change: Callable[..., Weight]) -> "Recipe":
        return Recipe(self.parts, lambda *parts: change(self.combine(*parts)))


@dataclass(frozen=True)
class Checkpoint:
    config: "PreTrainedConfig"
    generation_config: "GenerationConfig"
    # By transformers' names, for every parameter but a tied head.
    recipes: Mapping[str, Recipe]


@dataclass
class Stock:
    """A checkpoint's tensors, from which a reader takes those that the model needs."""

    origin: Path
    tensors: Mapping[str, Stored]
    taken: set[str] = field(default_factory=set)

    def take(self, name: str, *shapes: Shape) -> Stored:
        """The tensor, which must have one of the shapes."""
        if name not in self.tensors:
            raise bad(self.origin, f"the tensor {name} is missing")
        stored = self.tensors[name]
        if stored.shape not in shapes:
            found, wanted = list(stored.shape), list(shapes[0])
            raise bad(stored.file, f"{stored.name} has shape {found}, but the model needs {wanted}")
        self.taken.add(name)
        return stored

    def require_all_taken(self, is_optional: Callable[[str], bool]) -> None:
        """A tensor that is left over would have changed the model's answers."""
        for name, stored in self.tensors.items():
            if name not in self.taken and not is_optional(name):
                raise bad(stored.file, f"the model has no place for the tensor {stored.name}")

    def require_layers(self, count: object) -> None:
        """Before a model is built, which takes time and memory for each layer."""
        if not isinstance(count, int) or not 0 < count <= len(self.tensors):
            raise bad(self.origin, f"it claims {count} layers, but has {len(self.tensors)} tensors")
