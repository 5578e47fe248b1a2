"""What a step costs when the test costs nothing: `python -m benchmarks.overhead`.

Bisects a generated repository with `test ! -e bug`, on the host and in Docker, beside
`git bisect run`. A bisection starts with an empty cache, unless its row says otherwise. A step
lasts from one verdict to the next. Only those that try a new revision count, since a repeat needs
no checkout. The figures on the host are medians of three runs, made in turns.
"""

import argparse
import compileall
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice, pairwise
from pathlib import Path
from statistics import fmean, median

import docker
import pytest

import stackbisect
from tests.support.commands import STACKBISECT
from tests.support.dockerd import daemon_address

COMMITS, FILES, LINES, TAG_EVERY, CULPRIT = 10_000, 500, 200, 250, 6_173
RUNS = 3
TEST = "test ! -e bug"
IMAGE = "stackbisect-benchmark:overhead"
_OURS = re.compile(r"  (?P<commit>\S+): the check ")
_GITS = re.compile(r"\[(?P<commit>[0-9a-f]{40})\] |(?P<last>\w+) is the first bad commit")


@dataclass(frozen=True)
class Bisection:
    steps: list[float]
    seconds: float


def make_repository(path: Path) -> str:
    """Returns the culprit. Each commit changes a line in each of one to three files."""
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", path], check=True)
    with subprocess.Popen(["git", "fast-import", "--quiet"], cwd=path, stdin=subprocess.PIPE) as it:
        it.stdin.writelines(text.encode() for text in _history(random.Random(0)))
    _git(path, "repack", "-adq")  # As in a clone.
    _git(path, "checkout", "--quiet", "--force", "main")
    return _git(path, "rev-parse", f"main~{COMMITS - CULPRIT}")


def _history(rng: random.Random) -> Iterator[str]:
    def line() -> str:
        return f"    int value_{rng.getrandbits(24):x} = compute({rng.getrandbits(24)});\n"

    def data(text: str) -> str:
        return f"data {len(text)}\n{text}\n"

    files = {f"part{it % 40}/file{it}.cc": [line() for _ in range(LINES)] for it in range(FILES)}
    names = list(files)
    for number in range(COMMITS + 1):
        when = 1_500_000_000 + 3600 * number
        yield f"commit refs/heads/main\nmark :{number + 1}\n"
        yield f"committer A <a@localhost> {when} +0000\n"
        yield data(f"change {number}")
        for name in rng.sample(names, rng.randint(1, 3)) if number else names:
            files[name][rng.randrange(LINES)] = line()
            yield f"M 100644 inline {name}\n{data(''.join(files[name]))}"
        if number == CULPRIT:
            yield f"M 100644 inline bug\n{data('')}"
        if number % TAG_EVERY == 0:
            yield f"reset refs/tags/v{number // TAG_EVERY}\nfrom :{number + 1}\n"


def _git(repository: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=repository, text=True).strip()


def with_git(repository: Path, culprit: str, prefix: str, variables: dict[str, str]) -> Bisection:
    script = f"git bisect start main v0 && git bisect run {prefix} {TEST} && git bisect reset"
    return _follow(["sh", "-c", script], repository, variables, _GITS, f"{culprit} is the first")


def with_stackbisect(
    repository: Path, culprit: str, flags: Sequence[str], variables: dict[str, str]
) -> Iterator[Bisection]:
    """Yields one bisection after another, which share a cache that is empty at first."""
    with tempfile.TemporaryDirectory(dir=repository.parent) as scratch:
        command = [*STACKBISECT, "bisect", "v0", "main", "--repo", str(repository), "--run", TEST]
        variables = variables | {"STACKBISECT_CACHE": f"{scratch}/cache"}
        for number in count():
            whole = [*command, "--no-explain", "--out", f"{scratch}/run{number}", *flags]
            yield _follow(whole, Path(scratch), variables, _OURS, f"{culprit[:10]} is the culprit")


