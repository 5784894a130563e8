"""Random problems for every operator, held to the conformance suite's accuracy rule.

    outcome = run_case("linear", seed, Target("cpu", "cpu"))

A case follows from its family and its seed. `python -m xpufuse.testing.random_cases` runs many.
"""

from xpufuse.testing.random_cases.families import FAMILIES, case_for
from xpufuse.testing.random_cases.running import Outcome, run_case, run_family

__all__ = ["FAMILIES", "Outcome", "case_for", "run_case", "run_family"]
