"""What the doctor has to say."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    code: str  # Stable, for scripts and for looking up in docs/xpu.md.
    cause: str
    fix: str
    blocking: bool = True
    evidence: str = ""


@dataclass
class Section:
    """PyTorch, or one back end."""

    # "unavailable" is no fault: a machine need not be set up for every kind of GPU.
    state: Literal["ready", "unavailable", "broken", "unchecked"]
    summary: str = ""
    findings: list[Finding] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
