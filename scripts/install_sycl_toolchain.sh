#!/usr/bin/env bash
# Sets up all that the SYCL tests need, in one folder. Parts that are there already stay.
#   compiler/  icpx, from conda-forge
#   ocloc/     Intel's compiler for its GPUs, from Debian unstable, unless OCLOC names one
#   venv/      the runtime wheels that torch's XPU build brings, oneDNN, and PYTHON's packages
# shellcheck disable=SC2317 # The loop at the end calls each install_ function.
set -euo pipefail

usage="usage: ${0##*/} PYTHON FOLDER"
python=${1:?$usage}
mkdir -p "${2:?$usage}"
folder=$(cd "$2" && pwd)
version=2025.3.2

if [[ $(uname -sm) != "Linux x86_64" ]]; then
  echo "error: Intel's SYCL compiler runs only on x86-64 Linux" >&2
  exit 1
fi

install_compiler() {
  local conda
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "error: icpx comes from conda-forge; install micromamba, mamba or conda" >&2
    return 1
  fi
  "$conda" create -q -y -p "$folder/compiler" --override-channels -c conda-forge \
    "dpcpp_impl_linux-64=$version"
}

install_ocloc() {
  if [[ -n ${OCLOC:-} ]]; then
    mkdir -p "$folder/ocloc/bin"
    ln -s "$(realpath "$(command -v "$OCLOC")")" "$folder/ocloc/bin/ocloc"
  else
    "$(dirname "$0")/install_ocloc.sh" "$folder/ocloc"
  fi
}

install_venv() {
  "$python" -m venv --without-pip "$folder/venv"
  "$python" -m pip --disable-pip-version-check --python "$folder/venv/bin/python" install -q \
    "intel-sycl-rt==$version" "intel-opencl-rt==$version" "dpcpp-cpp-rt==$version" \
    "onednn==${version%.*}.*" "onednn-devel==${version%.*}.*"
  # Plain paths, so that an editable xpufuse among those packages stays out of sight.
  local packages=("$folder"/venv/lib/python3*/site-packages)
  "$python" -c 'import sys; print(*sys.path, sep="\n")' | grep -- '-packages$' > "${packages[0]}/borrowed.pth"
}

installs=()
for part in compiler ocloc venv; do
  [[ ! -e $folder/$part.installed ]] || continue
  (
    rm -rf "${folder:?}/$part"
    "install_$part"
    touch "$folder/$part.installed"
  ) &
  installs+=($!)
done
status=0
for install in "${installs[@]}"; do
  wait "$install" || status=$?
done
exit "$status"
