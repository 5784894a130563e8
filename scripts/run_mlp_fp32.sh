#!/usr/bin/env bash
# Trains the MLP in fp32. Usage: run_mlp_fp32.sh MODE [xpu-bench flags]
set -euo pipefail

# shellcheck source=scripts/run_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/run_common.sh"
run_workload mlp --precision fp32 -- "$@"
