"""Turns the probe's results into a verdict on PyTorch and on each back end."""

import platform
import sys
from dataclasses import asdict, dataclass
from typing import Any

from xpu_bench.core.options import DeviceType
from xpu_bench.doctor.failures import explain_failure, explain_message
from xpu_bench.doctor.findings import Finding, Section
from xpu_bench.doctor.intel import check_intel
from xpu_bench.doctor.probing import Probed, probe_devices
from xpu_bench.doctor.toolchain import torch_without_xpu

BUILD_FIXES = {
    "cpu": "reinstall with `make build` or `pip install .`",
    "xpu": "install the x86-64 wheel, or run `make xpu` or scripts/build_myops_xpu.sh",
    "cuda": "put nvcc on PATH, then run `make clean build` or `pip install .`",
}
NO_DEVICE_FIXES = {
    "xpu": "check that this torch supports the GPU; SYCL_UR_TRACE=1 shows what fails to load",
    "cuda": "if there is an NVIDIA GPU, check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
}


@dataclass
class Examination:
    torch: Section
    backends: dict[str, Section]

    @property
    def healthy(self) -> bool:
        return all(each.state != "broken" for each in (self.torch, *self.backends.values()))

    def to_json(self) -> dict[str, Any]:
        python = {"version": platform.python_version(), "path": sys.executable}
        return {
            "healthy": self.healthy,
            "platform": platform.platform(),
            "python": python,
            **asdict(self),
        }


def examine(required: DeviceType | None, seconds: float) -> Examination:
    """Looks at every back end, or at one that has to work."""
    devices = [each.value for each in DeviceType if required in (None, each)]
    probed = probe_devices(devices, seconds)
    facts, failure = probed["torch"].facts, probed["torch"].failure
    if failure is None:
        torch = Section("ready", facts["version"], facts=facts)
    else:
        torch = Section("broken", "", [explain_failure(failure)])
    backends = {
        device: _judge(device, probed[device], torch.summary, seconds)
        if device in probed
        else _without_torch(device, seconds)
        for device in devices
    }
    if required is not None and backends[required].state == "unavailable":
        backends[required].state = "broken"
    return Examination(torch, backends)


def _without_torch(device: str, seconds: float) -> Section:
    findings = check_intel({}, seconds) if device == "xpu" else []
    return Section("unchecked", "PyTorch does not load", findings)


def _judge(device: str, probed: Probed, torch_version: str, seconds: float) -> Section:
    facts = probed.facts
    findings = [explain_failure(probed.failure)] if probed.failure else []
    if facts.get("built") is False:
        findings.append(_wrong_torch(device, torch_version))
    if device == "xpu":
        findings += check_intel(facts, seconds)
    if facts.get("devices") == []:
        cause = f"PyTorch finds no {device} device"
        findings.append(Finding("no-device", cause, NO_DEVICE_FIXES[device]))
    if left_out := facts.get("left_out"):
        findings.append(Finding("left-out", left_out, f"mend that and {BUILD_FIXES[device]}"))
    elif facts.get("loaded") is False and _should_load(device, facts):
        detail = facts["detail"]
        findings.append(
            explain_message(detail) or Finding("no-back-end", detail, BUILD_FIXES[device])
        )

    names = [each["name"] for each in facts.get("devices", [])]
    summary = ", ".join(names) or (facts["detail"] if facts.get("loaded") else "")
    if not any(finding.blocking for finding in findings):
        return Section("ready", summary, findings, facts)
    # An XPU build of torch is a choice, whereas a CUDA build is what pip installs by default.
    expected = device == "cpu" or names or (device == "xpu" and facts.get("built"))
    broken = expected or probed.failure
    return Section("broken" if broken else "unavailable", ", ".join(names), findings, facts)


def _should_load(device: str, facts: dict[str, Any]) -> bool:
    """NVIDIA's back end declines without a GPU, and Intel's needs the runtime that torch brings."""
    return device == "cpu" or bool(facts.get("devices" if device == "cuda" else "built"))


def _wrong_torch(device: str, version: str) -> Finding:
    if device == "xpu":
        return torch_without_xpu(version)
    cause = f"PyTorch {version} was built without CUDA support"
    return Finding("torch-without-cuda", cause, "for an NVIDIA GPU, install its CUDA build")
