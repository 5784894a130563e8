"""Lifts Level Zero's limit of 4 GB on one allocation, as importing IPEX's XPU build did."""

import os

import torch

SWITCH = "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS"


def lift_limit() -> None:
    # Asking for a device would start the runtime before it can see the variable.
    if "xpu" in torch.__version__ or getattr(torch.version, "xpu", None):
        os.environ.setdefault(SWITCH, "1")
