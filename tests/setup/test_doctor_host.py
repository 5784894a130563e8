"""Faults of the kernel and its device files, in a copy of /sys and /dev with real permissions."""

import contextlib
import os
from pathlib import Path

import pytest

from xpu_bench.doctor.host import check_host

SLOT = "sys/bus/pci/devices/0000:03:00.0"
NOBODY = 65534


def findings():
    return {finding.code: finding for finding in check_host(Path())}


def add_card(machine, vendor="0x8086", kind="0x030000", driver="i915"):
    for name, value in {"vendor": vendor, "class": kind, "device": "0x56a0"}.items():
        machine.write(f"{SLOT}/{name}", f"{value}\n")
    if driver:
        Path(SLOT, "driver").symlink_to(machine.write(f"sys/bus/pci/drivers/{driver}"))
    if driver == "i915":
        Path(SLOT, "drm/renderD129").mkdir(parents=True)


@contextlib.contextmanager
def unprivileged():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(("vendor", "kind"), [("0x10de", "0x030000"), ("0x8086", "0x020000")])
def test_other_hardware(machine, vendor, kind):
    add_card(machine, vendor, kind)
    assert set(findings()) == {"no-intel-gpu"}


@pytest.mark.parametrize(("driver", "words"), [(None, "no kernel driver"), ("vfio-pci", "vfio")])
def test_no_graphics_driver(machine, driver, words):
    add_card(machine, driver=driver)
    assert words in findings()["no-kernel-driver"].cause


def test_a_container_without_the_render_device(machine):
    add_card(machine)
    machine.write("dev/dri/renderD128")  # Another vendor's.
    assert "renderD129" in findings()["no-render-device"].cause


@pytest.mark.parametrize(("mode", "codes"), [(0o666, set()), (0o444, {"no-render-access"})])
def test_access_to_the_render_device(machine, mode, codes):
    add_card(machine)
    machine.write("dev/dri/renderD129").chmod(mode)
    with unprivileged():
        assert set(findings()) == codes


def test_wsl(machine):
    machine.write("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n")
    assert set(findings()) == {"wsl-without-dxg"}
    machine.write("dev/dxg")
    assert findings() == {}
