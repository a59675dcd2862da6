# Builds and audits a release's files. Publishing them is left to a maintainer.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  x86-64:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && apt-get install --yes git
      - uses: actions/checkout@v4
      - if: github.ref_type == 'tag'
        name: The tag names the version
        run: grep -F "project(nybble VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - uses: ./.github/actions/prepare
        with:
          cache: release-x86-64
      - run: python3 scripts/matrix --markdown wheel sdist >>"$GITHUB_STEP_SUMMARY"
      - run: mkdir dist && cp build/matrix/wheel/dist/*.whl build/matrix/sdist/*.tar.gz dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-x86-64
          path: dist

  # Thor and DGX Spark come with CUDA 13, and no AMD GPU has an Arm host.
  aarch64:
    runs-on: ubuntu-24.04-arm
    container: debian:12
    steps:
      - run: apt-get update && apt-get install --yes git
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          cache: release-aarch64
      - run: scripts/setup build cuda-13.0 wheel
      - run: CUDACXX=$PWD/.cuda-13.0/bin/nvcc TARGETS='80;90a;100;110;120' scripts/wheel build/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist-aarch64
          path: build/wheel/dist

  macos:
    runs-on: macos-15
    env:
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install build huggingface-hub ninja numpy torch
      - run: cmake --preset release -DNYBBLE_BUILD_TESTS=ON
      - run: cmake --build build/release --target libnybble.dylib nybble_cli nybble_tests
      - run: ctest --preset release -R '^cpu$|^Package'
      - run: python -m build --wheel
      - run: tests/wheel/install-and-use python dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist-macos
          path: dist

  # The runner comes with MinGW's g++, CMake and Ninja. Its tests are the only ones on Windows itself.
  windows:
    runs-on: windows-2025
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip wheel . --no-deps --wheel-dir dist
        env:
          CXX: g++
          CMAKE_GENERATOR: Ninja
      - run: python -m pip install dist/*.whl --requirement tests/python/windows-requirements.txt
      - run: python -m pytest tests/python/test_command*.py tests/python/test_changing_files.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist-windows
          path: dist
