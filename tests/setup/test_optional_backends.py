"""A GPU back end that cannot be built is left out, unless it was asked for.

The real CMake files run, with compilers that make empty objects or fail as real ones do.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
UNSUPPORTED_HOST = "host_config.h:1:2: error: #error -- unsupported GNU version!"
# Sets $out and $depends from a compiler's arguments.
READ_ARGUMENTS = """
for each; do case $last in -o) out=$each;; -MF) depends=$each;; esac; last=$each; done
[ -z "$depends" ] || echo "$out:" > "$depends"
"""
NVCC = f"""
case $* in
  --version) echo "nvcc: NVIDIA (R) Cuda compiler driver, V13.0.88";;
  *) echo "{UNSUPPORTED_HOST}" >&2; exit 1;;
esac
"""
ICPX = f"""
[ "$1" = --version ] && echo "$RELEASE" && exit
{READ_ARGUMENTS}
case "$FAULT $*" in
  compiling*/quantized/gemv.cpp*) echo "a.cpp:1:2: error: no such member" >&2; exit 1;;
  precompiling*-fsycl-link*) echo "icpx: error: gen compiler command failed" >&2; exit 1;;
  linking*-fsycl-link*) echo "void f(); static int g = (f(), 0);" | c++ -xc++ -fPIC -c - -o "$out";;
  *) as /dev/null -o "$out";;
esac
"""


class Project:
    def __init__(self, root):
        self.root = root
        self.prefix = root / "prefix"
        nvcc = self.write("bin/nvcc", f"#!/bin/sh{NVCC}")
        launcher = self.write("bin/empty", f'#!/bin/sh{READ_ARGUMENTS}as /dev/null -o "$out"')
        (root / "nvvm/libdevice").mkdir(parents=True)
        self.write("include/sycl/sycl.hpp", "")
        self.write(
            "include/oneapi/dnnl/dnnl_config.h", "#define DNNL_GPU_RUNTIME DNNL_RUNTIME_SYCL"
        )
        for library in ("sycl", "dnnl"):
            self.write(f"lib/lib{library}.so", "/* An empty linker script. */")
        self.environment = os.environ | {
            "CUDACXX": str(nvcc),
            "DNNLROOT": str(root),
            "TORCH_XPU_ARCH_LIST": "none",
        }
        self.settings = {
            "CMAKE_CXX_COMPILER_LAUNCHER": launcher,
            "XPUFUSE_ICPX": self.write("bin/icpx", f"#!/bin/sh\nRELEASE=2025.3.2{ICPX}"),
        }

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        path.chmod(0o755)
        return path

    def run(self, *command, **variables):
        environment = self.environment | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def install(self, variables, **changes):
        """For C++, with make. Returns the step that failed, or else the build."""
        settings = self.settings | {"XPUFUSE_CPU": "OFF", "XPUFUSE_CUDA": "OFF"} | changes
        flags = [f"-D{name}={value}" for name, value in settings.items()]
        build = self.root / "build"
        shutil.rmtree(self.prefix, ignore_errors=True)
        # So that the kernels compile again.
        for made in build.rglob("src/sycl/*.o"):
            made.unlink()
        for step in (["-G", "Unix Makefiles", "-S", ROOT, "-B", build, *flags], ["--build", build]):
            done = self.run("cmake", *step, **variables)
            if done.returncode != 0:
                return done
        self.run("cmake", "--install", build, "--prefix", self.prefix).check_returncode()
        return done

    def installed(self):
        return {path.name for path in self.prefix.rglob("*")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """One build folder, so that each test also meets what the others left there."""
    return Project(tmp_path_factory.mktemp("project"))


def test_a_back_end_that_builds_is_installed(project):
    done = project.install({}, XPUFUSE_SYCL="AUTO")
    assert (done.returncode, "Leaving out" in done.stderr) == (0, False), done.stderr
    assert {
        "libxpufuse_sycl.so",
        "libxpufuse_onednn.so",
        "xpufuse-sycl.cmake",
    } <= project.installed()


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"FAULT": "compiling"}, "no such member"),
        ({"FAULT": "precompiling"}, "gen compiler command failed"),
        ({"FAULT": "linking"}, "undefined reference"),
        ({"TORCH_XPU_ARCH_LIST": "no-such-gpu"}, "TORCH_XPU_ARCH_LIST"),
    ],
    ids=["compiling", "precompiling", "linking", "configuring"],
)
def test_any_failure_leaves_it_out_with_the_reason(project, variables, reason):
    done = project.install(variables, XPUFUSE_SYCL="AUTO")
    assert (done.returncode, "Leaving out the sycl" in done.stderr) == (0, True), done.stderr
    assert "xpufuse-config.cmake" in project.installed()
    assert not {"libxpufuse_sycl.so", "xpufuse-sycl.cmake"} & project.installed()
    with pytest.raises(ImportError, match=f"was left out: .*{reason}"):
        runpy.run_path(project.root / "build/optional/sycl/_sycl.py")


def test_a_back_end_that_was_asked_for_fails_the_build(project):
    done = project.install({"FAULT": "compiling"}, XPUFUSE_SYCL="ON")
    assert (done.returncode != 0, "no such member" in done.stderr) == (True, True)
    done = project.install({}, XPUFUSE_SYCL="OFF", XPUFUSE_CUDA="ON")
    assert (done.returncode != 0, "unsupported GNU version" in done.stderr) == (True, True)


def test_pip_installs_the_rest_and_the_doctor_says_what_is_missing(project, machine, doctor):
    pytest.importorskip("scikit_build_core")
    site = project.root / "site"
    second = project.write("bin/second-icpx", f"#!/bin/sh\nRELEASE=2026.0.0{ICPX}")
    settings = project.settings | {"XPUFUSE_SECOND_ICPX": second, "XPUFUSE_RELOCATABLE": "ON"}
    defines = ";".join(f"{name}={value}" for name, value in settings.items())
    pip = sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"
    done = project.run(*pip, "--no-compile", "--target", site, ROOT, SKBUILD_CMAKE_DEFINE=defines)
    assert done.returncode == 0, done.stderr
    native = {path.name for path in site.glob("xpufuse/*") if path.suffix in (".so", ".log")}
    assert native == {
        *("_cpu.abi3.so", "libxpufuse_cpu.so", "_sycl.abi3.so"),
        *("_plans.abi3.so", "cuda-build.log"),
    }
    for year in (2025, 2026):
        files = {path.name: path.read_bytes() for path in site.glob(f"xpufuse/sycl-{year}/*")}
        assert set(files) == {"libxpufuse_sycl.so", "libxpufuse_onednn.so", "build.json"}
        assert f'"compiler": "{year}.'.encode() in files["build.json"]
        assert not any(bytes(project.root) in each for each in files.values())

    machine.torch_with_gpu()
    with (machine.packages / "torch/__init__.py").open("a") as source:
        source.write(
            f"sys.modules['xpufuse'].__path__ = [{str(site / 'xpufuse')!r}]\n"
            "sys.modules['xpufuse'].__spec__ = None\n"
            "sys.modules['xpufuse'].backend_info = lambda _: SimpleNamespace(\n"
            "    available=False, detail='this PyTorch sees no NVIDIA GPU')\n"
            # An editable installation's finder would answer first.
            "sys.meta_path[:] = [each for each in sys.meta_path if isinstance(each, type)]\n"
        )
    finding = doctor("--device=cuda")[1]["left-out"]
    assert UNSUPPORTED_HOST in finding["cause"]
    assert str(site / "xpufuse/cuda-build.log") in finding["cause"]
