"""Repairs a wheel as a release would, installs it where there is no compiler, and trains with it.

SYCL's CPU device stands for the GPU. This Python lends its torch, under the metadata of an XPU
build, so that pip has to resolve the xpu extra beside that build's pins.
"""

import importlib.metadata
import json
import shlex
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def repaired(wheel: Path) -> Path:
    settings = tomllib.loads((SCRIPTS.parent / "pyproject.toml").read_text())
    (x86,) = settings["tool"]["cibuildwheel"]["overrides"]
    folder = wheel.with_name("repaired")
    words = shlex.split(x86["repair-wheel-command"])
    subprocess.run([each.format(dest_dir=folder, wheel=wheel) for each in words], check=True)
    (result,) = folder.iterdir()
    return result


def check_contents(wheel: Path) -> str:
    """Returns the version of the compiler."""
    folder = wheel.with_name("unpacked")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    for library in folder.rglob("*.so*"):
        assert library.name.startswith(("_", "libxpufuse_")), f"{library.name} was vendored"
        paths = subprocess.check_output(["patchelf", "--print-rpath", library], text=True)
        absolute = [each for each in paths.split(":") if each.startswith("/")]
        assert not absolute, f"{library.name} names {absolute}"
    (build,) = folder.glob("xpufuse/sycl-*/build.json")
    version: str = json.loads(build.read_text())["compiler"]
    return version


def make_environment(folder: Path, runtime: str) -> None:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # Plain paths, so that an editable xpufuse among those packages stays out of sight.
    lent = [entry for entry in sys.path if entry.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(lent) + "\n")
    version = importlib.metadata.version("torch").partition("+")[0] + "+xpu"
    metadata = packages / f"torch-{version}.dist-info" / "METADATA"
    metadata.parent.mkdir()
    metadata.write_text(
        f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        f"Requires-Dist: intel-sycl-rt=={runtime}\nRequires-Dist: intel-opencl-rt=={runtime}\n"
    )


def main(built: Path) -> None:
    wheel = repaired(built)
    runtime = check_contents(wheel)
    folder = built.with_name("venv")
    make_environment(folder, runtime)
    python = folder / "bin/python"

    def install(*arguments: str | Path) -> None:
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "-q", "--no-compile", *arguments], check=True)

    def train(products: str) -> None:
        environment = {
            "PATH": str(python.parent),
            "HOME": str(folder),
            "OCL_ICD_FILENAMES": str(folder / "lib/libintelocl.so"),
            "ONEAPI_DEVICE_SELECTOR": "opencl:cpu",
            "SYCL_CACHE_PERSISTENT": "1",
            "OMP_WAIT_POLICY": "passive",
            "XPUFUSE_BACKEND": "sycl",
        }
        command = [python, SCRIPTS / "try_xpu_training.py", runtime, products]
        subprocess.run(command, env=environment, cwd=folder, check=True)

    # pip would otherwise be content with an xpufuse among the borrowed packages.
    install("--ignore-installed", "--no-deps", wheel)
    install(wheel)
    train("vendor+epilogue")
    install(f"{wheel}[xpu]")
    train("onednn")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
