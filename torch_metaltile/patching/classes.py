"""The subclasses that patched modules take on, and how such a module is copied and pickled.

A forward that is set on an instance would hide what transformers wraps around the class's, such as
checkpointing, and would be no method, which accelerate and TRL rely on.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from types import MappingProxyType, NoneType
from typing import Any, SupportsIndex

from torch import nn

from ..nn.packed import METHOD
from . import generating
from .admit.ledger import Ledger
from .read import readings
from .read.blocks import Refusal
from .read.code import OUR_FORWARD, PATCH, notice_replaced_code
from .read.modules import all_must_be_called, forward_is_its_class, own_code
from .run.route import MAY_BE_OVERWRITTEN, Patch
from .run.routes import routes_of

# docs/architecture.md describes the pickle's format.
FORMAT = 2
STORED = "torch_metaltile"


def attach(module: nn.Module, ledger: Ledger, fused_loss: bool) -> None:
    try:
        routes = routes_of(module)
    except Refusal:
        routes = ()
    if not routes and not generating.has_loop(type(module)):
        return
    if not hasattr(module, OUR_FORWARD):
        module.__class__ = patched_class(module.__class__)  # type: ignore[arg-type]
    if "forward" in vars(module) and forward_is_its_class(module):
        del module.forward
    ledger.modules.add(module)
    readings.patched.add(module)
    vars(module)[PATCH] = Patch(ledger, routes, fused_loss, {})


def detach(module: nn.Module) -> None:
    """Undoes `attach`. If it is interrupted, the module still works and it can be called again."""
    vars(module).pop(PATCH, None)
    vars(module).pop(MAY_BE_OVERWRITTEN, None)
    # If another class has been derived from ours, as FSDP2 does, ours cannot be taken out.
    if OUR_FORWARD in vars(type(module)):
        if "forward" in vars(module) and forward_is_its_class(module):
            del module.forward
        module.__class__ = type(module).__bases__[0]


@functools.cache
def patched_class(base: type[nn.Module]) -> type[nn.Module]:
    """The subclass of `base` whose forward runs the fusions.

    It has the name of `base`, by which transformers, PEFT and accelerate know a module.
    """
    forward = _forward_over(base)

    def reduce(self: nn.Module, protocol: SupportsIndex) -> object:
        if type(self) is not cls:
            return base.__reduce_ex__(self, protocol)
        state = self.__getstate__()
        if patch := state.pop(PATCH, None):
            state[STORED] = {"shared": patch.ledger, "fused_loss": patch.fused_loss}
        return rebuild, (FORMAT, base), state

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if stored := vars(self).pop(STORED, None):
            attach(self, stored["shared"], stored["fused_loss"])

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "forward": forward,
        OUR_FORWARD: staticmethod(forward),
    }
    if generating.has_loop(base):
        members |= generating.overrides(base)
        members |= {name: _conversion(base, name) for name in ("half", "float")}
    cls: type[nn.Module] = type(base)(base.__name__, (base,), members)  # type: ignore[misc]
    return cls


def _conversion(base: type[nn.Module], name: str) -> Callable[..., nn.Module]:
    """Transformers refuses these for a quantised model, but they do a `PackedWeight` no harm."""

    @functools.wraps(getattr(base, name))
    def convert(self: nn.Module, *args: object) -> nn.Module:
        is_packed = getattr(self, "quantization_method", None) == METHOD
        return getattr(nn.Module if is_packed else base, name)(self, *args)

    return convert


class _SignatureOf(inspect.Signature):
    """The signature of `cls.forward`, looked up at each use in case that has been replaced.

    Transformers' Trainer drops the dataset's columns that a forward's signature does not name.
    """

    def __init__(self, cls: type[nn.Module]) -> None:
        self._cls = cls

    @property
    def parameters(self) -> MappingProxyType[str, inspect.Parameter]:
        return inspect.signature(self._cls.forward).parameters

    @property
    def return_annotation(self) -> object:
        return inspect.signature(self._cls.forward).return_annotation

    def replace(self, **changes: Any) -> inspect.Signature:  # type: ignore[override]
        return inspect.signature(self._cls.forward).replace(**changes)


def _forward_over(base: type[nn.Module]) -> Callable[..., object]:
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        result = _fused(self, args, kwargs)
        # Not `super()`: a wrapper may hold on to this function after `unpatch`.
        return base.forward(self, *args, **kwargs) if result is None else result

    # Without `__wrapped__`, which accelerate would follow past us when it takes its wrappers off.
    functools.update_wrapper(forward, base.forward, updated=())
    del vars(forward)["__wrapped__"]
    vars(forward)["__signature__"] = _SignatureOf(base)
    # torch.compile limits how often it compiles one code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    return forward


def _fused(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """The result of the fused forward, or None if the original has to run."""
    patch: Patch | None = module.__dict__.get(PATCH)
    if patch is None or not patch.routes or (all_must_be_called() and patch.routes[0].steps_aside):
        return None
    notice_replaced_code()
    try:
        code = own_code(module, "it")
    except Refusal:
        return None
    given = dict(zip(code.parameters, args, strict=False), **kwargs)
    if len(given) != len(args) + len(kwargs):
        return None  # for the original to say what is wrong with the call
    return patch.routes[0].call(patch, module, code, given)


def rebuild(version: int, cls: type[nn.Module] | None = None) -> nn.Module | Ledger:
    """Makes an empty patched module of class `cls`, or with no class the model's `Ledger`.

    It is the only name of this package in a pickle.

    Verdicts are not stored, since a pickle may be loaded on another machine.
    """
    if version != FORMAT:
        raise RuntimeError(
            f"this patched model was pickled in format {version}, and this version of "
            f"torch_metaltile reads formats up to {FORMAT}; upgrade it"
        )
    return Ledger() if cls is None else object.__new__(patched_class(cls))  # type: ignore[arg-type]


rebuild.__module__, rebuild.__qualname__ = "torch_metaltile", "_rebuild"
# A `Patch` pickles as None. Pickle meets one only in a module whose class someone has changed.
copyreg.pickle(Patch, lambda _: (NoneType, ()))  # type: ignore[arg-type,return-value]
copyreg.pickle(Ledger, lambda _: (rebuild, (FORMAT,)))  # type: ignore[arg-type,return-value]
