# tests/docs/test_workflow.py keeps these lists equal to tox.ini.
name: tests

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The CPU build of the pinned torch sorts above the default one, which brings gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  default:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        env:
          - tests
          - oldest-short
          - lint
          - core
          - core-py310
          - core-py313
          - core-py314
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default.
          python-version: |
            3.10
            3.13
            3.14
            3.11
      # It installs the S3 server that the tests start.
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/tox -e ${{ matrix.env }} --skip-missing-interpreters false

  on-request:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        env:
          - core-py311
          - core-py312
          - thorough
          - manual
          - oldest
          - newest
          - sim
          - hf
          - bmt
          - megatron
          - deepspeed
          - bitsandbytes
          - torchao
          - plugins
          - example
          - sft
          - pairs
          - differential
          - install
          - operations
          - zoo
          - pretrained
          - nodes
          - bench
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      # It installs the S3 server that the tests start.
      - uses: mamba-org/setup-micromamba@v2
      - if: matrix.env != 'nodes'
        run: scripts/tox -e ${{ matrix.env }} --skip-missing-interpreters false
      - if: matrix.env == 'nodes'
        name: Install Slurm, without starting its services
        run: |
          printf '#!/bin/sh\nexit 101\n' | sudo tee /usr/sbin/policy-rc.d
          sudo chmod +x /usr/sbin/policy-rc.d
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends slurm-wlm
      - if: matrix.env == 'nodes'
        name: Run as root, which network namespaces need
        run: sudo --preserve-env env "PATH=$PATH" scripts/tox -e nodes
