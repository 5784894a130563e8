"""The state of the process that a recording depends on, and that which rules a replay out."""

from operator import call

import torch

from xpufuse import recording
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.eligibility import why_transformed
from xpufuse.runtime.torch_internals import (
    dispatch_mode_count,
    is_any_autocast_enabled,
    kernel_setting_readers,
)
from xpufuse.switches import switches

_READERS = *kernel_setting_readers(), torch.is_grad_enabled, is_any_autocast_enabled


def settings() -> tuple[object, ...]:
    """Those that choose kernels. Dynamo's guards cover the rest, such as autocast's dtype."""
    return (
        switches.force_kernels,
        switches.measure_all,
        switches.measure_none,
        switches.split_fp32,
        switches.portable_kernels,
        *map(call, _READERS),
    )


def why_not_now() -> str | None:
    if not switches.replay:
        return "replay is switched off"
    if recording.listeners or switches.check_finite or torch.is_anomaly_enabled():
        return "each call is being watched"
    if dispatch_mode_count() or why_transformed():
        return "a dispatch mode or a transform is active"
    if device_graphs.is_capturing():
        return "it is part of another device graph"
    return None
