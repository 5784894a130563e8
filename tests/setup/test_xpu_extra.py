"""pip resolves the xpu extra, among empty wheels that require what Intel's and PyTorch's do."""

import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def metadata(name, version, *requirements):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: xpu"]
    return "\n".join(lines + [f"Requires-Dist: {each}" for each in requirements]) + "\n"


def offer(folder, name, version, *requirements):
    stem = f"{name}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata(name, version, *requirements))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")


@pytest.mark.slow
def test_an_older_onednn_is_taken_rather_than_another_torch(machine):
    folder = machine.root
    extra = [each.partition(";")[0] for each in PROJECT["optional-dependencies"]["xpu"]]
    offer(folder, "xpufuse", "99", "torch", *(f"{each}; extra == 'xpu'" for each in extra))
    offer(folder, "torch", "2.99")
    for onednn, runtime in (("2026.0.2", "2026.1"), ("2026.1.0", "2026.2")):
        offer(folder, "onednn", onednn, f"dpcpp_cpp_rt>={runtime}")
        offer(folder, "dpcpp_cpp_rt", runtime)
    installed = metadata("torch", "2.15.0+xpu", "dpcpp_cpp_rt==2026.1")
    machine.write(machine.packages / "torch-2.15.0+xpu.dist-info/METADATA", installed)

    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "--find-links", "."]
    report = subprocess.check_output([*pip, "./xpufuse-99-py3-none-any.whl[xpu]"], text=True)
    wanted = {"dpcpp_cpp_rt-2026.1", "onednn-2026.0.2", "xpufuse-99"}
    assert set(report.rpartition("Would install")[2].split()) == wanted
