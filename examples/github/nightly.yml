# A nightly GPU matrix. When it turns red, triage looks for the cause, against the last green run.
# Copy it to .github/workflows/, and set the three values under `env`. See docs/qualification.md.
name: Nightly GPU matrix

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read
  actions: read # To fetch the last green run.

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
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - name: List the jobs
        id: plan
        # Name your runners with, for example, --runner gpu-a100=ampere,linux
        run: |
          matrix=$(stackbisect matrix --list --format github --project "$PROJECT" --matrix "$MATRIX")
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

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
          fetch-depth: 0
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - name: Run the shard
        env:
          SHARD: ${{ matrix.shard }}
        # 4 is an incomplete shard, as on a runner without its GPU. The merge then fails with 4.
        run: >-
          stackbisect matrix "$GITHUB_SHA" --repo . --project "$PROJECT" --matrix "$MATRIX"
          --shard "$SHARD" --out "$RUNNER_TEMP/shard" || test $? = 4
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.index }}
          path: ${{ runner.temp }}/shard
          overwrite: true

  merge:
    needs: [plan, shard]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    outputs:
      runner: ${{ steps.turned.outputs.runner }}
    steps:
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*
          path: shards
      - name: Merge the shards
        run: stackbisect report --merge shards --out tonight
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly
          path: tonight
          overwrite: true
      - name: Find the last green run
        id: green
        if: failure()
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          id=$(gh run list --repo "$GITHUB_REPOSITORY" --workflow "$GITHUB_WORKFLOW" \
            --branch "$GITHUB_REF_NAME" --status success --limit 1 \
            --json databaseId --jq '.[].databaseId')
          echo "id=$id" >> "$GITHUB_OUTPUT"
      - uses: actions/download-artifact@v5
        if: failure() && steps.green.outputs.id
        with:
          name: nightly
          path: green
          run-id: ${{ steps.green.outputs.id }}
          github-token: ${{ github.token }}
      - uses: actions/upload-artifact@v4
        if: failure() && steps.green.outputs.id
        with:
          name: last-green
          path: green
          overwrite: true
      - name: Choose a runner like the one that turned red
        id: turned
        if: failure() && steps.green.outputs.id
        env:
          JOBS: ${{ needs.plan.outputs.matrix }}
        run: |
          shard=$(stackbisect triage green tonight --list --json | jq -r '.turned_red[0].shard')
          runner=$(jq -c --arg it "$shard" '.include[] | select(.shard == $it).runner' <<< "$JOBS")
          echo "runner=$runner" >> "$GITHUB_OUTPUT"

  triage:
    needs: merge
    if: failure() && needs.merge.outputs.runner
    runs-on: ${{ fromJSON(needs.merge.outputs.runner) }}
    timeout-minutes: 1380 # The default is 360, on self-hosted runners too.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: astral-sh/setup-uv@v7
      - name: Install stackbisect
        run: uv tool install "$STACKBISECT"
      - uses: actions/download-artifact@v5
        with:
          name: last-green
          path: ${{ runner.temp }}/green
      - uses: actions/download-artifact@v5
        with:
          name: nightly
          path: ${{ runner.temp }}/red
      - name: Find out why it turned red
        run: >-
          stackbisect triage "$RUNNER_TEMP/green" "$RUNNER_TEMP/red" --repo .
          --out "$RUNNER_TEMP/triage"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: triage
          path: ${{ runner.temp }}/triage
          overwrite: true
