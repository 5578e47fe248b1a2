# Uploads a step for each shard of the matrix, and one that merges them. See docs/qualification.md.
# Every agent needs stackbisect on its PATH.
steps:
  - label: Plan the matrix
    timeout_in_minutes: 60
    command: >-
      stackbisect matrix "$BUILDKITE_COMMIT" --repo . --matrix release --list --format buildkite
      | buildkite-agent pipeline upload
