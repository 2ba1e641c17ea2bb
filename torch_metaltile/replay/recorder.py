"""Runs a function once and puts its ops on a tape, or says why a replay would not be the same."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from .._native import extension
from .tape import Tape

aten = torch.ops.aten

# For some of torch's ops, a function to record in its place. It returns None to decline a call.
Substitutes = Mapping[OpOverload, Callable[..., Tensor | None]]

# These read a tensor's memory without going through the dispatcher.
_READERS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "data_ptr"}
# So do these, for the tensors in a list.
_BUILDERS = {"tensor", "as_tensor", "asarray", "new_tensor"}


class NotRecordable(RuntimeError):
    """A replay would not do what the function does. The message is the reason."""


def _tensors(*trees: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _is_plain(tensor: Tensor) -> bool:
    has_own_ops = torch._C._dispatch_keys(tensor).has(DispatchKey.Python)
    return tensor.layout == torch.strided and not tensor.is_nested and not has_own_ops


@functools.cache
def _is_composite(op: OpOverload, device: str) -> bool:
    """Under `inference_mode` such an op reaches a mode whole, and could hide a read by the host."""
    own = getattr(DispatchKey, device.upper(), DispatchKey.CPU)
    has = op.has_kernel_for_dispatch_key
    return not has(own) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), DispatchKey.CompositeImplicitAutograd
    )


def _argument(op: OpOverload, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None if the op has no argument of that name."""
    for i, argument in enumerate(op._schema.arguments):
        if argument.name == name:
            return args[i] if i < len(args) else kwargs.get(name, argument.default_value)
    return None


def _shape_depends_on_values(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], substitutes: Substitutes) -> None:
        super().__init__()
        self.writer = extension.TapeWriter(inputs)
        self.substitutes = substitutes
        self.is_random = False
        self.parameters: dict[int, Tensor] = {}
        # Kept, in case the function catches the error.
        self.refusal: NotRecordable | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or NotRecordable(reason)
        raise self.refusal

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        tensors = _tensors(args, kwargs)
        if not all(map(_is_plain, tensors)):
            self.refuse(f"{func.name()} is given a sparse tensor, or one of a class of its own")
        self.parameters.update({id(t): t for t in tensors if isinstance(t, torch.nn.Parameter)})
        if func in self.substitutes:
            with self:
                if (ours := self.substitutes[func](*args, **kwargs)) is not None:
                    return ours
        if _is_composite(func, tensors[0].device.type if tensors else "cpu"):
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is aten.lift_fresh.default:
            # The function gets a copy, so that it cannot change what the next replay starts from.
            self.writer.add_constant(args[0])
            func = aten.clone.default
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        varying = [t for t in tensors if not self.writer.is_constant(t)]
        if torch.Tag.data_dependent_output in func.tags:
            if varying:
                asked = " (as `item`, `bool` and `int` do)" * (
                    func is aten._local_scalar_dense.default
                )
                self.refuse(f"{func.name()} reads the device from the host{asked}")
            return func(*args, **kwargs)
        if varying and _shape_depends_on_values(func, args, kwargs):
            self.refuse(
                f"{func.name()} reads the device from the host, to learn its result's shape"
            )
        result = self._add(func, args, kwargs)
        if any(not t.is_cpu for t in varying) and any(
            t.is_cpu and t.dim() for t in _tensors(result)
        ):
            self.refuse(f"{func.name()} reads the device from the host, with a copy to the CPU")
        return result

    def _add(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        results: list[object] = []

        def call() -> list[Tensor]:
            results.append(op(*args, **kwargs))
            return _tensors(results)

        # Attention has this tag even without dropout.
        is_random = (
            torch.Tag.nondeterministic_seeded in op.tags
            and _argument(op, "dropout_p", args, kwargs) != 0
        )
        self.is_random |= is_random
        try:
            self.writer.add(call, is_random)
        except RuntimeError as error:
            if not results:
                raise  # the op's own
            self.refuse(str(error).partition("\n")[0])
        return results[0]


class ReadWatcher(TorchFunctionMode):
    """Notices the reads of a tensor that no op shows. It changes no result."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, recorder = getattr(func, "__name__", ""), self._recorder
        read: list[Tensor] = []
        if name in _READERS:
            # Transformers asks for an address only to learn its alignment.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            read = [] if name == "data_ptr" and caller.startswith("transformers.") else [args[0]]
        elif name in _BUILDERS:
            read = _tensors([each for each in args if isinstance(each, list | tuple)])
        # A trial of `patch` sets the recorder aside.
        if not all(map(recorder.writer.is_constant, read)) and (
            recorder in _get_current_dispatch_mode_stack()
        ):
            recorder.refuse(f"{name} reads the device from the host")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """A cast that autocast has kept would look like a weight, and go stale."""
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


def record(
    call: Callable[[], Sequence[Tensor]],
    inputs: Sequence[Tensor],
    substitutes: Substitutes | None = None,
) -> tuple[Tape, list[Tensor]]:
    """Makes the call, and returns its tape and the parameters that it used. Raises `NotRecordable`.

    `inputs` are the tensors that `Tape.bind` can replace; no two may share memory.
    """
    recorder = _Recorder(inputs, substitutes or {})
    with torch.no_grad(), _without_cached_casts(), ReadWatcher(recorder), recorder:
        outputs = call()
    if recorder.refusal:
        raise recorder.refusal
    writes = list(map(recorder.writer.is_written, inputs))
    try:
        return Tape(recorder.writer.finish(outputs), recorder.is_random, writes), [
            *recorder.parameters.values()
        ]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise NotRecordable(str(error).partition("\n")[0]) from None
