import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from uv import find_uv_bin

from tests.repositories import Repo

ROOT = Path(__file__).parent.parent


def test_a_session_keeps_the_exit_code_the_directory_and_the_users_python(tmp_path, empty_cache):
    repo = Repo(tmp_path / "repository")
    repo.line(3, {})
    nox = [sys.executable, "-m", "nox", "-f", ROOT / "noxfile.py", "-s", "bisect", "--"]
    check = f"command -v python3 > {tmp_path}/python"
    ran = subprocess.run([*nox, "HEAD~2", "HEAD", "--run", check], cwd=repo.path)
    assert ran.returncode == 4
    assert (tmp_path / "python").read_text().strip() == shutil.which("python3")


def test_the_wheel_carries_every_template_and_matrix(tmp_path):
    build = ["--native-tls", "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path]
    subprocess.run([find_uv_bin(), *build], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    for directory in ("dockerfiles", "matrices", "reports/templates"):
        for file in filter(Path.is_file, (ROOT / directory).rglob("*")):
            assert f"stackbisect/shipped/{file.relative_to(ROOT)}" in names
