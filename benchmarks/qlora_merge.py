"""What merging a QLoRA adapter does to the loss on held-out text.

    python -m benchmarks.qlora_merge HuggingFaceTB/SmolLM2-135M-Instruct devil.txt

It trains rank-16 adapters on the text's first tokens, and scores the tokens after those.
"""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
import typer
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from xpufuse import llm

LENGTH = 128


@torch.no_grad()
def perplexity(model: Any, rows: Tensor) -> float:
    return float(torch.stack([model(row, labels=row).loss for row in rows]).mean().exp())


def main(name: str, text: Path, weights: str = "nf4", steps: int = 32, scored: int = 8) -> None:
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(name)(text.read_text(), return_tensors="pt").input_ids
    rows = tokens[0, : (steps + scored) * LENGTH].view(-1, 1, LENGTH)
    model: Any = llm.optimize(
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"), None, weights
    )

    def show(label: str, model: Any) -> None:
        size = model.get_memory_footprint() / 1e6
        print(f"{label:32} {perplexity(model, rows[steps:]):7.2f} {size:5.0f} MB", flush=True)

    show("Before training", model)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    for row in rows[:steps]:
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    show("With the adapter", model.eval())
    exact = llm.dequantize(copy.deepcopy(model)).merge_and_unload()
    show("Merged", model.merge_and_unload())
    show("Merged after llm.dequantize", exact)
    show("That, rounded to nearest", llm.optimize(exact, weights=weights))


if __name__ == "__main__":
    typer.run(main)
