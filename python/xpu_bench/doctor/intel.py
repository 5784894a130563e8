"""What stands between PyTorch and an Intel GPU, and what to expect of one that it finds."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from xpu_bench.doctor.architectures import target_names
from xpu_bench.doctor.failures import INSTALL_EXTRA, explain_failure, explain_message
from xpu_bench.doctor.findings import Finding
from xpu_bench.doctor.host import check_host
from xpu_bench.doctor.probing import probe
from xpu_bench.doctor.toolchain import check_compiler, installed_torch

DEVICE_FILTERS = ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")
DRIVER_GUIDE = "https://dgpu-docs.intel.com has the packages"


def check_intel(facts: dict[str, Any], seconds: float) -> list[Finding]:
    findings = []
    if not facts.get("devices"):
        findings += check_host() + check_level_zero(seconds) + _check_filters()
    for device in facts.get("devices", []):
        findings += _check_device(device, facts)
    if objection := facts.get("onednn_objection"):
        findings.append(_explain_onednn(objection))
    # A wheel's user needs no compiler.
    if facts.get("builds") == 0 and (compiler := check_compiler(installed_torch())):
        findings.append(compiler)
    return findings


def _explain_onednn(objection: str) -> Finding:
    finding = explain_message(objection)
    if "libxpufuse_onednn.so: cannot open" in objection:
        finding = Finding("no-libdnnl", "xpufuse was built without oneDNN", "run `make xpu`")
    # torch has loaded its own runtime, so any other that is asked for is oneDNN's mistake.
    elif finding is None or finding.code in ("mixed-sycl", "no-sycl-runtime"):
        cause = "this oneDNN does not suit torch's SYCL runtime"
        fix = f"uninstall onednn, and {INSTALL_EXTRA}; for a build from source, run `make xpu`"
        finding = Finding("wrong-onednn", cause, fix)
    cause = f"{finding.cause}, so PyTorch runs the products that oneDNN would"
    return replace(finding, cause=cause, blocking=False, evidence=objection)


def check_level_zero(seconds: float) -> list[Finding]:
    probed = probe(["level-zero"], seconds)["level-zero"]
    if probed.failure is not None:
        return [explain_failure(probed.failure)]
    if error := probed.facts.get("loader_error"):
        fix = f"install libze1 and libze-intel-gpu1; {DRIVER_GUIDE}"
        return [Finding("no-level-zero", "Level Zero's loader does not load", fix, evidence=error)]
    if error := probed.facts.get("driver_error"):
        cause = "Level Zero has no Intel GPU driver"
        fix = f"install libze-intel-gpu1; {DRIVER_GUIDE}"
        return [Finding("no-gpu-driver", cause, fix, evidence=error)]
    if status := probed.facts["status"]:
        cause = f"Intel's driver finds no GPU that it can use (zeInit gave {status:#x})"
        fix = f"deal with any finding above, or update libze-intel-gpu1; {DRIVER_GUIDE}"
        return [Finding("driver-without-gpu", cause, fix)]
    return []


def _check_filters() -> list[Finding]:
    return [
        Finding("device-filter", f"{name}={os.environ[name]} may hide the GPU", f"unset {name}")
        for name in DEVICE_FILTERS
        if name in os.environ
    ]


def _check_device(device: dict[str, Any], facts: dict[str, Any]) -> list[Finding]:
    findings = []
    if device["has_fp64"] is False:
        cause = f"{device['name']} has no fp64, so float64 tensors fail on it"
        fix = "keep them on the CPU or convert them to float32; xpufuse's kernels use no fp64"
        findings.append(Finding("no-fp64", cause, fix, blocking=False))
    if device["architecture"] is not None:  # torch 2.5 does not tell.
        findings += _check_precompiled(device["name"], device["architecture"], facts)
    return findings


def _check_precompiled(gpu: str, architecture: int, facts: dict[str, Any]) -> list[Finding]:
    target = next(iter(target_names(architecture)), None)

    def missing(code: str, whose: str, targets: Iterable[str], other_fix: str = "") -> Finding:
        cause = (
            f"{gpu} ({target or hex(architecture)}) is not in {whose} precompiled list "
            f"({', '.join(targets) or 'empty'}), so the first run compiles, perhaps for minutes"
        )
        fix = f"wait; SYCL_CACHE_PERSISTENT=1 keeps the result for later runs{other_fix}"
        return Finding(code, cause, fix, blocking=False)

    findings = []
    if set(target_names(architecture)).isdisjoint(names := facts["torch_precompiled"]):
        findings.append(missing("not-precompiled-in-torch", "PyTorch's", names))
    if architecture in facts.get("not_precompiled", []):
        rebuild = f". Or install ocloc, and run `TORCH_XPU_ARCH_LIST={target} make xpu`"
        fix = rebuild if target else ""
        findings.append(missing("not-precompiled", "xpufuse's", facts["build"]["gpus"], fix))
    return findings
