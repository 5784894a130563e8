"""Why Linux offers no Intel GPU: the hardware, the kernel's driver, and the device files."""

import grp
import os
from pathlib import Path

from xpu_bench.doctor.findings import Finding

INTEL_VENDOR = "0x8086"
DISPLAY_CLASS = "0x03"


def check_host(root: Path = Path("/")) -> list[Finding]:
    if "microsoft" in _read(root / "proc/sys/kernel/osrelease").lower():
        return _check_wsl(root)
    gpus = [
        device
        for device in sorted(root.glob("sys/bus/pci/devices/*"))
        if _read(device / "vendor") == INTEL_VENDOR
        and _read(device / "class").startswith(DISPLAY_CLASS)
    ]
    if not gpus:
        fix = "if there is one, enable it in the firmware, or pass it to this virtual machine"
        return [Finding("no-intel-gpu", "there is no Intel GPU on the PCI bus", fix)]
    return [finding for gpu in gpus for finding in _check_gpu(root, gpu)]


def _check_wsl(root: Path) -> list[Finding]:
    if (root / "dev/dxg").exists():
        return _check_access(root / "dev/dxg")
    fix = (
        "install Intel's graphics driver in Windows, check that `wsl -l -v` says version 2, then "
        "run `wsl --update` and `wsl --shutdown`; give a container `--device /dev/dxg`"
    )
    return [Finding("wsl-without-dxg", "this is WSL, and there is no /dev/dxg", fix)]


def _check_gpu(root: Path, gpu: Path) -> list[Finding]:
    name = f"the Intel GPU at {gpu.name} (device {_read(gpu / 'device')})"
    render = next(gpu.glob("drm/renderD*"), None)
    if render is None:
        driver = (gpu / "driver").resolve().name if (gpu / "driver").exists() else None
        cause = f"{name} is bound to {driver}" if driver else f"{name} has no kernel driver"
        fix = "boot a kernel whose i915 or xe driver knows it, without nomodeset; see `dmesg`"
        return [Finding("no-kernel-driver", cause, fix)]
    node = root / "dev/dri" / render.name
    if not node.exists():
        fix = "start the container with `--device /dev/dri`"
        return [Finding("no-render-device", f"{name} has a driver, but {node} is missing", fix)]
    return _check_access(node)


def _check_access(node: Path) -> list[Finding]:
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        number = node.stat().st_gid
        group = next((each.gr_name for each in grp.getgrall() if each.gr_gid == number), number)
        fix = (
            f"run `sudo usermod -aG {group} $USER` and log in again; "
            f"give a container `--group-add {number}`"
            if number != 0
            else f"run `sudo chgrp render {node}`, `sudo chmod g+rw {node}` and "
            "`sudo usermod -aG render $USER`, and log in again"
        )
        return [Finding("no-render-access", f"cannot open {node}: {error.strerror}", fix)]
    return []


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
