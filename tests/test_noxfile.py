import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from stackbisect.cli.main import COMMANDS
from tests.support.manual import typed
from tests.support.repositories import Repo

ROOT = Path(__file__).parent.parent


def test_a_session_keeps_the_exit_code_the_directory_and_the_users_python(tmp_path, empty_cache):
    repo = Repo(tmp_path / "repository")
    repo.line(3, {})
    nox = [sys.executable, "-m", "nox", "-f", ROOT / "noxfile.py", "-s", "bisect", "--"]
    check = f"command -v python3 > {tmp_path}/python"
    env = os.environ | {"PIP_COMPILE": "0"}  # Half of the time of the installation.
    ran = subprocess.run([*nox, "HEAD~2", "HEAD", "--run", check], cwd=repo.path, env=env)
    assert ran.returncode == 4
    fill = {"COMMAND": "bisect", "ARGUMENTS": "--help"}
    assert (
        "usage: stackbisect bisect"
        in typed("nox -s COMMAND -- ARGUMENTS", fill=fill, cwd=ROOT).text
    )
    assert (tmp_path / "python").read_text().strip() == shutil.which("python3")
    (packages,) = ROOT.glob(".nox/bisect/lib/*/site-packages")
    pins = {line.split()[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    installed = metadata.distributions(path=[str(packages)])
    unlocked = {
        it.name for it in installed if f"{canonicalize_name(it.name)}=={it.version}" not in pins
    }
    assert unlocked <= {"pip", "setuptools", "stackbisect"}


def test_each_command_is_a_session():
    listed = subprocess.check_output([sys.executable, "-m", "nox", "--list"], cwd=ROOT, text=True)
    assert COMMANDS.keys() <= set(re.findall(r"`stackbisect (\w+)`", listed))
