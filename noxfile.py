"""`nox -s COMMAND -- ARGUMENTS` is `stackbisect COMMAND ARGUMENTS`, with everything installed."""

import hashlib
import os
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

COMMANDS = [
    "bisect",
    "explain",
    "triage",
    "compare",
    "matrix",
    "qualify",
    "probe",
    "nodes",
    "report",
    "resume",
    "inspect",
    "images",
    "cache",
    "shell",
    "doctor",
    "init",
    "completion",
]
LOCK = Path("constraints.txt")
# Under tests/. The other files mostly start the whole program, which takes seconds each time.
QUICK_TESTS = [
    "binaries",
    "cli/test_answer.py",
    "cli/test_help.py",
    "config",
    "docs/test_pages.py",
    "failures/test_signatures.py",
    "journal",
    "report/test_markdown.py",
    "report/test_result.py",
    "search",
    "sources/package",
    "sources/test_git.py",
    "system",
    "workflows/matrix/test_result.py",
    "workflows/qualify/test_classes.py",
    "workflows/stored/test_command.py",
]


def install(session: nox.Session, *groups: str) -> None:
    """Install the project and its dependency groups as locked, unless nothing has changed."""
    stamp = Path(session.bin).parent / "installed"
    inputs = Path("pyproject.toml").read_bytes() + LOCK.read_bytes() + bytes(Path.cwd())
    wanted = hashlib.sha256(inputs).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        project = nox.project.load_toml("pyproject.toml")
        packages = nox.project.dependency_groups(project, *groups)
        session.install("--constraint", LOCK.name, "--editable", ".", *packages)
        stamp.write_text(wanted)


def add_command(name: str) -> None:
    def command(session: nox.Session) -> None:
        install(session)
        program = str(Path(session.bin, "stackbisect").absolute())
        os.chdir(session.invoked_from)
        # session.run would turn every exit code into 1, and put its own Python on the user's PATH.
        os.execv(program, [program, name, *session.posargs])

    command.__doc__ = f"Run `stackbisect {name}`."
    nox.session(name=name)(command)


for command_name in COMMANDS:
    add_command(command_name)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, one real CPU build of Horovod among them."""
    install(session, "test")
    # The tests start stackbisect a thousand times, and it must not be compiled for each.
    env = {"PYTHONDONTWRITEBYTECODE": None}
    # Three keep two cores busy, since many tests wait for a daemon or a deadline.
    session.run("pytest", "--numprocesses=3", "--dist=loadgroup", *session.posargs, env=env)


@nox.session
def quick(session: nox.Session) -> None:
    """Run the quick tests, which need no service, no download and no real build."""
    install(session, "test")
    paths = [f"tests/{name}" for name in QUICK_TESTS]
    env = {"PYTHONDONTWRITEBYTECODE": None}
    session.run("pytest", "--numprocesses=2", "--no-services", *paths, *session.posargs, env=env)


@nox.session
def e2e(session: nox.Session) -> None:
    """Run the tests that build Horovod many times, with CUDA and in Docker."""
    install(session, "test")
    session.run("pytest", "-m", "e2e", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all the code, and mypy --strict and import-linter on the source."""
    install(session, "test", "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session
def lock(session: nox.Session) -> None:
    """Bring constraints.txt in line with pyproject.toml; with `-- --upgrade`, renew every pin."""
    session.install("--constraint", LOCK.name, "uv")
    project = nox.project.load_toml("pyproject.toml")
    session.run(
        *("uv", "--system-certs", "--quiet", "pip", "compile", "pyproject.toml"),
        *(f"--group={group}" for group in project["dependency-groups"]),
        *("--universal", f"--python-version={project['project']['requires-python'].lstrip('>=')}"),
        *("--no-annotate", "--custom-compile-command=nox -s lock", f"--output-file={LOCK}"),
        *session.posargs,
    )
