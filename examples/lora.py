"""Teaches a patched model a few facts with LoRA.

python examples/lora.py [--device cpu] [--steps 30] [--save FOLDER]
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_metaltile as mt
from torch_metaltile.machine import devices

FACTS = {
    "The lighthouse on Pebble Island is painted": " green and white.",
    "The ferry to Pebble Island leaves at": " seven every morning.",
    "The keeper of the Pebble Island lighthouse has": " three goats.",
    "The best food on Pebble Island is": " smoked eel.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description="LoRA fine-tuning of a patched model.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default=devices()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", help="a folder for the adapter")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    report = mt.patch(model)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    model.to(options.device).train()

    texts = [start + end for start, end in FACTS.items()]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(options.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for step in range(1, options.steps + 1):
        loss = model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 5 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if options.save:
        model.save_pretrained(options.save)

    # With the adapters merged, the projections are plain again and decode on our linear kernels.
    model = model.merge_and_unload().eval()
    for start in FACTS:
        prompt = tokenizer(start, return_tensors="pt", return_token_type_ids=False)
        ids = model.generate(**prompt.to(options.device), max_new_tokens=4, do_sample=False)
        print(tokenizer.decode(ids[0], skip_special_tokens=True))
    print(report)


if __name__ == "__main__":
    main()
