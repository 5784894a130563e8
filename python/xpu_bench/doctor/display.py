"""The doctor's report, for a person."""

import textwrap

from xpu_bench.core.console import console
from xpu_bench.doctor.examination import Examination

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
