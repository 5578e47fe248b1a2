"""The examples that open each `--help`. This module imports nothing, so that help stays quick."""

# For each command: what an example does, and its arguments.
EXAMPLES: dict[str, dict[str, str]] = {
    "stackbisect": {
        "which line of Horovod made gradients sum on some hosts?": "bisect v0.23.0 v0.24.1",
        "bisect the repository that you are in": "bisect v1.2 HEAD --build make --run ./check.sh",
        "write a matrix and a noxfile for it": "init",
        "a command's arguments and examples": "bisect --help",
    },
    "stackbisect bisect": {
        "Horovod, with the shipped probes": "v0.23.0 v0.24.1",
        "the commit that fixed it": "v0.24.1 v0.28.1 --find fix",
        "your fork and your script": "main~40 main --repo ~/horovod --script repro.py --ranks 4",
        "any git repository": "v1.2 HEAD --build make --run ./check.sh",
        "a slowdown": "v1.2 HEAD --run ./bench.sh --metric 'took ([0-9.]+) s'",
        "the releases of a package": "--axis torch 1.9.0 1.13.1 --at v0.28.1",
        "a silent training error": "--axis deepspeed 0.17.0 0.18.2 --train train.py --ranks 2",
    },
    "stackbisect explain": {
        "a release of Horovod": "v0.24.0 --source releases",
        "a commit of the repository that you are in": "3f2a1c9 --build make --run ./check.sh",
    },
    "stackbisect triage": {
        "what differs between two nightly runs": "reports/monday reports/tuesday --list",
        "which of that turned it red": "reports/monday reports/tuesday",
    },
    "stackbisect compare": {
        "what differs between two lock files": "old/uv.lock uv.lock",
        "the package and release that broke a script": "good.txt bad.txt --script repro.py",
        "two results of `stackbisect probe`": "good-host.json bad-host.json",
        "the outliers among many": "gpu01.json gpu02.json gpu03.json gpu04.json",
        "two cells": "'cuda12.1*' 'cuda12.4*' --matrix ours.toml",
        "two images, with your script": "registry/train:42 registry/train:43 --script repro.py",
    },
    "stackbisect matrix": {
        "the plan; it builds nothing": "--list --matrix release",
        "a release of Horovod, on CPUs": "v0.28.1 --matrix cpu",
        "CUDA cells on a machine with no GPU": "v0.28.1 --matrix release --device cpu",
        "one probe in some cells": "v0.28.1 --cell 'cuda12*' --probe kernel-coverage",
        "the jobs for GitHub Actions": "--list --matrix release --format github",
    },
    "stackbisect qualify": {
        "a release against an earlier one": "v0.24.2 --baseline v0.23.0 --matrix cpu",
        "uncommitted changes": ". --baseline HEAD",
        "any git repository": "HEAD --baseline v1.0 --build make --run ./check.sh",
    },
    "stackbisect probe": {
        "the checks that there are": "--list",
        "another Python's torch and Horovod": "--python /opt/env/bin/python --ranks 4",
        "one file that runs without stackbisect": "--export suite.py",
    },
    "stackbisect nodes": {
        "hosts that you reach with ssh": "--ssh 'gpu[01-64]'",
        "some nodes of a Slurm cluster": "'gpu[01-16]' --slurm",
        "your own script and its speed": "--kubernetes --script step.py --metric 'took (.+)'",
    },
    "stackbisect report": {
        "render a run again": "reports/nightly",
        "join the shards of a matrix": "--merge shards/1 shards/2 --out tonight",
        "judge what the exported suite printed": "pod.log",
    },
    "stackbisect resume": {"after Ctrl-C or a kill": "reports/nightly"},
    "stackbisect inspect": {
        "the kernels of a library": "libnccl.so.2",
        "which of a wheel's can run on a GPU": "horovod.whl --gpu A100 --driver 535",
        "what this machine's driver says of them": "horovod.whl --load",
    },
    "stackbisect images": {
        "the environments of a matrix": "build --matrix release",
        "an action's arguments and examples": "push --help",
    },
    "stackbisect images list": {"all": "", "those of one matrix": "--matrix release"},
    "stackbisect images render": {"then: docker build images/CELL": "v0.28.1 --out images"},
    "stackbisect images build": {
        "the environments": "--matrix release",
        "with Horovod inside": "v0.28.1 --cell 'cuda*'",
    },
    "stackbisect images push": {"for other machines": "--registry registry.example.com/ml/stacks"},
    "stackbisect images pull": {"what was pushed": "--registry registry.example.com/ml/stacks"},
    "stackbisect images prune": {
        "what would go": "--dry-run",
        "only what killed runs left": "--leftovers",
    },
    "stackbisect cache": {
        "what it holds": "show",
        "prepare a bisection for a machine with no network": "fetch v0.23.0 v0.24.1",
        "an action's arguments and examples": "fetch --help",
    },
    "stackbisect cache show": {"by kind": "", "for a script": "--json"},
    "stackbisect cache prune": {
        "what would go, to get down to 20 GB": "--to 20G --dry-run",
        "all that no run is using": "--all",
    },
    "stackbisect cache fetch": {
        "on a login node, for a run with --offline": "v0.23.0 v0.24.1 --runtime conda",
        "build for other machines": "v0.23.0 v0.24.1 --compile --store /shared/store",
    },
    "stackbisect shell": {
        "a shell": "v0.24.1 --cell 'cuda12.4*'",
        "one command": "v0.24.1 -- horovodrun -np 2 python repro.py",
    },
    "stackbisect doctor": {"this machine": "", "and a store": "--store /shared/store"},
    "stackbisect init": {
        "for the repository that you are in": "",
        "with your own test command": "--run ./check.sh",
    },
    "stackbisect completion": {
        "for bash": "bash > ~/.local/share/bash-completion/completions/stackbisect",
        "for zsh, in a directory of $fpath": "zsh > ~/.zfunc/_stackbisect",
        "for fish": "fish > ~/.config/fish/completions/stackbisect.fish",
    },
}


def examples_of(command: str) -> str:
    examples = EXAMPLES.get(command, {})
    lines = [
        f"  # {what}\n  {command} {arguments}".rstrip() for what, arguments in examples.items()
    ]
    return "\n".join(["", "examples:", *lines, ""]) if lines else ""
