"""Fused LLM kernels for PyTorch, written once in Metal, for MPS, CUDA and CPUs."""

from . import nn as nn
from . import reference as reference
from . import testing as testing
from ._version import __version__ as __version__
from .kernels import elementwise as elementwise
from .kernels import kernel as kernel
from .launches import record_launches as record_launches
from .loading.load import load as load
from .loading.load import load_tokenizer as load_tokenizer
from .loading.quantize import quantize as quantize
from .ops import batching as _batching  # noqa: F401 (registers rules)
from .ops import flops as _flops  # noqa: F401 (registers formulas)
from .ops.attention import *
from .ops.cast import *
from .ops.conv import *
from .ops.decode import *
from .ops.delta import *
from .ops.drop_in import *
from .ops.embedding import *
from .ops.fma import *
from .ops.gate import *
from .ops.layer_norm import *
from .ops.linear import *
from .ops.loss import *
from .ops.moe import *
from .ops.norm import *
from .ops.packed import *
from .ops.packed_format import *
from .ops.rope import *
from .ops.sample import *
from .ops.unary import *
from .ops.xsa import *
from .patching import PatchWarning as PatchWarning
from .patching import patch as patch
from .patching import rebuild as _rebuild  # noqa: F401 (pickles name it)
from .patching import unpatch as unpatch
from .replay import capture as capture
