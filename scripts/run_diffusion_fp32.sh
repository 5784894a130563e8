#!/usr/bin/env bash
# Trains the U-Net in fp32. Usage: run_diffusion_fp32.sh MODE [xpu-bench flags]
set -euo pipefail

# shellcheck source=scripts/run_common.sh
source "$(dirname "${BASH_SOURCE[0]}")/run_common.sh"
run_workload diffusion --precision fp32 --batch-size 64 --base-ch 96 -- "$@"
