name: Prepare
description: What scripts/setup takes for granted in a Debian or Ubuntu container, and a compiler cache

inputs:
  cache:
    description: Names the compiler cache
    required: true

runs:
  using: composite
  steps:
    - shell: bash
      run: |
        apt-get install --yes --no-install-recommends bzip2 ca-certificates ccache curl make python3
        git config --global --add safe.directory "$PWD"
        {
          echo "CCACHE_DIR=$RUNNER_TEMP/ccache"
          echo CCACHE_COMPILERCHECK=content
          echo CMAKE_CXX_COMPILER_LAUNCHER=ccache
          echo CMAKE_CUDA_COMPILER_LAUNCHER=ccache
        } >>"$GITHUB_ENV"
    - uses: mamba-org/setup-micromamba@v2
      with:
        micromamba-binary-path: /usr/local/bin/micromamba
        init-shell: none
    - uses: actions/cache@v4
      with:
        path: ${{ env.CCACHE_DIR }}
        key: ccache-${{ inputs.cache }}-${{ github.sha }}
        restore-keys: ccache-${{ inputs.cache }}-
