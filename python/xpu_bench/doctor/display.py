"""The doctor's report, for a person."""

import textwrap
from collections import Counter
from typing import Any

from xpu_bench.core.console import console
from xpu_bench.doctor.examination import Examination

# The gravest first.
OUTCOMES = "wrong", "unmeasured", "slower", "ours"
MOST_VERDICTS = 20
STYLES = {"ready": "bold green", "broken": "bold red"}


def print_examination(examination: Examination) -> None:
    for name, section in {"torch": examination.torch, **examination.backends}.items():
        summary = f" ({section.summary})" if section.summary else ""
        console.print(f"{name}: {section.state}{summary}", style=STYLES.get(section.state, "bold"))
        for finding in section.findings:
            note = "" if finding.blocking else "note: "
            console.print(f"  - {note}{finding.cause} [{finding.code}]")
            if finding.evidence:
                console.print(textwrap.indent(finding.evidence, "    | "), style="dim")
            console.print(f"    fix: {finding.fix}", style="cyan")
        if verdicts := section.facts.get("verdicts"):
            print_verdicts(**verdicts)


def print_verdicts(measuring: bool, folder: str | None, classes: list[dict[str, Any]]) -> None:
    if not (measuring or classes):
        return
    counts = Counter(each["outcome"] for each in classes)
    summary = ", ".join(f"{counts[each]} {each}" for each in OUTCOMES if counts[each]) or "none yet"
    place = f"in {folder}" if folder else "with no folder to keep them in"
    console.print(f"  verdicts: {summary}, {place}{'' if measuring else ' (not in use)'}")
    for each in sorted(classes, key=lambda each: OUTCOMES.index(each["outcome"]))[:MOST_VERDICTS]:
        console.print(f"    {each['outcome']}: {each['problem']}")
        console.print(f"      {each['evidence']}", style="dim")
    if len(classes) > MOST_VERDICTS:
        console.print(f"    and {len(classes) - MOST_VERDICTS} more, which --json lists")
