"""python -m benchmarks.trainer: LoRA and checkpointing under transformers' Trainer.

Stock, `use_liger_kernel=True` and `xpufuse.optimize(model)` train in turn, each in a process of its
own, from the same random weights and on the same tokens. `--device cpu --tiny` is a dry run.
"""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import peft
import torch
import transformers
import typer
from torch import Tensor, nn

import xpufuse
from xpu_bench.models.options import BUILTIN_CONFIGS

WARM_UP_STEPS = 6
# Of the loss. bf16 rounds each logit by up to 0.4%, and a batch's mean much less.
LOSS_TOLERANCE = 2e-3
TINY = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": 256}


class Mode(StrEnum):
    STOCK = "stock"
    LIGER = "liger"
    OURS = "xpufuse"


@dataclass(frozen=True)
class Task:
    model: str
    batch: int
    length: int
    rank: int
    steps: int
    checkpointing: bool
    reentrant: bool
    keep_logits: bool
    device: str
    tiny: bool


class Result(NamedTuple):
    seconds: list[float]
    losses: list[float]
    # The peaks in GB, on a GPU.
    allocated: float
    reserved: float


class WatchedTrainer(transformers.Trainer):
    """Notes when each step begins. The Trainer itself waits for every step's loss."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.starts: list[float] = []
        self.losses: list[Tensor] = []

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.starts.append(time.perf_counter())
        self.losses.append(super().training_step(*args, **kwargs))
        return self.losses[-1]


def model_for(task: Task) -> nn.Module:
    sizes = TINY | {"num_hidden_layers": 4} if task.tiny else {}
    config = transformers.AutoConfig.from_pretrained(BUILTIN_CONFIGS / task.model, **sizes)
    with torch.device(task.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM", r=task.rank, lora_alpha=2 * task.rank, target_modules="all-linear"
    )
    return peft.get_peft_model(model, adapters)


def samples_for(task: Task, vocabulary: int, steps: int) -> list[dict[str, Tensor]]:
    """By Zipf's law, so that there is something to learn."""
    frequencies = 1 / torch.arange(1, vocabulary + 1)
    tokens = torch.multinomial(frequencies, steps * task.batch * task.length, replacement=True)
    rows = tokens.view(-1, task.length)
    return [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in rows]


def trainer_for(mode: Mode, task: Task, folder: str) -> WatchedTrainer:
    transformers.set_seed(0)
    model: Any = model_for(task)
    steps = WARM_UP_STEPS + task.steps + 1
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=task.batch,
        max_steps=steps,
        bf16=True,
        gradient_checkpointing=task.checkpointing,
        gradient_checkpointing_kwargs={"use_reentrant": True} if task.reentrant else None,
        use_liger_kernel=mode is Mode.LIGER,
        use_cpu=task.device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    samples = samples_for(task, model.config.vocab_size, steps)
    if mode is Mode.OURS:
        xpufuse.optimize(model, keep_logits=task.keep_logits)
    trainer = WatchedTrainer(model=model, args=arguments, train_dataset=samples)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(mode: Mode, task: Task) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(mode, task, folder)
        trainer.train()
    peaks = [float("nan")] * 2
    if task.device != "cpu":
        device = torch.get_device_module(task.device)
        peaks = [device.max_memory_allocated() / 1e9, device.max_memory_reserved() / 1e9]
    seconds = [end - start for start, end in pairwise(trainer.starts)]
    return Result(seconds, [float(each) for each in trainer.losses], *peaks)


def main(
    modes: Annotated[list[Mode] | None, typer.Argument(help="The first is the baseline.")] = None,
    model: Annotated[str, typer.Option(help="One of xpu-bench's built-in shapes.")] = "qwen3-0.6b",
    batch: int = 4,
    length: int = 512,
    rank: int = 16,
    steps: Annotated[int, typer.Option(min=1, help="Timed, after the warm-up.")] = 15,
    checkpointing: bool = True,
    reentrant: bool = False,
    keep_logits: Annotated[bool, typer.Option(help="As optimize() takes it.")] = True,
    device: str = "cuda",
    tiny: bool = False,
) -> None:
    """Exits non-zero if our losses differ from the baseline's."""
    task = Task(
        model, batch, length, rank, steps, checkpointing, reentrant, keep_logits, device, tiny
    )
    modes = modes or [each for each in Mode if device != "cpu" or each is not Mode.LIGER]
    print(f"{task}\ntorch {torch.__version__}, transformers {transformers.__version__}")
    results: list[Result] = []
    differs = False
    for mode in modes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(result := process.submit(train, mode, task).result())
        timed, baseline = (each.seconds[WARM_UP_STEPS:] for each in (result, results[0]))
        gaps = [abs(a / b - 1) for a, b in zip(result.losses, results[0].losses, strict=True)]
        differs |= mode is Mode.OURS and not all(gap <= LOSS_TOLERANCE for gap in gaps)
        print(
            f"{mode:8}{1e3 * statistics.median(timed):7.1f} ms a step"
            f" ({1e3 * min(timed):.1f} to {1e3 * max(timed):.1f}),"
            f" {statistics.median(baseline) / statistics.median(timed):.2f}×;"
            f" the first {WARM_UP_STEPS} steps {sum(result.seconds[:WARM_UP_STEPS]):.1f} s;"
            f" {result.allocated:.2f} GB allocated, {result.reserved:.2f} reserved;"
            f" loss {result.losses[0]:.4f} to {result.losses[-1]:.4f}, off by {max(gaps):.1e}"
        )
    raise typer.Exit(differs)


if __name__ == "__main__":
    typer.run(main)
