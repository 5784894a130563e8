#!/usr/bin/env bash
# Fills /opt/xpufuse with what the x86-64 wheel's Intel back end is built with. It needs Docker and
# micromamba. Each year's compiler is of the oldest release that the wheel is to run on.
set -euo pipefail

folder=/opt/xpufuse
scripts=$(cd "$(dirname "$0")" && pwd)

docker run --rm -v "$folder:$folder" -v "$scripts:/scripts" debian:12 \
  sh -c "apt-get update && /scripts/install_ocloc.sh $folder/ocloc"

micromamba create -q -y -p "$folder/2025/compiler" --override-channels -c conda-forge \
  dpcpp_impl_linux-64=2025.3.2
mkdir -p "$folder/2026"
docker run --rm -v "$folder:$folder" intel/deep-learning-essentials:2026.0.0-devel-ubuntu22.04 \
  cp -a /opt/intel/oneapi/compiler/2026.0 "$folder/2026/compiler"

# These wheels hold no Python, only lib/ and include/.
for version in 2025.3.0 2026.0.0; do
  python3 -m venv "$folder/${version%%.*}/onednn"
  "$folder/${version%%.*}/onednn/bin/pip" install -q --no-deps "onednn==$version" "onednn-devel==$version"
done
