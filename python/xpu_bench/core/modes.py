"""The ways to run a workload. Each is one row of `compare`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    name: str
    channels_last: bool = False
    torch_fused_optimizer: bool = False
    compiled: bool = False
    uses_xpufuse: bool = False


EAGER = Mode("eager")
TUNED = Mode("tuned", channels_last=True, torch_fused_optimizer=True)
COMPILED = Mode("compiled", channels_last=True, torch_fused_optimizer=True, compiled=True)
FUSED = Mode("fused", channels_last=True, uses_xpufuse=True)

MODES = {mode.name: mode for mode in (EAGER, TUNED, COMPILED, FUSED)}
