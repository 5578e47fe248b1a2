"""Bisects Horovod 0.23.0 to 0.24.1 with CUDA, beside `pip install` of its releases with ccache.

python -m benchmarks.builds.releases
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.builds.bench import PIP_INSTALL, Bench, print_table
from stackbisect.storage.cache.files import remove_tree

RELEASES = ("v0.23.0", "v0.24.1", "v0.24.0")


def pip_install(bench: Bench, release: str) -> float:
    """Always at one path, so that ccache can hit."""
    directory = bench.scratch / "peer"
    remove_tree(source := directory / "horovod")
    bench.releases.check_out(bench.releases.resolve(release), source)
    bench.fix_for_peer(source)
    argv = [*PIP_INSTALL.split(), str(directory / "site"), "."]
    env, started = bench.peer_variables(directory, ccache=True), time.monotonic()
    subprocess.run(argv, cwd=source, env=env, check=True, stdout=sys.stderr)
    return time.monotonic() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), cuda=True)
        culprit = [bench.releases.resolve(release) for release in RELEASES][-1]
        run = bench.bisect("run", *RELEASES[:2], "--source=releases")
        assert run.blamed == [culprit]
        run.profile()
        theirs = [pip_install(bench, release) for release in RELEASES]
        ours = {build["label"]: build["seconds"] for build in run.builds}
        rows = [
            (it, f"{ours[it]:.0f} s", f"{peer:.0f} s")
            for it, peer in zip(RELEASES, theirs, strict=True)
        ]
        rows.append(("in all", f"{run.seconds:.0f} s", f"{sum(theirs):.0f} s"))
        print_table(["", "stackbisect", "`pip install` with ccache"], rows)
        print(f"\nratio {run.seconds / sum(theirs):.2f}")


if __name__ == "__main__":
    main()
