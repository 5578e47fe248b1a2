"""Times the search for DeepSpeed's quartered gradients, and measures the disk that it takes.

    python benchmarks/overlay.py [--python PATH] [--ends OLD NEW] [--no-peer]

The search is laid over a venv that has torch, and then run in a matrix cell with the same torch.
Each starts from an empty cache, and stops at the release. The venv itself is not counted.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

_TORCH, _NUMPY = "2.13.0", "2.4.1"
_CHECK = """
import deepspeed, torch
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(2, 2, bias=False)
torch.nn.init.zeros_(model.weight)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 2},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(4):
    engine.backward(engine(torch.ones(1, 2)).sum())
    engine.step()
update = -model.weight.mean().item()
assert abs(update - 0.1) < 1e-4, f"the update is {update:.3f}, not 0.1"
"""
_MATRIX = f"""
[[include]]
cuda = "none"
python = "{".".join(platform.python_version_tuple()[:2])}"
torch = "{_TORCH}"
packages.pip = ["numpy=={_NUMPY}"]
"""


def python_with_torch(directory: Path) -> Path:
    venv.create(directory, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
    subprocess.run([*pip, "install", "-q", f"torch=={_TORCH}", f"numpy=={_NUMPY}"], check=True)
    return directory / "bin/python"


def megabytes(directory: Path) -> float:
    """Returns the blocks in use. A file with several names counts once."""
    statuses = (it.lstat() for it in directory.rglob("*"))
    return sum({it.st_ino: it.st_blocks for it in statuses}.values()) * 512 / 1e6


def measure(title: str, directory: Path, ends: list[str], *flags: object) -> None:
    directory.mkdir(exist_ok=True)
    (directory / "check.py").write_text(_CHECK)
    command = [sys.executable, "-m", "stackbisect", "bisect", "--axis", "deepspeed", *ends, *flags]
    command += ["--script", "check.py", "--ranks", "2", "--env", "DS_ACCELERATOR=cpu"]
    command += ["--no-explain", "--out", "run"]
    env = {**os.environ, "STACKBISECT_CACHE": str(directory / "cache")}
    started = time.monotonic()
    subprocess.run([*map(str, command)], cwd=directory, env=env, stdout=sys.stderr, check=False)
    seconds = time.monotonic() - started
    result = json.loads((directory / "run/result.json").read_bytes())
    size = megabytes(directory / "cache")
    print(
        f"| {title} | {seconds:.0f} s | {size:.0f} MB | {result['runs']} | {result['headline']} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, help="one that has torch (default: a new venv)")
    parser.add_argument("--ends", nargs=2, default=["0.17.0", "0.18.2"])
    parser.add_argument("--no-peer", action="store_true", help="leave out the cell, of 5 GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        python = args.python.absolute() if args.python else python_with_torch(scratch / "venv")
        print("| search | time | cache | runs | answer |\n|---|---|---|---|---|")
        measure("over the venv", scratch / "own", args.ends, "--python", python)
        measure("the same, a second time", scratch / "own", args.ends, "--python", python)
        if not args.no_peer:
            (matrix := scratch / "matrix.toml").write_text(_MATRIX)
            in_a_cell = ["--matrix", matrix, "--runtime", "conda", "--at", "none"]
            measure("in a cell", scratch / "cell", args.ends, *in_a_cell)


if __name__ == "__main__":
    main()
