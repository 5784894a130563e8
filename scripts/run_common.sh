# shellcheck shell=bash
# Sourced by the run scripts.

# shellcheck source=find_python.sh
source "$(dirname "${BASH_SOURCE[0]}")/find_python.sh"

# run_workload WORKLOAD PRESET_FLAG... -- MODE USER_FLAG...
run_workload() {
  local command=()
  while [[ $1 != -- ]]; do
    command+=("$1")
    shift
  done
  shift

  local mode=${1:-} fusion
  local usage="usage: ${0##*/} cpu|xpu|cuda|cpu_fused|xpu_fused|cuda_fused [xpu-bench flags]"
  case $mode in
    cpu | xpu | cuda) fusion=--no-use-fused ;;
    cpu[_-]fused | xpu[_-]fused | cuda[_-]fused) fusion=--use-fused ;;
    -h | --help)
      echo "$usage"
      exit 0
      ;;
    *)
      echo "${mode:+unknown mode \"$mode\"; }$usage" >&2
      exit 2
      ;;
  esac
  shift

  local python
  python=$(find_python "$(dirname "${BASH_SOURCE[0]}")/..")

  # The user's flags come last, so that they override the presets.
  exec "$python" -m xpu_bench.cli "${command[@]}" --device "${mode%[_-]fused}" "$fusion" "$@"
}
