"""Tunes a model at 4 bits on a file of conversations, and shows its answers before and after.

python examples/qlora.py [--data FILE.jsonl] [--steps 40] [--save FOLDER]

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}, and ends with the
assistant's answer.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

import torch_metaltile as mt
from torch_metaltile.machine import devices

Conversation = list[dict[str, str]]


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for number, line in enumerate(path.read_text(encoding="utf-8").split("\n"), 1):
        if not line.strip():
            continue
        try:
            messages = json.loads(line)["messages"]
            usable = len(messages) > 1 and messages[-1]["role"] == "assistant"
        except (ValueError, KeyError, TypeError):
            usable = False
        if not usable:
            raise SystemExit(f'{path}:{number}: expected "messages" that end with an answer')
        conversations.append(messages)
    if not conversations:
        raise SystemExit(f"{path} holds no conversation")
    return conversations


def encode(tokenizer: Any, messages: Conversation) -> dict[str, list[int]]:
    """Only the last answer counts in the loss."""
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def show_answers(model: Any, tokenizer: Any, conversations: list[Conversation]) -> None:
    for *messages, _ in conversations[:3]:
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(model.device)
        ids = model.eval().generate(**prompt, max_new_tokens=24, do_sample=False)
        answer = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"  {messages[-1]['content']!r}\n    {answer!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description="LoRA fine-tuning of a model at 4 bits.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("island.jsonl"))
    parser.add_argument("--device", default=devices()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save", help="a folder for the adapter")
    options = parser.parse_args()
    if not options.data.is_file():
        parser.error(f"there is no file {options.data}")
    conversations = read_conversations(options.data)

    set_seed(0)
    on_cpu = options.device == "cpu"
    # Most CPUs multiply float32 faster than 16 bits. The weights are 4 bits either way.
    dtype = "float32" if on_cpu else None
    model = mt.load(options.model, bits=4, device=options.device, dtype=dtype)
    tokenizer = mt.load_tokenizer(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    print("Before:")
    show_answers(model, tokenizer, conversations)

    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16, lora_alpha=32)
    model = get_peft_model(model, config)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            learning_rate=1e-3,
            logging_steps=5,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            use_cpu=on_cpu,
        )
        data = [encode(tokenizer, messages) for messages in conversations]
        collator = DataCollatorForSeq2Seq(tokenizer)
        Trainer(model, arguments, data_collator=collator, train_dataset=data).train()
    if options.save:
        model.save_pretrained(options.save)
    print("After:")
    show_answers(model, tokenizer, conversations)


if __name__ == "__main__":
    main()
