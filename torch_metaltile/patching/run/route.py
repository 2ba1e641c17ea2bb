"""The base class of routes. A route is one way to run one kind of module on the fused ops."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ...ops.linear import MOST_ROWS, MOST_TOKENS
from ..admit.draw import Draw
from ..admit.ledger import Ledger
from ..admit.setting import Setting, setting_of
from ..admit.specimens import Arguments, Specimen
from ..admit.trial import Rivals
from ..read.attention import Projections
from ..read.blocks import Refusal
from ..read.code import Code
from ..read.modules import own_code
from .program import Function

Block = TypeVar("Block")

# What an autograd function keeps for its backward pass, in attributes of its own choosing.
Saved = Any

WHEN_DECODING = (
    f"calls of up to {MOST_TOKENS} tokens or {MOST_ROWS} rows of one, "
    "with gradients and autocast off"
)

# A module has this attribute if a forward around it may write to its input after the call.
MAY_BE_OVERWRITTEN = "_metaltile_may_be_overwritten"


class Patch(NamedTuple):
    """All that a patched module holds. Its forward is the `call` of its first route, if any."""

    ledger: Ledger
    routes: "Routes"
    fused_loss: bool
    # What calls leave for later ones, such as the recordings of `generate`. It is never copied.
    kept: dict[str, Any]


class Route(Generic[Block]):
    """A subclass says how to `read` a module, which calls `suit` it, and how to `run` them."""

    fuses: str
    # Which calls it is for, if not all.
    when = ""
    # Whether it is left out while something has to see every module's call.
    steps_aside = True
    # Builds the small module on which this route is compared with the original.
    specimen: Specimen

    def concerns(self, module: nn.Module | None) -> bool:
        """Whether the report has anything to say of this route. A deleted module is None."""
        return True

    def read(self, module: nn.Module, code: Code) -> Block:
        """Raises `Refusal`, and changes nothing."""
        raise NotImplementedError

    def read_call(self, module: nn.Module, code: Code, x: Tensor, given: Arguments) -> Block:
        """The same, where the block depends on which arguments are given."""
        return self.read(module, code)

    def recognises(self, module: nn.Module, code: Code) -> None:
        """Raises `Refusal` if the module lacks the structure, whatever is attached to it."""
        self.read(module, code)

    def suits(self, module: nn.Module, block: Block, x: Tensor, given: Arguments) -> bool:
        return not given

    def weight_dtype(self, block: Block, x: Tensor) -> torch.dtype:
        return x.dtype

    def matrices(self, block: Block) -> dict[str, Tensor]:
        """Those that it hands to the ops, by their paths in the specimen, or the ends of those."""
        return {}

    def setting(self, block: Block, x: Tensor, given: Arguments) -> Setting:
        return setting_of(x, self.weight_dtype(block, x)).with_formats(self.matrices(block))

    def run(self, module: nn.Module, block: Block, x: Tensor, given: Arguments) -> object:
        raise NotImplementedError

    def try_read(self, module: nn.Module, code: Code) -> Block | None:
        try:
            return self.read(module, code)
        except Refusal:
            return None

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> object:
        """The result, or None to leave this call to the original."""
        x = given.pop(code.parameters[0], None) if code.parameters else None
        if type(x) is not Tensor:
            return None
        try:
            block = self.read_call(module, code, x, given)
        except Refusal:
            return None
        if not self.suits(module, block, x, given):
            return None
        admitted = patch.ledger.admits(self, module, code.stock, self.setting(block, x, given))
        return self.run(module, block, x, given) if admitted else None

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> object:
        """The fused forward, as a trial calls it."""
        return self.run(module, self.read_call(module, own_code(module, "it"), x, given), x, given)

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals | None:
        """This route and torch's way on the real weights, to be timed; None if not needed."""
        return None


class Mixer(NamedTuple):
    """Attention, or what a layer has in its place, as a half of that layer runs it."""

    function: Function
    projections: Projections | None
    # See `Setting.form`.
    form: tuple[object, ...] = ()


class MixerRoute(Route[Block]):
    def mixer(self, module: nn.Module, code: Code, x: Tensor | None, given: Arguments) -> Mixer:
        """Without x, for the usual call. Raises `Refusal`."""
        raise NotImplementedError


Routes = tuple[Route[Any], ...]

# `part(module, name)` is a submodule that gets called, whatever has been put in its place.
part: Callable[[nn.Module, str], Callable[..., Any]] = getattr


def is_prompt(x: Tensor) -> bool:
    most = MOST_ROWS if x.dim() == 3 and x.shape[1] == 1 else MOST_TOKENS
    return x.numel() > most * x.shape[-1]


def decode_setting(x: Tensor, setting: Setting, is_training: bool) -> Setting | None:
    """The setting in which our linear ops would run this call, or None if they should not."""
    if setting.gradients or setting.autocast is not None or x.numel() == 0:
        return None
    if is_prompt(x):
        # On many CPUs our linear ops run a 16-bit prompt several times as fast as torch.
        return setting if x.is_cpu and x.dtype.itemsize == 2 and not is_training else None
    # Under torch.compile the count may be symbolic, so the verdict for one token serves.
    tokens = 1 if torch.compiler.is_compiling() else x.numel() // x.shape[-1]
    if tokens > MOST_TOKENS:  # one kernel serves up to the next power of two
        tokens = 1 << (tokens - 1).bit_length()
    return Setting(setting.device, setting.dtype, setting.weight_dtype, None, False, tokens)
