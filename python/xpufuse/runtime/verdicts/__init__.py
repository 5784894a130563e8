"""Decides by trial where our kernels run, on hardware for which the plans can only guess.

ledger.py says when a trial is held. docs/verdicts.md says what users see.
"""

from contextvars import ContextVar

# Set on a trial's thread. Whatever the whole process shares ignores that thread's calls.
in_trial = ContextVar("in_trial", default=False)
