"""What a trial found."""

from typing import Literal, NamedTuple

Outcome = Literal["ours", "slower", "wrong", "unmeasured"]


class Verdict(NamedTuple):
    outcome: Outcome
    evidence: str
    # The seconds that a step could spend on trials. More reopen a class that is unmeasured.
    allowance: float = 0.0

    @property
    def objection(self) -> str | None:
        if self.outcome == "ours":
            return None
        return f"it is {self.outcome} on this device: {self.evidence}"
