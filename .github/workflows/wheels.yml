name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    steps:
      - name: Make room for torch in each test's environment
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@v6
      - if: runner.arch == 'X64'
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Install Intel's compilers for the SYCL runtimes of 2025 and 2026
        if: runner.arch == 'X64'
        run: |
          sudo install -d -o "$USER" /opt/xpufuse
          scripts/install_wheel_toolchains.sh
      - run: pipx run 'cibuildwheel==4.4.*' --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ runner.arch }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
