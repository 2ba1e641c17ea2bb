"""Records which kernels are launched."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, overload

from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ._native import extension


class Launch(NamedTuple):
    """One kernel. Work that an op leaves to torch is named `aten::...`, and has no grid."""

    kernel: str
    device: str
    groups: int
    threads: int
    aligned: bool


class Launches(Sequence[Launch]):
    """The launches so far, in order."""

    def __init__(self, read: Callable[[], list[tuple[str, str, int, int, bool]]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Launch]:
        return (Launch(*fields) for fields in self._read())

    def __len__(self) -> int:
        return len(self._read())

    @overload
    def __getitem__(self, index: int) -> Launch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Launch]: ...
    def __getitem__(self, index: int | slice) -> Launch | list[Launch]:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


@contextmanager
def record_launches() -> Iterator[Launches]:
    """Collects an entry for each kernel that this library's ops launch, on any thread."""
    recording = extension.Recording()
    try:
        yield Launches(recording.launches)
    finally:
        recording.close()


class _TorchOps(TorchDispatchMode):
    NO_KERNEL = (
        *("empty", "new_empty", "_unsafe_view", "lift_fresh"),
        *("_local_scalar_dense", "sym_", "promote_types"),
    )

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func.namespace == "aten" and not (
            func.is_view or func.__name__.startswith(self.NO_KERNEL)
        ):
            self.names.append(func.name())
        return func(*args, **(kwargs or {}))


@contextmanager
def all_launches() -> Iterator[list[str]]:
    """A list that, once the block ends, names our launches and each torch op that is no view."""
    with record_launches() as ours, _TorchOps() as theirs:
        yield theirs.names
    theirs.names += [launch.kernel for launch in ours]
