"""A user's Python with tiny real packages, and an index of their other releases."""

import base64
import hashlib
import json
import subprocess
import tarfile
import venv
import zipfile
from pathlib import Path

from uv import find_uv_bin

from tests.support.venvs import site_of


def _recorded(text):
    digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return f"sha256={digest.rstrip('=')},{len(text.encode())}"


def wheel(
    folder, name, version, files=None, requires=(), scripts=(), plugins=(), headers=(), hashed=False
):
    """Writes a wheel. `scripts` and `plugins` are lines of entry points. If it is `hashed`, its
    record has each file's hash."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *headers]
    metadata += [f"Requires-Dist: {it}" for it in requires]
    entry_points = ["[console_scripts]", *scripts, "[sb.plugins]", *plugins]
    contents = {
        **({f"{name.replace('-', '_')}.py": f"version = {version!r}"} if files is None else files),
        f"{stem}.dist-info/METADATA": "\n".join(metadata),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/entry_points.txt": "\n".join(entry_points),
    }
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{path},{_recorded(it) if hashed else ','}\n" for path, it in contents.items()]
    contents[record] = "".join([*rows, f"{record},,\n"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for path, content in contents.items():
            archive.writestr(path, content)
    return file


# A build backend that needs nothing, and so no network. Its tree holds the wheel that it makes.
_BACKEND = """
import glob, shutil
def build_wheel(directory, *_, **__):
    {first}
    return shutil.copy(*glob.glob("*.whl"), directory).rpartition("/")[2]
"""


def source_archive(folder, name, version, first, build_requires=()):
    """Writes a source archive whose build runs the statement `first`."""
    stem = f"{name.replace('-', '_')}-{version}"
    wheel(tree := folder.parent / "trees" / stem, name, version)
    system = '[build-system]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    system += f"requires = {json.dumps(build_requires)}\n"
    write(tree, {"pyproject.toml": system, "backend.py": _BACKEND.format(first=first)})
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / f"{stem}.tar.gz", "w:gz") as archive:
        archive.add(tree, stem)


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


def python_with(directory, *wheels):
    """Makes a venv that has the wheels, and returns its Python."""
    venv.create(directory, symlinks=True)
    if wheels:
        install(directory / "bin/python", *wheels)
    return directory / "bin/python"


def install(python, *wheels):
    """Installs the wheels by name, as from an index."""
    command = [find_uv_bin(), "pip", "install", "--quiet", "--no-deps", "--no-cache", "--no-index"]
    command += [f"--find-links={it}" for it in {file.parent for file in wheels}]
    pins = ["===".join(it.name.split("-")[:2]) for it in wheels]
    subprocess.run([*command, "--python", python, *pins], check=True)


def install_editable(python, name, version, checkout):
    """Installs the checkout as pip does with -e."""
    stem = f"{name.replace('-', '_')}-{version}"
    info, link = f"{stem}.dist-info", f"__editable__.{stem}.pth"
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    files = {
        link: f"{checkout}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/direct_url.json": json.dumps(origin),
    }
    write(site_of(python), {**files, f"{info}/RECORD": "".join(f"{it},,\n" for it in files)})


def only_these(folder):
    """Returns the variables with which pip and uv find the files in `folder`, and no others."""
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}


def snapshot(*folders):
    """Returns every path in the folders, with its time and content."""
    paths = (it for folder in folders for it in Path(folder).rglob("*"))
    return {it: (it.lstat().st_mtime_ns, it.is_file() and it.read_bytes()) for it in paths}
