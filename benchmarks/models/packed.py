"""The cases of 4-bit models. Each function returns the measured fields of a result row.

The rivals "dense" and "stock" hold the packed model's values, unpacked, with and without `patch`.
"""

from typing import Any

import torch
from torch import Tensor, nn

import torch_metaltile as mt
from torch_metaltile.cli.generate import bytes_a_token

from ..memory import peak_bytes
from .generating import a_prompt, a_token, difference_in_a_step, generator, llama_cpp, prompt_for
from .measuring import Options, Row, checked, timed
from .shapes import build, twin


@torch.no_grad()
def _packed_and_stock(shape: str, options: Options) -> tuple[Any, Any]:
    stock = build(shape, options.device, options.tiny)
    ours = twin(stock)
    mt.quantize(ours, bits=4, group_size=32 if options.tiny else 64)
    for name, weight in ours.named_parameters():
        stock.get_parameter(name).copy_(weight)
    return ours, stock


def _models(shape: str, options: Options) -> dict[str, Any]:
    ours, stock = _packed_and_stock(shape, options)
    dense = twin(stock)
    mt.patch(dense)
    return {"ours": ours, "dense": dense, "stock": stock}


def packed_decode(shape: str, options: Options) -> Row:
    """A token of greedy `generate` at batch 1."""
    models = _models(shape, options)
    ids = prompt_for(models["stock"])
    difference = difference_in_a_step(models["ours"], models["stock"], ids)
    difference_in_a_step(models["dense"], models["stock"], ids)
    rivals = {name: generator(model, ids) for name, model in models.items()}
    if options.gguf:
        rivals["llama_cpp"] = llama_cpp(str(options.gguf))
    row = a_token(rivals, options, bytes_a_token(models["ours"]))
    # The rivals read other bytes.
    share = {"ours": row["share_of_read_bandwidth"]["ours"]}
    return row | {"share_of_read_bandwidth": share, "difference": difference}


def packed_prompt(shape: str, options: Options) -> Row:
    return a_prompt(_models(shape, options), options)


def _in_nf4(stock: Any, device: str) -> Any:
    """As `from_pretrained` gives it with bitsandbytes: the embedding and the head stay dense."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    model = twin(stock)
    for name, dense in list(model.model.named_modules()):
        if isinstance(dense, nn.Linear):
            with torch.device("meta"):
                sizes = dense.in_features, dense.out_features
                layer = Linear4bit(*sizes, False, torch.bfloat16, False, "nf4")
            weight: Any = Params4bit(
                dense.weight.data.cpu(), compress_statistics=False, quant_type="nf4", module=layer
            )
            layer.weight = weight.to(device)
            model.model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True
    return model


class _Tuning:
    """Calling it takes a step. The rate is 0, so that each step gives the same gradient."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        self.model, self.ids = peft.get_peft_model(model, config).train(), ids
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=0, fused=ids.is_cuda or None)

    def __call__(self) -> Tensor | None:
        self.model(input_ids=self.ids, labels=self.ids, use_cache=False).loss.backward()
        gradient = self.trained[1].grad  # of the first B; while that is zero, no A has one
        self.optimizer.step()
        self.optimizer.zero_grad()
        return gradient

    def peak_bytes(self, device: str) -> int | None:
        """With the weights, their scales, and the optimizer's state."""
        growth = peak_bytes(self, device)
        held = [*self.model.parameters()]
        held += [w.quant_state.absmax for w in held if hasattr(w, "quant_state")]
        held += [t for state in self.optimizer.state.values() for t in state.values()]
        return None if growth is None else growth + sum(t.nbytes for t in held)


def lora_step(shape: str, options: Options) -> Row:
    """Forward, backward and AdamW on 2 x 1024 tokens, at rank 16 on every linear layer."""
    ours, stock = _packed_and_stock(shape, options)
    size = (2, 24) if options.tiny else (2, 1024)
    ids = torch.randint(1, stock.config.vocab_size, size).to(options.device)
    models = {"ours": ours, "stock": stock}
    if options.device != "mps":
        models["bitsandbytes"] = _in_nf4(stock, options.device)
    steps: dict[str, Any] = {name: _Tuning(model, ids) for name, model in models.items()}
    difference = checked(steps["ours"](), steps["stock"]())
    # NF4 rounds the weights again, so its answer is another.
    row = timed(steps, options)
    peaks = {name: step.peak_bytes(options.device) for name, step in steps.items()}
    return row | {"peak_bytes": peaks, "difference": difference}
