#!/usr/bin/env bash
# Installs the last commit into FOLDER/site as a user would: from a git URL, in an isolated build,
# with the system's Python, pip and CMake. Wherever there is an nvcc, its back end must be built.
set -euo pipefail

rm -rf "${1:?usage: ${0##*/} FOLDER}"
mkdir -p "$1/temporary"
folder=$(cd "$1" && pwd)
root=$(cd "$(dirname "$0")/.." && pwd)

nvcc=$(command -v nvcc || true)
export PATH=/usr/bin:/bin${nvcc:+:${nvcc%/*}}
unset CMAKE_EXECUTABLE
cmake --version
python3 -m venv "$folder/venv"
# ccache can reuse the objects of `make build` if pip's clone lies under its base_dir, and builds
# in a folder of the same name.
TMPDIR=$folder/temporary SKBUILD_BUILD_DIR=build/python \
  "$folder/venv/bin/pip" install --no-deps --target "$folder/site" "git+file://$root"

if [[ -n $nvcc && ! -e $folder/site/xpufuse/libxpufuse_cuda.so ]]; then
  cat "$folder/site/xpufuse/cuda-build.log"
  echo "error: the NVIDIA back end was left out" >&2
  exit 1
fi
