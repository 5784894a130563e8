"""The interface of Intel Extension for PyTorch 2.8, for `from xpufuse import ipex`.

Like the original, it adds a few names to PyTorch when it is imported, and sets one variable:
see `torch_names` and `allocations`.
"""

from torch import xpu
from torch.backends.mkldnn import VERBOSE_OFF, VERBOSE_ON, VERBOSE_ON_CREATION, verbose

import xpufuse
from xpufuse.ipex import allocations, llm, successors, torch_names
from xpufuse.ipex.frontend import optimize
from xpufuse.ipex.settings import (
    FP32MathMode,
    disable_auto_channels_last,
    enable_auto_channels_last,
    enable_onednn_fusion,
    get_fp32_math_mode,
    set_fp32_math_mode,
)

# Scripts compare this with the release that they need.
__version__ = f"2.8.0+xpufuse.{xpufuse.__version__}"

__all__ = [
    "VERBOSE_OFF",
    "VERBOSE_ON",
    "VERBOSE_ON_CREATION",
    "FP32MathMode",
    "disable_auto_channels_last",
    "enable_auto_channels_last",
    "enable_onednn_fusion",
    "get_fp32_math_mode",
    "has_cpu",
    "has_xpu",
    "llm",
    "optimize",
    "optimize_transformers",
    "set_fp32_math_mode",
    "verbose",
    "version",
    "xpu",
]

allocations.lift_limit()
torch_names.install()

has_xpu = xpu.is_available
optimize_transformers = llm.optimize  # Its older name.


def has_cpu() -> bool:
    return True


def version() -> None:
    print(f"xpufuse {xpufuse.__version__}, with the interface of Intel Extension for PyTorch 2.8")


__getattr__ = successors.refusal(__name__)