def _follow(
    command: list[str], cwd: Path, variables: dict[str, str], verdict: re.Pattern[str], answer: str
) -> Bisection:
    started, printed, verdicts = time.perf_counter(), "", []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=os.environ | variables, **streams) as child:
        for line in child.stdout:
            printed += line
            if found := verdict.match(line):
                verdicts.append((time.perf_counter(), found[0]))
    seconds = time.perf_counter() - started
    if child.returncode or answer not in printed:
        sys.exit(f"{printed}\nThat bisection did not name the culprit.")
    steps, tried = [], {verdicts[0][1]}
    for (start, _), (end, revision) in pairwise(verdicts):
        if revision not in tried:
            steps.append(end - start)
            tried.add(revision)
    return Bisection(steps, seconds)


@contextmanager
def docker_with(image: str | None) -> Iterator[tuple[dict[str, str], str]]:
    """The user's daemon and image, or else the tests' daemon and a Debian that is made here."""
    if image:
        yield {}, image
        return
    with daemon_address() as host, tempfile.NamedTemporaryFile(suffix=".tar") as archive:
        client = docker.DockerClient(host, timeout=600)
        if not client.images.list(IMAGE):
            packages = ["--variant=essential", "--include=python3-minimal"]
            subprocess.run(
                ["mmdebstrap", "--quiet", *packages, "bookworm", archive.name], check=True
            )
            client.api.import_image_from_file(archive.name, *IMAGE.split(":"))
        yield {"DOCKER_HOST": host}, IMAGE


def _print_row(work: str, ours: float, gits: float) -> None:
    print(f"| {work} | {ours:.2f} s | {gits:.2f} s | {ours / gits:.1f} |", flush=True)


def _step(runs: Sequence[Bisection]) -> float:
    return median(fmean(it.steps) for it in runs)


def _whole(runs: Sequence[Bisection]) -> float:
    return median(it.seconds for it in runs)


def _print_place(place: str, ours: Sequence[Bisection], gits: Sequence[Bisection]) -> None:
    _print_row(f"a step {place}", _step(ours), _step(gits))
    _print_row(f"the whole command {place}", _whole(ours), _whole(gits))


def _seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def _print_help_time() -> None:
    commands = ([*STACKBISECT, "--help"], [sys.executable, "-c", "pass"])
    ours, python = (median(_seconds(command) for _ in range(11)) for command in commands)
    print(f"| `stackbisect --help` | {ours:.2f} s | (`python -c pass`: {python:.2f} s) | |")


def _compare_on_the_host(repository: Path, culprit: str) -> None:
    def turn() -> list[Bisection]:
        ours = with_stackbisect(repository, culprit, ["--runtime=host"], {})
        return [with_git(repository, culprit, "", {}), *islice(ours, 2)]

    gits, first, second = zip(*(turn() for _ in range(RUNS)), strict=True)
    _print_place("on the host", first, gits)
    _print_row("the same, with the history in the cache", _whole(second), _whole(gits))


def _compare_in_docker(repository: Path, culprit: str, own_image: str | None) -> None:
    with docker_with(own_image) as (variables, image):
        matrix = repository.with_name("matrix.toml")
        matrix.write_text(f'[[include]]\nid = "image"\nimage = "{image}"\n')
        os.sync()  # Or the first steps would wait for the new image to reach the disk.
        container = f'docker run --rm --network=host --volume="$PWD:/src" --workdir=/src {image}'
        gits = with_git(repository, culprit, container, variables)
        flags = ["--runtime=docker", f"--matrix={matrix}"]
        ours = next(with_stackbisect(repository, culprit, flags, variables))
    _print_place("in Docker", [ours], [gits])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--image", help="an image with Python, on your own Docker daemon")
    add("--no-docker", action="store_true", help="measure only on the host")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    compileall.compile_dir(Path(stackbisect.__file__).parent, quiet=1)
    print("| work | stackbisect | `git bisect run` | ratio |\n|---|---|---|---|")
    _print_help_time()
    with tempfile.TemporaryDirectory() as scratch:
        culprit = make_repository(repository := Path(scratch, "repository"))
        _compare_on_the_host(repository, culprit)
        if args.no_docker:
            return
        try:
            _compare_in_docker(repository, culprit, args.image)
        except (pytest.skip.Exception, FileNotFoundError) as reason:
            print(f"| a step in Docker | not run: {reason} | | |")


if __name__ == "__main__":
    main()
