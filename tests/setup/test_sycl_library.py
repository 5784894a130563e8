"""Which of a wheel's SYCL libraries a torch gets, and what the doctor says if none fits."""

import importlib.util
import json
from types import SimpleNamespace

import pytest
import torch

from xpu_bench.doctor.failures import explain_message
from xpufuse.runtime.backends import sycl_library


@pytest.fixture
def use_torch(tmp_path, monkeypatch):
    """Beside a wheel whose libraries are empty, so that loading one fails with its name."""
    for compiler in ("2025.3.2", "2026.0.0"):
        folder = tmp_path / f"sycl-{compiler[:4]}"
        folder.mkdir()
        (folder / "build.json").write_text(json.dumps({"compiler": compiler, "gpus": {}}))
        (folder / "libxpufuse_sycl.so").touch()
    module = SimpleNamespace(origin=tmp_path / "_sycl.abi3.so")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: module)

    def use(version, compiler):
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setattr(torch.version, "xpu", compiler, raising=False)

    return use


@pytest.mark.parametrize(
    ("compiler", "year"), [("20250301", 2025), ("20260000", 2026), ("20260102", 2026)]
)
def test_takes_the_library_of_torchs_year(use_torch, compiler, year):
    use_torch("2.12.0+xpu", compiler)
    with pytest.raises(ImportError, match=f"sycl-{year}/libxpufuse_sycl.so: file too short"):
        sycl_library.load()


@pytest.mark.parametrize(
    ("version", "compiler", "words", "code"),
    [
        ("2.5.1+xpu", None, "upgrade torch", "sycl-preview"),
        ("2.9.1+xpu", "20250201", "oneAPI 2025.2, .* for 2025.3 and 2026.0", "no-sycl-library"),
        ("2.20.0+xpu", "20270000", "oneAPI 2027.0", "no-sycl-library"),
    ],
)
def test_loads_nothing_for_another_runtime(use_torch, version, compiler, words, code):
    use_torch(version, compiler)
    with pytest.raises(ImportError, match=words) as refusal:
        sycl_library.load()
    assert explain_message(str(refusal.value)).code == code


def test_a_torch_without_xpu_follows_the_installed_runtime(use_torch, tmp_path, monkeypatch):
    use_torch("2.12.0+cpu", None)
    metadata = tmp_path / "intel_sycl_rt-2025.3.3.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: intel-sycl-rt\nVersion: 2025.3.3\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert sycl_library.chosen_build().compiler == "2025.3.2"
