name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux, with Metal emulated
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/micromamba/micromamba
      - run: echo "$RUNNER_TEMP/micromamba" >> "$GITHUB_PATH"
      - run: bash .ci/run

  newest:
    name: The newest releases
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CI: "" # a test skips if the runner lacks its tool
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: make .venv/dev
      - run: .venv/bin/pip install --upgrade jax llguidance 'mlx[cpu]' mlx-lm numpy torch transformers
      - run: make test

  apple-silicon:
    name: Apple silicon, on Metal (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    timeout-minutes: 90
    env:
      TOKENSAMPLER_REQUIRE_METAL: "1" # a missing Metal device fails the tests that need one
      CI: "" # and a test that needs a Linux tool skips, as on a user's Mac
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make --keep-going test test-slow
      - run: .venv/bin/tokensampler check
        if: ${{ !cancelled() }}

  wheels:
    name: Wheels on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<4" build
      - run: python -m cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp310-* cp311-* cp312-* cp313-* cp314-* cp314t-*
          CIBW_SKIP: "*-musllinux_*"
          CIBW_TEST_COMMAND: tokensampler check
      - run: python -m build --sdist
        if: matrix.os == 'ubuntu-24.04'
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/
