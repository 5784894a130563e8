name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # Debian, because Intel's compiler for its GPUs comes through Debian's mirror.
      image: python:3.11-bookworm
      # Tests wait for killed processes to be reaped, and share tensors between processes.
      options: --init --shm-size 2g
      volumes:
        - /usr/local/lib/android:/unused/android
        - /usr/share/dotnet:/unused/dotnet
    steps:
      - name: Make room for torch and two GPU toolchains
        run: rm -rf /unused/*/*
      - uses: actions/checkout@v6
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Install nvcc
        run: |
          scripts/install_nvcc.sh python /usr/local/cuda
          echo /usr/local/cuda/bin >> "$GITHUB_PATH"
      - name: Let pip clone the checkout, which another user owns
        run: git config --global --add safe.directory "$PWD/.git"
      - run: apt-get update
      - run: .ci/run
