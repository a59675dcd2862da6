name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  BASE: ${{ github.event.pull_request.base.sha }}

jobs:
  tests:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && apt-get install --yes git
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          cache: tests
      - run: scripts/setup cuda-13.0
      - run: PATH=$PWD/.cuda-13.0/bin:$PATH .ci/run

  plan:
    runs-on: ubuntu-24.04
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - id: list
        run: |
          jobs=$(python3 scripts/matrix --list --base "$BASE")
          echo "jobs=$jobs" >>"$GITHUB_OUTPUT"

  matrix:
    needs: plan
    if: needs.plan.outputs.jobs != '[]'
    name: ${{ matrix.job }}
    runs-on: ubuntu-24.04
    container: debian:12
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.jobs) }}
    steps:
      - run: apt-get update && apt-get install --yes git
      - uses: actions/checkout@v4
      - uses: ./.github/actions/prepare
        with:
          cache: ${{ matrix.job }}
      - run: python3 scripts/matrix "$JOB"
        env:
          JOB: ${{ matrix.job }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: result-${{ matrix.job }}
          path: |
            build/matrix/*.json
            build/matrix/*.log

  report:
    needs: [plan, matrix]
    if: ${{ !cancelled() && needs.matrix.result != 'skipped' }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/download-artifact@v4
        with:
          pattern: result-*
          merge-multiple: true
          path: build/matrix
      - run: python3 scripts/matrix --report --markdown --base "$BASE" >>"$GITHUB_STEP_SUMMARY"
