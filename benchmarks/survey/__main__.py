"""Trains small models of many architectures, optimized and stock, and compares them.

    python -m benchmarks.survey
    python -m benchmarks.survey llama timm moe --precision bf16 --device cuda --jobs 8

Exits non-zero if any case raises, falls back, differs from stock or loses its fusion.
"""

import itertools
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import xpufuse
from benchmarks.survey.architecture import Checkpointing
from benchmarks.survey.case import DTYPES, Case, Outcome
from benchmarks.survey.catalogue import ARCHITECTURES
from benchmarks.survey.workers import run_in_workers

MOST_REASONS = 3
CELL = 14


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="Architectures, families or libraries.")
    ] = None,
    precision: Annotated[list[str] | None, typer.Option(help=", ".join(DTYPES))] = None,
    checkpointing: Annotated[
        list[Checkpointing] | None, typer.Option(help="The kinds to run after none.")
    ] = None,
    device: str = "cpu",
    jobs: Annotated[int, typer.Option(min=1, help="Processes, of one thread each.")] = 1,
    log: Annotated[Path | None, typer.Option(help="Gets a line of JSON for each case.")] = None,
) -> None:
    if unknown := {*(precision or ())} - {*DTYPES}:
        raise typer.BadParameter(f"unknown precision: {', '.join(sorted(unknown))}")
    chosen, precisions = _chosen(names or list(ARCHITECTURES)), dict.fromkeys(precision or DTYPES)
    kinds = list(dict.fromkeys([Checkpointing.NONE, *(checkpointing or Checkpointing)]))
    rows = [
        [Case(name, each, kind) for kind in kinds if kind in ARCHITECTURES[name].checkpointing]
        for name, each in itertools.product(chosen, precisions)
    ]
    print(xpufuse.backend_info(device), flush=True)

    outcomes: dict[Case, Outcome] = {}
    try:
        for case, outcome in run_in_workers(rows, device, jobs):
            outcomes[case] = outcome
            _announce(case, outcome)
            if log:
                with log.open("a") as file:
                    print(json.dumps({"case": str(case), **asdict(outcome)}), file=file)
    finally:
        _print_table(chosen, list(itertools.product(precisions, kinds)), outcomes)
    raise typer.Exit(any(each.failures for each in outcomes.values()))


def _chosen(names: list[str]) -> list[str]:
    chosen = []
    for wanted in names:
        found = [
            name
            for name, each in ARCHITECTURES.items()
            if wanted in (name, each.family, each.library)
        ]
        if not found:
            raise typer.BadParameter(f"{wanted} is none of {', '.join(ARCHITECTURES)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _announce(case: Case, outcome: Outcome) -> None:
    lines = [f"{case}: {'FAILED' if outcome.failures else 'passed'} in {outcome.seconds:.0f} s"]
    for kind, reasons in outcome.failures.items():
        lines += [f"  {kind}: {each.splitlines()[0]}" for each in reasons[:MOST_REASONS]]
        if len(reasons) > MOST_REASONS:
            lines.append(f"  {kind}: and {len(reasons) - MOST_REASONS} more")
    print(*lines, sep="\n", flush=True)


def _print_table(
    names: list[str], columns: list[tuple[str, Checkpointing]], outcomes: dict[Case, Outcome]
) -> None:
    def line(name: str, family: str, cells: list[str]) -> None:
        print(f"{name:17}{family:16}", *(f"{each:>{CELL}}" for each in cells), sep="")

    print()
    line("", "", [precision for precision, _ in columns])
    line("", "checkpointing:", [kind for _, kind in columns])
    for name in names:
        cases = [Case(name, *column) for column in columns]
        line(name, ARCHITECTURES[name].family, [_cell(case, outcomes.get(case)) for case in cases])
    failed = sum(bool(each.failures) for each in outcomes.values())
    print(f"\n{len(names)} architectures, {len(outcomes)} cases, {failed} failed")


def _cell(case: Case, outcome: Outcome | None) -> str:
    """A pass shows its least captured share, and our calls in a training step's forward pass."""
    if case.checkpointing not in ARCHITECTURES[case.architecture].checkpointing:
        return "has none"
    if outcome is None:
        return "not run"
    if outcome.failures:
        return next(iter(outcome.failures)).upper()
    share = min(each.share for each in outcome.fusion.values())
    return f"{share:.0%} {len(outcome.fusion['train'].forward):3}"


if __name__ == "__main__":
    typer.run(main)
