"""The ways to run a workload. Each is one row of `compare`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mode:
    name: str
    channels_last: bool = False
    torch_fused_optimizer: bool = False
    compiled: bool = False
    uses_xpufuse: bool = False
    # Overrides --tf32. Such a mode has a precision of its own, so it is nobody's peer.
    tf32: bool | None = None
    cuda_graph: bool = False

    @property
    def is_peer(self) -> bool:
        return not self.uses_xpufuse and self.tf32 is None


EAGER = Mode("eager")
TUNED = Mode("tuned", channels_last=True, torch_fused_optimizer=True)
COMPILED = Mode("compiled", channels_last=True, torch_fused_optimizer=True, compiled=True)
TF32 = replace(COMPILED, name="tf32", tf32=True)
FUSED = Mode("fused", channels_last=True, uses_xpufuse=True)

MODES = {mode.name: mode for mode in (EAGER, TUNED, COMPILED, TF32, FUSED)}
