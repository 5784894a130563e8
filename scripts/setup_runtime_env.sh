# shellcheck shell=bash
# For a system oneAPI: `source scripts/setup_runtime_env.sh` puts the libraries of torch, oneDNN
# and TBB on LD_LIBRARY_PATH, and drops those of other oneAPI releases. PYTHON names the Python.

if [[ ${BASH_SOURCE[0]:-} == "$0" ]]; then
  echo "error: this changes the calling shell, so run: source $0" >&2
  exit 2
fi

# zsh has no BASH_SOURCE, and gives a sourced file's name as $0.
xpufuse_library_path=$(
  scripts=$(dirname "${BASH_SOURCE[0]:-$0}")
  # shellcheck source=find_python.sh
  source "$scripts/find_python.sh"
  run_from_source "$scripts/.." xpu_bench.doctor.library_path
) || {
  unset xpufuse_library_path
  return 1
}
export LD_LIBRARY_PATH=$xpufuse_library_path
unset xpufuse_library_path
