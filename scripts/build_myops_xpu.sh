#!/usr/bin/env bash
set -euo pipefail

usage="usage: ${0##*/} [--check | pip install's flags]
Builds the package with its Intel GPU back end, and installs it. --check only checks the compiler.
  PYTHON               the Python to install into (default: .venv's, or else python3)
  ICPX                 the compiler (default: icpx on PATH)
  DNNLROOT             a oneDNN with SYCL (default: installs Intel's wheels)
  TORCH_XPU_ARCH_LIST  the GPUs to precompile for, with commas between"
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  echo "$usage"
  exit 0
fi

root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=find_python.sh
source "$root/scripts/find_python.sh"
python=$(find_python "$root")

toolchain=$(run_from_source "$root" xpu_bench.doctor.toolchain)
{ read -r release; read -r runtime; read -r icpx; } <<< "$toolchain"
echo "$icpx matches torch's SYCL runtime, $release"
[[ ${1:-} != --check ]] || exit 0

# oneDNN's versions do not follow the runtime's, so pip finds the newest that takes torch's runtime.
if [[ -z ${DNNLROOT:-} ]]; then
  present='import importlib.metadata as m; print(m.version("intel-sycl-rt"))'
  pinned=$("$python" -c "$present" 2> /dev/null || echo "$release.*")
  range=">=${release%.*},<${release%.*}.$((${release#*.} + 1))"
  "$python" -m pip install "intel-sycl-rt==$pinned" "onednn$range" "onednn-devel$range"
fi

prefix=$("$python" -c 'import sys; print(sys.prefix)')
settings=(XPUFUSE_SYCL=ON "XPUFUSE_ICPX=$icpx" "XPUFUSE_RUNTIME_DIR=$runtime"
  "CMAKE_PREFIX_PATH=${DNNLROOT:-$prefix}")
"$python" -m pip install "${settings[@]/#/--config-settings=cmake.define.}" "$@" "$root"
echo "Installed. To check it: $python -m xpu_bench.cli doctor --device xpu"
