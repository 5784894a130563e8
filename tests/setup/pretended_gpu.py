"""The body of a `torch` package that reports one Intel GPU, with an `xpufuse` to go with it."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

settings = {
    "architecture": 0x30DC00800,  # An Arc A770.
    "has_fp64": True,
    "gpus": 1,
    "torch_targets": ["pvc", "dg2"],
    "precompiled": True,
    "kernel_error": None,
    "load_error": None,
    "builds": 1,
    "declined": {},
} | globals().get("SETTINGS", {})


class Anything:
    """Stands for every tensor and function."""

    def __call__(self, *arguments, **keywords):
        return self

    __getattr__ = __matmul__ = __call__

    def __iter__(self):
        return iter((self, self))

    def item(self):
        return 512


def ones(*shape, device):
    if settings["kernel_error"]:
        raise RuntimeError(settings["kernel_error"])
    return Anything()


def backend_info(device):
    error = settings["load_error"] if device == "xpu" else None
    return SimpleNamespace(name="native", available=error is None, detail=error or "loaded")


randn = Generator = nn = allclose = Anything()
cuda = SimpleNamespace(_is_compiled=lambda: False)
xpu = SimpleNamespace(
    _is_compiled=lambda: True,
    is_available=lambda: settings["gpus"] > 0,
    device_count=lambda: settings["gpus"],
    get_device_properties=lambda index: SimpleNamespace(name="Some Arc", **settings),
    get_arch_list=lambda: settings["torch_targets"],
)
sys.modules["xpufuse"] = SimpleNamespace(
    backend_info=backend_info,
    force_kernels=nullcontext,
    record=lambda: nullcontext([SimpleNamespace(backend="native", declined=settings["declined"])]),
    functional=Anything(),
)
sys.modules["xpufuse.runtime.verdicts.ledger"] = SimpleNamespace(
    summarize=lambda device: {"measuring": device == "xpu", "folder": "cache", "classes": []}
)
sys.modules["xpufuse.runtime.backends.sycl"] = SimpleNamespace(
    is_precompiled=lambda architecture: settings["precompiled"],
)
build = SimpleNamespace(compiler="2025.3.2", gpus={"dg2": ["12.55.8"]})
sys.modules["xpufuse.runtime.backends.sycl_library"] = SimpleNamespace(
    installed_builds=lambda: [build] * settings["builds"], chosen_build=lambda: build
)
