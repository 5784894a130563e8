"""Whether icpx can build the back end for the installed torch, found without importing torch.

The build script runs this before anything is installed, so it needs only the standard library.
It prints the release, its runtime's folder and the compiler, or exits with what is wrong.
"""

import importlib.util
import os
import re
import runpy
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from xpu_bench.doctor.findings import Finding
from xpu_bench.doctor.probing import run_limited

INSTALL_XPU_TORCH = (
    "install PyTorch's XPU build, as https://pytorch.org/docs/stable/notes/get_start_xpu.html shows"
)
COMPILER_SECONDS = 10


@dataclass(frozen=True)
class TorchBuild:
    folder: Path
    version: str
    oneapi: str | None  # The release of its SYCL runtime, such as "2025.3".

    @property
    def runtime_folder(self) -> Path:
        """Intel's wheels install into PREFIX/lib, which holds pythonX.Y/site-packages/torch."""
        return self.folder.parent.parent.parent


def installed_torch() -> TorchBuild | None:
    spec = importlib.util.find_spec("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    if path is None or not path.is_file():
        return None
    values = runpy.run_path(str(path))
    version = values["__version__"]
    if compiler := values.get("xpu"):  # As in "20250302".
        return TorchBuild(path.parent, version, f"{compiler[:4]}.{int(compiler[4:6])}")
    # torch 2.5 does not record its compiler.
    return TorchBuild(path.parent, version, "2024" if re.match(r"2\.5\..*xpu", version) else None)


def torch_without_xpu(version: str) -> Finding:
    return Finding(
        "torch-without-xpu",
        f"PyTorch {version} was built without XPU support",
        f"{INSTALL_XPU_TORCH}, using `{sys.executable} -m pip install --force-reinstall`",
    )


def torch_on_preview_runtime(version: str) -> Finding:
    cause = f"PyTorch {version} runs on libsycl-preview, whose queues xpufuse cannot use"
    return Finding("sycl-preview", cause, f"upgrade: {INSTALL_XPU_TORCH}")


def find_compiler() -> str | None:
    return shutil.which(os.environ.get("ICPX") or "icpx")


def check_compiler(torch: TorchBuild | None) -> Finding | None:
    needed = torch.oneapi if torch else None
    if torch and needed and needed < "2025":
        return torch_on_preview_runtime(torch.version)
    fix = (
        f"install Intel's oneAPI DPC++/C++ Compiler {needed or 'of the release that torch uses'}, "
        "and put its icpx on PATH or name it in ICPX"
    )
    if (compiler := find_compiler()) is None:
        where = f"at ICPX={os.environ['ICPX']}" if os.environ.get("ICPX") else "on PATH"
        return Finding("no-icpx", f"there is no icpx {where} to build the back end with", fix)
    try:
        status, output = run_limited([compiler, "--version"], COMPILER_SECONDS)
    except OSError as error:
        status, output = None, str(error)
    release = re.search(r"oneAPI DPC\+\+/C\+\+ Compiler (\d+\.\d+)", output)
    if status != 0 or release is None:
        cause = f"{compiler} does not run, or is not Intel's oneAPI compiler"
        return Finding("no-icpx", cause, fix, evidence=output.strip())
    if torch and needed and needed != release[1]:
        cause = (
            f"{compiler} is release {release[1]}, "
            f"but PyTorch {torch.version} uses the SYCL runtime of {needed}"
        )
        return Finding("wrong-icpx", cause, fix)
    return None


def main() -> None:
    torch = installed_torch()
    if torch is None:
        findings = [Finding("no-torch", f"{sys.executable} has no PyTorch", INSTALL_XPU_TORCH)]
    else:
        findings = [] if torch.oneapi else [torch_without_xpu(torch.version)]
    if finding := check_compiler(torch):
        findings.append(finding)
    if findings or torch is None:
        sys.exit("\n".join(f"error: {each.cause}; {each.fix}" for each in findings))
    print(torch.oneapi, torch.runtime_folder, Path(str(find_compiler())).absolute(), sep="\n")


if __name__ == "__main__":
    main()
