"""Builds set-ups that really have a fault, for the doctor and the scripts to find."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from xpu_bench.cli import main


class Machine:
    """Folders that come first on the search paths of every process that a test starts."""

    def __init__(self, root):
        self.root = root
        self.bin = root / "bin"
        self.prefix_lib = root / "env/lib"
        self.packages = self.prefix_lib / "python3/site-packages"
        self.loader_path = root / "first-on-the-path"

    def write(self, path, text=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, body):
        path = self.write(self.bin / name, f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def icpx(self, release):
        banner = f"Intel(R) oneAPI DPC++/C++ Compiler {release} ({release}.20260101)"
        return self.program("icpx", f"echo '{banner}'")

    def torch(self, source="", version="2.12.0+xpu", compiler="20250302"):
        facts = f"__version__ = {version!r}\nxpu = {compiler!r}\n"
        self.write(self.packages / "torch/version.py", facts)
        self.write(self.packages / "torch/__init__.py", f"__version__ = {version!r}\n{source}")

    def torch_with_gpu(self, **settings):
        """No Intel GPU can be made, so this torch only describes one."""
        source = Path(__file__).with_name("pretended_gpu.py").read_text()
        self.torch(f"SETTINGS = {settings!r}\n{source}")

    def library(self, path, source, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
        subprocess.run([*command, self.write("source.cpp", source), *flags], check=True)
        return path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path / "a machine")
    made.packages.mkdir(parents=True)
    for name, folder in (
        ("PATH", made.bin),
        ("PYTHONPATH", made.packages),
        ("LD_LIBRARY_PATH", made.loader_path),
    ):
        monkeypatch.setenv(name, str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("ICPX", str(made.bin / "icpx"))
    monkeypatch.setenv("ONEAPI_ROOT", str(made.root / "oneapi"))
    for name in ("DNNLROOT", "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(made.root)
    return made


@pytest.fixture
def doctor(machine):
    """Runs `xpu-bench doctor --json`, and returns its report with the findings by code."""

    def run(*flags):
        command = [sys.executable, "-m", "xpu_bench.cli", "doctor", "--json", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.stderr == ""
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["healthy"] else 1)
        sections = [report["torch"], *report["backends"].values()]
        findings = [finding for section in sections for finding in section["findings"]]
        assert all(finding["cause"] and finding["fix"] for finding in findings)
        return report, {finding["code"]: finding for finding in reversed(findings)}

    return run


@pytest.fixture
def command(capsys):
    """Runs `xpu-bench` in this process, and returns its status, output and errors."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        return stopped.value.code, *capsys.readouterr()

    return run
