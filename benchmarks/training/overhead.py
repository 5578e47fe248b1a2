"""Times the steps of a 100M-parameter transformer with the recorder of --train and without it.

python -m benchmarks.training.overhead [--layers 12] [--tokens 256] [--rounds 3]
"""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

import stackbisect.suite
from tests.support.venvs import user_venv

_STEPS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", default="12")
    parser.add_argument("--tokens", default="256", help="in a step; a multiple of 64")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    script = [Path(__file__).with_name("model.py"), args.layers, args.tokens, str(_STEPS)]
    entry = Path(stackbisect.suite.__file__).with_name("entry.py")
    runs: dict[str, list[list[list[str]]]] = {"alone": [], "recorded": []}
    with tempfile.TemporaryDirectory() as scratch:
        python = user_venv(Path(scratch, "venv"))
        # It is asked for one step more than there are, so that it does not stop the script.
        recorder = [entry, "recorder.startup", scratch, str(_STEPS + 1), "none"]
        for number in range(args.rounds):
            for name in list(runs)[:: -1 if number % 2 else 1]:
                command = [python, *(recorder if name == "recorded" else []), *script]
                printed = subprocess.check_output(command, text=True)
                runs[name].append([line.split() for line in printed.splitlines()])
        written = [it.stat().st_size for it in Path(scratch).glob("*.steps")]
    assert len(written) == args.rounds
    print(f"{int(runs['alone'][0][0][1]):,} parameters, {args.tokens} tokens a step")
    print("| | a step | the first | peak memory |\n|---|---|---|---|")
    means = {}
    for name, each in runs.items():
        means[name] = statistics.median(
            sum(float(it[1]) for it in run[1:]) / _STEPS for run in each
        )
        first = statistics.median(float(run[1][1]) for run in each)
        peak = statistics.median(int(run[-1][2]) for run in each) / 1024
        print(f"| {name} | {means[name]:.3f} s | {first:.3f} s | {peak:.0f} MiB |")
    overhead = means["recorded"] / means["alone"] - 1
    print(f"overhead: {overhead:.1%}; {written[0] >> 10} KiB written a rank")


if __name__ == "__main__":
    main()
