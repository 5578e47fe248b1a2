# Qualifies a release: the last job passes only on a go, and its summary says why not.
# Copy it to .github/workflows/, and set the three values under `env`. See docs/qualification.md.
name: Release qualification

on:
  workflow_dispatch:
    inputs:
      candidate:
        description: The tag, branch or commit to release
        required: true
      baseline:
        description: The tag of the last release
        required: true

permissions:
  contents: read

env:
  STACKBISECT: ${{ vars.STACKBISECT }} # Where pip finds it: a wheel, or git+https://...
  PROJECT: horovod # Or the path of a project file.
  MATRIX: release # Or the path of a matrix file.

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      commit: ${{ steps.plan.outputs.commit }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.candidate }}
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - name: List the jobs
        id: plan
        # A branch may move while jobs wait for GPUs, so they are given its commit.
        # Name your runners with, for example, --runner gpu-a100=ampere,linux
        run: |
          matrix=$(stackbisect matrix --list --format github --project "$PROJECT" --matrix "$MATRIX")
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"
          echo "commit=$(git rev-parse HEAD)" >> "$GITHUB_OUTPUT"

  shard:
    needs: plan
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 1380 # The default is 360, on self-hosted runners too.
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ needs.plan.outputs.commit }}
          fetch-depth: 0
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - name: Run the shard
        env:
          CANDIDATE: ${{ needs.plan.outputs.commit }}
          BASELINE: ${{ inputs.baseline }}
          SHARD: ${{ matrix.shard }}
        # One shard of several is at best incomplete, which is 4.
        run: >-
          stackbisect qualify "$CANDIDATE" --baseline "$BASELINE" --repo .
          --project "$PROJECT" --matrix "$MATRIX"
          --shard "$SHARD" --out "$RUNNER_TEMP/shard" || test $? = 4
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.index }}
          path: ${{ runner.temp }}/shard
          overwrite: true

  verdict:
    needs: [plan, shard]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
      - name: Go, no-go or incomplete
        run: stackbisect report --merge shards --out qualification
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: qualification
          path: qualification
          overwrite: true
