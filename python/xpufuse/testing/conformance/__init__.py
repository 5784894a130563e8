"""What every back end must get right, as checks that need no test framework.

    for check in checks():
        check.run(Target("cpu", "cpu"))

A check raises AssertionError when it fails, and Skipped when it does not apply to the target.
"""

from xpufuse.testing.conformance import (
    accuracy,
    attention,
    attention_dropout,
    attention_sequences,
    autograd,
    batch_norm,
    compilation,
    degenerate,
    elementwise,
    large,
    losses,
    numerics,
    optimizers,
    outputs,
    process,
    projections,
    quantized,
    rows,
    rows_numerics,
    steps,
    steps_autograd,
    tensors,
    writes,
)
from xpufuse.testing.conformance.check import Check, Skipped, Target

__all__ = ["Check", "Skipped", "Target", "checks"]

_MODULES = (
    accuracy,
    tensors,
    numerics,
    elementwise,
    steps,
    autograd,
    batch_norm,
    steps_autograd,
    rows,
    rows_numerics,
    quantized,
    losses,
    projections,
    degenerate,
    writes,
    outputs,
    attention,
    attention_dropout,
    attention_sequences,
    optimizers,
    compilation,
    process,
    large,
)


def checks() -> list[Check]:
    """Every check, with the slow and the large ones towards the end."""
    return [check for module in _MODULES for check in module.section.checks]
