"""python -m benchmarks.post_training: TRL's SFT with LoRA, DPO and GRPO, with and without us."""

import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

# The first step captures, and the second captures again for a length that varies.
WARM_UP_STEPS = 2
# By whether it runs under bf16 autocast: how far the two sides' losses may part.
LOSS_TOLERANCE = {False: 1e-3, True: 5e-2}


class Method(StrEnum):
    SFT = "sft"
    DPO = "dpo"
    GRPO = "grpo"


class Job(NamedTuple):
    method: Method
    model: str
    batch: int
    length: int
    steps: int
    bf16: bool


class Run(NamedTuple):
    # For GRPO the entropies of its samples, since its loss is zero if they are equally long.
    losses: list[float]
    # From before the imports to the end of the warm-up.
    start_up_seconds: float
    step_seconds: float
    step_cpu_seconds: float
    peak_bytes: int


def examples(job: Job) -> list[dict[str, Any]]:
    """Chats from the licence, of up to about `length` tokens. A third of those are the prompt."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    generator = random.Random(0)

    def turn(role: str, share: float) -> list[dict[str, str]]:
        # A word is about 1.3 tokens, and the chat template adds 35.
        count = max(round(generator.uniform(0.3, 1) * share * (job.length - 35) / 1.3), 1)
        first = generator.randrange(len(words) - count)
        return [{"role": role, "content": " ".join(words[first : first + count])}]

    def example() -> dict[str, Any]:
        prompt, answer = turn("user", 1 / 3), turn("assistant", 2 / 3)
        if job.method == Method.SFT:
            return {"messages": prompt + answer}
        if job.method == Method.GRPO:
            return {"prompt": prompt}
        return {"prompt": prompt, "chosen": answer, "rejected": turn("assistant", 2 / 3)}

    # GRPO fills a batch with the completions of one prompt.
    per_step = 1 if job.method == Method.GRPO else job.batch
    return [example() for _ in range(per_step * (WARM_UP_STEPS + job.steps))]


def variety(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [len(set(each)) / len(each) for each in completion_ids]


def train(job: Job, is_ours: bool) -> Run:
    """Needs a fresh process. Stock's does not load xpufuse."""
    start = time.perf_counter()
    import datasets
    import peft
    import transformers
    import trl

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    if is_ours:
        import xpufuse

        xpufuse.optimize(model)

    ends: list[tuple[float, float]] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append((time.perf_counter(), time.process_time()))

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"use_cpu": True, "bf16": job.bf16, "num_train_epochs": 1}
        options |= {"per_device_train_batch_size": job.batch, "output_dir": folder}
        options |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        given = {"train_dataset": datasets.Dataset.from_list(examples(job)), "callbacks": [Clock]}
        if job.method == Method.SFT:
            lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            trainer = trl.SFTTrainer(model, trl.SFTConfig(**options), peft_config=lora, **given)
        elif job.method == Method.DPO:
            trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**options), **given)
        else:  # Both sides sample as many tokens, whichever those are.
            tokens = job.length * 2 // 3
            options |= {"num_generations": job.batch, "max_completion_length": tokens}
            settings = trl.GRPOConfig(generation_kwargs={"min_new_tokens": tokens}, **options)
            trainer = trl.GRPOTrainer(model, variety, settings, **given)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    (warm, warm_cpu), (end, end_cpu) = ends[WARM_UP_STEPS - 1], ends[-1]
    name = "entropy" if job.method == Method.GRPO else "loss"
    losses = [each[name] for each in trainer.state.log_history if "loss" in each]
    status = Path("/proc/self/status").read_text().splitlines()
    peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    seconds = (end - warm) / job.steps, (end_cpu - warm_cpu) / job.steps
    return Run(losses, warm - start, *seconds, peak)


def in_a_fresh_process(job: Job, is_ours: bool) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run = pool.submit(train, job, is_ours).result()
    print(
        f"{job.method} {'ours ' if is_ours else 'stock'} {run.step_seconds:6.2f} s a step "
        f"({run.step_cpu_seconds:.2f} s of CPU), {run.start_up_seconds:5.1f} s to start and warm "
        f"up, {run.peak_bytes / 1e9:.2f} GB; losses {' '.join(f'{x:.5f}' for x in run.losses)}",
        flush=True,
    )
    return run


def compare(job: Job, rounds: int) -> bool:
    """Whether the losses agree."""
    speedups, shares, gaps = [], [], []
    for number in range(rounds):
        order = (False, True) if number % 2 == 0 else (True, False)
        runs = {is_ours: in_a_fresh_process(job, is_ours) for is_ours in order}
        stock, ours = runs[False], runs[True]
        speedups.append(stock.step_seconds / ours.step_seconds)
        shares.append(ours.peak_bytes / stock.peak_bytes)
        gaps += [abs(one - other) for one, other in zip(ours.losses, stock.losses, strict=True)]
    print(
        f"{job.method}: {statistics.median(speedups):.2f}× stock ({min(speedups):.2f} to "
        f"{max(speedups):.2f}), in {statistics.median(shares):.0%} of its memory; the losses "
        f"differ by {max(gaps):.1e} at most"
    )
    if job.method == Method.GRPO and job.bf16:  # Rounding makes the two sample other tokens.
        return True
    return all(gap <= LOSS_TOLERANCE[job.bf16] for gap in gaps)


def main(
    methods: Annotated[list[Method] | None, typer.Argument()] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    batch: Annotated[int, typer.Option(min=1, help="TRL's default.")] = 8,
    length: Annotated[int, typer.Option(min=48, max=1024)] = 256,
    steps: Annotated[int, typer.Option(min=1, help="After the warm-up.")] = 3,
    rounds: Annotated[int, typer.Option(min=1)] = 2,
    bf16: Annotated[bool, typer.Option(help="Under autocast, which is TRL's default.")] = False,
) -> None:
    """On a Linux CPU, with TRL's other defaults. Exits non-zero if the losses differ."""
    print(f"{model}, {batch} examples of up to {length} tokens, {torch.get_num_threads()} threads")
    jobs = [Job(method, model, batch, length, steps, bf16) for method in methods or Method]
    agreed = [compare(job, rounds) for job in jobs]
    raise typer.Exit(not all(agreed))


if __name__ == "__main__":
    typer.run(main)
