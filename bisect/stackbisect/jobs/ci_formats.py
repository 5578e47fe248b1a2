"""CI jobs as a GitHub Actions matrix, and as a Buildkite pipeline."""

import json
import shlex
from collections.abc import Sequence

from stackbisect.errors import ExitCode, UsageError
from stackbisect.jobs.ci_jobs import CiJob, Labels

_LARGEST_OUTPUT = 400_000  # GitHub allows a job's outputs 1 MB, counted in UTF-16.
_SHARDS, _MERGED = "stackbisect-shards", "stackbisect-run"
_LEFT_TO_THE_MERGE = (ExitCode.CHECK_FAILED, ExitCode.INFRASTRUCTURE, ExitCode.NO_SINGLE_ANSWER)


def github_matrix(jobs: Sequence[CiJob], own: Labels) -> dict[str, object]:
    labels = {"cpu": ("ubuntu-latest",), **own}
    entries: list[dict[str, object]] = [
        {"name": job.name, "index": job.shard.index, "shard": str(job.shard)}
        | {"runner": _runner(job, labels), "cells": job.cells}
        for job in jobs
    ]
    if len(json.dumps(entries)) > _LARGEST_OUTPUT:
        entries = [{key: it for key, it in entry.items() if key != "cells"} for entry in entries]
    return {"include": entries}


def buildkite_pipeline(jobs: Sequence[CiJob], own: Labels, command: str) -> dict[str, object]:
    """A step for each shard, and then one that merges their runs and gives the verdict."""
    steps = [
        {
            "label": job.name.replace("$", "$$"),
            "key": f"stackbisect-shard-{job.shard.index}",
            "command": _literal(f"{command} --shard {job.shard} --out {_SHARDS}/{job.shard.index}"),
            "agents": _agents(job.labels, own),
            "artifact_paths": f"{_SHARDS}/{job.shard.index}/**/*",
            "soft_fail": [{"exit_status": int(code)} for code in _LEFT_TO_THE_MERGE],
        }
        for job in jobs
    ]
    script = [
        f"buildkite-agent artifact download '{_SHARDS}/*' .",
        f"status=0; stackbisect report --merge {_SHARDS} --out {_MERGED} || status=$?",
        f"buildkite-agent annotate --context stackbisect < {_MERGED}/summary.md",
        'exit "$status"',
    ]
    merge = {
        "label": "stackbisect: merge",
        "key": "stackbisect-merge",
        "command": _literal("\n".join(script)),
        "agents": _agents(["cpu"], own),
        "artifact_paths": f"{_MERGED}/**/*",
    }
    return {"steps": [*steps, {"wait": None, "continue_on_failure": True}, merge]}


def _runner(job: CiJob, labels: Labels) -> list[str]:
    runner = [it for ours in job.labels for it in labels.get(ours, (ours,))]
    if not runner:
        raise UsageError(f"--runner leaves {job.name} with no label.", "Keep at least one.")
    return list(dict.fromkeys(runner))


def _agents(labels: Sequence[str], own: Labels) -> dict[str, str]:
    """`gpu-v100` is the tag `gpu=v100`. A machine without GPUs needs no tag."""
    tags = {}
    for label in labels:
        key, _, value = label.partition("-")
        usual = [f"{key}={value or '*'}"] if key in ("gpu", "driver") else []
        for tag in own.get(label, usual):
            key, _, value = tag.partition("=")
            if not (key and value):
                raise UsageError(
                    f"{tag!r} is not a tag of a Buildkite agent.",
                    f"Write it as KEY=VALUE: --runner {label}=queue={tag.strip('=')}",
                )
            tags[key] = value.replace("$", "$$")
    return tags


def _literal(script: str) -> str:
    """The agent expands variables as it uploads a pipeline. `$$` keeps a dollar from that, but
    not one that follows a backslash, so the shell is made to join those two."""
    if "\\$" in script:
        script = "eval " + shlex.quote(script).replace("\\$", "\\''$")
    return script.replace("$", "$$")
