# What only a Mac can show: Apple's compilers and, where the runner has a usable one, its GPU.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash # named, so that a pipeline fails when any part of it does

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: macos-15, python: "3.10", torch: "torch==2.11.0" }
          - { runner: macos-latest, python: "3.13", torch: "torch" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    env:
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}

      - name: Build
        id: build
        run: make setup

      # A virtual machine may report a GPU on which not even torch's own kernels run.
      - name: Try the GPU
        run: |
          probe='import torch; assert torch.ones(8, device="mps").bfloat16().exp2().sum() == 16'
          if ! .venv/bin/python -c "$probe"; then
            echo "::warning::MPS does not work on this runner, so only the CPU is tested"
            echo "ONLY_DEVICE=cpu" >> "$GITHUB_ENV"
          fi

      - name: Compile every variant with Apple's compiler
        run: |
          xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
          .venv/bin/python -m tools.compile_metal

      - name: Test
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: .venv/bin/python -m pytest ${ONLY_DEVICE:+--device "$ONLY_DEVICE"}

      - name: Check
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          .venv/bin/python -m torch_metaltile check ${ONLY_DEVICE:+--device "$ONLY_DEVICE"} 2>&1 |
            tee check.txt

      - name: Upload the report
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        uses: actions/upload-artifact@v6
        with:
          name: check-${{ matrix.runner }}
          path: check.txt
