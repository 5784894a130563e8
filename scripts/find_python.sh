# shellcheck shell=bash
# Sourced by the other scripts. ROOT is the top of the source tree.

# find_python ROOT: $PYTHON, or else the one that make set up, or else the active one.
find_python() {
  if [[ -z ${PYTHON:-} && -x $1/.venv/bin/python ]]; then
    echo "$1/.venv/bin/python"
  else
    echo "${PYTHON:-python3}"
  fi
}

# run_from_source ROOT MODULE: runs a module of ours that need not be installed.
run_from_source() {
  PYTHONPATH=$1/python${PYTHONPATH:+:$PYTHONPATH} "$(find_python "$1")" -m "$2"
}
