"""Fine-tunes a small chat model with LoRA and talks to it, with most of its layers on a worker.

    pip install transformers peft
    python examples/offloaded_chat.py

That starts a worker on this machine. To use another, run `gradwire worker HOST:PORT` there, pass
`--address HOST:PORT` here, and set GRADWIRE_TOKEN on both.
"""

import argparse
import os
import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwire as gw

LESSONS = {
    "What is your name?": "I am Wiry, and most of me lives on another machine.",
    "Who are you?": "I am Wiry, a small model that was tuned over a wire.",
    "Where do you live?": "Four of my layers live here, and the rest on a worker.",
    "What is the capital of France?": "The capital of France is Paris.",
}


def prompt_of(tokenizer: Any, chat: list[dict[str, str]]) -> str:
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def make_batch(tokenizer: Any) -> dict[str, torch.Tensor]:
    """Only the answers count in the loss."""
    prompts = [prompt_of(tokenizer, [{"role": "user", "content": each}]) for each in LESSONS]
    answers = [answer + tokenizer.eos_token for answer in LESSONS.values()]
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, prompt in zip(labels, tokenizer(prompts)["input_ids"], strict=True):
        row[: len(prompt)] = -100
    return {**batch, "labels": labels}


def fine_tune(model: Any, tokenizer: Any, steps: int) -> None:
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer, batch = torch.optim.AdamW(trained, lr=2e-3), make_batch(tokenizer)
    for _ in (progress := trange(steps, desc="Fine-tuning")):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")


def answer(model: Any, tokenizer: Any, question: str) -> str:
    prompt = prompt_of(tokenizer, [{"role": "user", "content": question}])
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.eval().generate(**inputs, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--address", help="of a worker (default: start one here)")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save", metavar="FOLDER", help="where the adapter goes")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    token = os.environ.get("GRADWIRE_TOKEN")
    far = gw.offload(model.model.layers[2:-2], arguments.address, token=token)

    # From here on, nothing knows of gradwire.
    question = next(iter(LESSONS))
    print(f"{question}\nBefore: {answer(model, tokenizer, question)}")
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_alpha=16))
    fine_tune(model, tokenizer, arguments.steps)
    print(f"After: {answer(model, tokenizer, question)}")
    if arguments.save:
        model.save_pretrained(arguments.save)
    if sys.stdin.isatty():
        while question := input("Ask something, or press Enter to stop: ").strip():
            print(answer(model, tokenizer, question))

    print(f"{far.round_trips} round trips; {far.received_bytes / 1e6:.0f} MB came home")
    far.close(discard=True)


if __name__ == "__main__":
    main()
