"""Reading listings: each format, as its tool writes it and as people paste it."""

import json
import subprocess
import sys
from contextlib import suppress
from itertools import permutations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from uv import find_uv_bin

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.listings.differences import listed_differences
from stackbisect.runtimes.listings.formats import read_listing
from stackbisect.runtimes.listings.listing import markers_of
from stackbisect.runtimes.listings.saved import LARGEST_FILE, SavedFiles
from tests.support.overlays import install_editable, python_with, wheel, write
from tests.support.venvs import site_of

FREEZE = "Jinja2==3.1.4\nnumpy==1.26.4\ntorch==2.4.1\n"
TABLE = "Package Version\n------- -------\nJinja2  3.1.4\nnumpy   1.26.4\ntorch   2.4.1\n"
YAML = """\
name: train
channels:
  - conda-forge
dependencies:
  - ca-certificates=2024.8.30=hbcca054_0
  - numpy=1.26.4=py311h64a7726_0
  - openssl=3.3.2=hb9d3cd8_0
  - python=3.11.9=hb806964_0_cpython
  - pip:
      - Jinja2==3.1.4
      - torch==2.4.1
prefix: /opt/conda/envs/train
"""
CONDA_TABLE = """\
# packages in environment at /opt/conda/envs/train:
#
# Name                    Version                   Build  Channel
ca-certificates           2024.8.30            hbcca054_0    conda-forge
jinja2                    3.1.4                    pypi_0    pypi
numpy                     1.26.4          py311h64a7726_0    conda-forge
openssl                   3.3.2                hb9d3cd8_0    conda-forge
python                    3.11.9          hb806964_0_cpython    conda-forge
torch                     2.4.1                    pypi_0    pypi
"""
ROWS = [it.split() for it in CONDA_TABLE.splitlines()[3:]]
EXPORT = "# platform: linux-64\n" + "".join(f"{'='.join(it[:3])}\n" for it in ROWS)
EXPLICIT = "@EXPLICIT\n" + "".join(
    f"https://conda.example/t/tk-0123456789abcdef/conda-forge/linux-64/{'-'.join(it[:3])}.conda#0f\n"
    for it in ROWS
    if it[3] != "pypi"
)
CONDA_JSON = json.dumps(
    [dict(zip(("name", "version", "build_string", "channel"), it, strict=True)) for it in ROWS]
)
COLLECTED = """\
PyTorch version: 2.4.1+cu121
Is debug build: False
CUDA used to build PyTorch: 12.1

OS: Ubuntu 22.04.4 LTS (x86_64)
Clang version: Could not collect

Python version: 3.11.9 (main, Apr 19 2024, 16:48:06) [GCC 11.2.0] (64-bit runtime)
GPU models and configuration:
GPU 0: NVIDIA A100-SXM4-80GB
GPU 1: NVIDIA A100-SXM4-80GB

Nvidia driver version: 535.104.05
cuDNN version: Probably one of the following:
/usr/lib/x86_64-linux-gnu/libcudnn.so.8.9.0

Versions of relevant libraries:
[pip3] numpy==1.26.4
[pip3] torch==2.4.1
[conda] mkl                       2023.1.0         h213fc3f_46344
[conda] torch                     2.4.1                    pypi_0    pypi
"""
POETRY = """\
[[package]]
name = "colorama"
version = "0.4.6"
python-versions = "!=3.0.*,>=2.7"
groups = ["main", "dev"]
markers = {main = "sys_platform == \\"win32\\"", dev = "os_name == \\"nt\\""}

[[package]]
name = "numpy"
version = "1.26.4"
python-versions = ">=3.9"
groups = ["main"]
markers = "python_version < \\"3.12\\""
files = [{file = "numpy-1.26.4.tar.gz", hash = "sha256:2a"}]

[[package]]
name = "numpy"
version = "2.3.0"
python-versions = "^3.12"
groups = ["main"]
markers = "python_version >= \\"3.12\\""

[[package]]
name = "torch"
version = "2.4.1+cpu"
python-versions = "*"
groups = ["main"]
markers = "extra == \\"cpu\\""

[package.dependencies]
colorama = {version = "*", markers = "platform_system == \\"Windows\\""}

[package.source]
type = "legacy"
url = "https://wheels.example/cpu"
reference = "ours"

[metadata]
lock-version = "2.1"
python-versions = "^3.9"
"""
CLEAN = [FREEZE, TABLE, YAML, CONDA_TABLE, EXPORT, EXPLICIT, CONDA_JSON, COLLECTED, POETRY]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, python="3.11.9", name="saved"):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_listing(name, SavedFiles(), markers_of(python))

    return read


def shown(listing):
    return {name: it.shown for name, it in listing.pip.items()}


def differing(a, b):
    return [str(it) for it in listed_differences(a, b)]


def quoted(text):
    return "".join(f"> {line}\n" for line in text.splitlines())


PASTED = {
    "crlf and bom": lambda it: b"\xef\xbb\xbf" + it.replace("\n", "\r\n").encode(),
    "powershell": lambda it: it.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda it: it.encode("utf-16-le"),
    "web page": lambda it: it.replace(" ", "\u00a0").replace("\n", "\u200b\n"),
    "quoted": quoted,
    "indented": lambda it: "".join(f"    {line}\n" for line in it.splitlines()),
    "shell": lambda it: f"(train) me@node7:~/x$ show\n{it}\n[notice] A new pip\n[me@node7 x]$ ",
    "windows shell": lambda it: f"(train) PS C:\\Users\\me> show\n{it}",
    "tight fence": lambda it: f"```{it.rstrip()}```" if " " in it.split("\n")[0] else it,
    "details": lambda it: f"It fails.\n<details><summary>env</summary>\n\n{it}</details>\nThanks",
    "pre": lambda it: f"See:\n<pre><code>{it.replace('>', '&gt;')}</code></pre>\n",
    "issue": lambda it: quoted(
        f"### Bug\n```python\nimport torch\nx = 1\n```\n<details>\n\n```text\n{it}```\n</details>"
    ),
}


@pytest.mark.parametrize("how", PASTED)
def test_each_format_reads_the_same_however_it_was_saved(read, how):
    for text in CLEAN:
        assert read(PASTED[how](text)) == read(text), text


def test_formats_that_describe_one_environment_do_not_differ(read):
    for a, b in permutations(map(read, CLEAN[:-2]), 2):
        assert differing(a, b) == [], (a.format, b.format)


@pytest.mark.parametrize("text", [FREEZE, TABLE, YAML, CONDA_TABLE, EXPORT, EXPLICIT, COLLECTED])
def test_a_changed_version_is_found_across_formats(read, text):
    newer = read(text.replace("1.26.4", "2.1.0"))
    for other in (FREEZE, TABLE, YAML, EXPORT):
        found = [it for it in differing(read(other), newer) if "mkl" not in it]
        assert found == ["numpy 1.26.4 to 2.1.0"]


def test_micromambas_lists_are_read_as_condas(read):
    head = 'List of packages in environment: "/opt/train"\n\n'
    in_json = json.dumps({"log_history": [], "packages": json.loads(CONDA_JSON)}, indent=4)
    table = (
        f"{head}  Name  Version  Build  Channel\n\u2500\u2500\u2500\n"
        + CONDA_TABLE.split("\n", 3)[3]
    )
    assert read(head + EXPORT) == read(EXPORT)
    assert read(in_json) == read(table) == read(CONDA_TABLE)


def test_a_partial_listing_makes_nothing_look_removed(read):
    assert differing(read(FREEZE), read(COLLECTED)) == []
    assert differing(read(FREEZE), read("numpy   1.26.4\n")) == []
    assert differing(read(FREEZE), read("torch>=2\n")) == []
    assert differing(read(FREEZE), read("torch<2\n")) == ["torch 2.4.1 to <2"]
    assert differing(read("torch==2.4.1\n"), read(COLLECTED)) == ["numpy 1.26.4 added"]
    assert differing(read(FREEZE), read(FREEZE.replace("Jinja2==3.1.4", ""))) == [
        "jinja2 3.1.4 removed"
    ]


def test_a_freeze_hides_setuptools_only_before_python_3_12(read):
    table = TABLE + "setuptools 69.0\npip 24.0\n"
    assert differing(read(table), read(FREEZE)) == []
    assert differing(read(table), read(FREEZE, "3.12")) == ["setuptools 69.0 removed"]


def test_two_reports_of_collect_env_differ_in_what_both_could_collect(read):
    changes = {
        "535.104.05": "550.54",
        "3.11.9": "3.12.1",
        "Could not collect": "14",
        "8.9.0": "9.1",
    }
    other = COLLECTED.replace("GPU 1: NVIDIA A100-SXM4-80GB\n", "").replace("OS:", "OS     :")
    for old, new in changes.items():
        other = other.replace(old, new)
    assert set(differing(read(COLLECTED), read(other))) == {
        "python 3.11.9 to 3.12.1",
        "driver 535.104.05 to 550.54",
        "cudnn 8.9.0 to 9.1",
        "gpus 2 x NVIDIA A100-SXM4-80GB to 1 x NVIDIA A100-SXM4-80GB",
    }


@pytest.mark.parametrize(
    "pasted",
    [
        COLLECTED.replace("\n\n", "\0").replace("\n", " ").replace("\0", "\n\n"),
        f"{COLLECTED.strip()} cc @someone @another\n",
        COLLECTED.replace("numpy==1.26.4", "numpy (1.26.4)").replace("False", "No"),
        f"{COLLECTED}[pip3] -orch==2.3.0\n",
        COLLECTED.replace("torch==2.4.1", "torch==1.9.0"),
    ],
    ids=["outside a fence", "with a bot's cc", "old", "pip's leftover", "another Python's pip"],
)
def test_collect_env_reads_the_same_as_issues_have_it(read, pasted):
    clean, found = read(COLLECTED), read(pasted)
    versions = {name: it.partition("+")[0] for name, it in shown(found).items()}
    assert (versions, found.conda, found.facts) == (shown(clean), clean.conda, clean.facts)


@pytest.mark.parametrize("text", ["-orch==2.3.0\nsix==1.0", "Package Version\n~ip 22.0\nsix 1.0"])
def test_what_an_interrupted_pip_has_left_is_no_package(read, text):
    assert shown(read(text)) == {"six": "1.0"}


def test_pdms_lock_is_not_taken_for_poetrys(read):
    with pytest.raises(UsageError, match="which is not read"):
        read('[metadata]\nlock_version = "4.4"\n[[package]]\nname = "a"\nversion = "1"\n')


def test_a_requirements_file_is_read_with_all_that_pip_allows(read, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cr3t-t0ken-value")
    files = {"sub/base.txt": "-c pins.txt\nsix\n-r ../saved", "sub/pins.txt": "six==1.16.0\nidna<4"}
    write(tmp_path, {**files, "ours/pyproject.toml": "[project]\nname = 'Our_Lib'"})
    listing = read(r"""
# This file is autogenerated by pip-compile with Python 3.10
-i https://me:${TOKEN}@pkgs.example/simple/ --trusted-host pkgs.example
--extra-index-url=https://wheels.example/cu121
--pre
-r sub/base.txt
torch[opt]==2.4.1+cu121 \
    --hash=sha256:aa \
    --hash=sha256:bb  # via us
pywin32==306 ; sys_platform == "win32"
numpy==1.26.4; python_version < "3.12"
numpy==2.1.0; python_version >= "3.12"
python-debian==0.1.36ubuntu1
# Editable install with no version control (notes==0.3)
-e /home/me/work
-e ./ours[dev]
-e git+https://me:hunter2hunter2@git.example/a/apex.git@0f1e#egg=apex&subdirectory=py
kit @ git+ssh://git@git.example/kit.git@v1 ; os_name == "posix"
https://files.example/flash_attn-2.6.3-cp311-cp311-linux_x86_64.whl?sig=abc
""")
    assert shown(listing) == {
        "six": "1.16.0",
        "torch": "2.4.1+cu121",
        "numpy": "1.26.4",
        "python-debian": "0.1.36ubuntu1",
        "notes": "0.3 from /home/me/work",
        "our-lib": "a build from ./ours",
        "apex": "a build from git+https://git.example/a/apex.git@0f1e#subdirectory=py",
        "kit": "a build from git+ssh://git@git.example/kit.git@v1",
        "flash-attn": "2.6.3 from https://files.example/flash_attn-2.6.3-cp311-cp311-linux_x86_64.whl",
    }
    assert listing.pip["torch"].hashes == ("sha256:aa", "sha256:bb")
    assert (listing.python, listing.constraints) == ("3.10", ("six==1.16.0", "idna<4"))
    assert listing.options.default == "https://me:s3cr3t-t0ken-value@pkgs.example/simple"
    assert listing.options.extra == ("https://wheels.example/cu121",)


@pytest.mark.parametrize("version", ["2.1", "2.0"])
def test_poetrys_lock_gives_the_packages_of_this_platform_and_python(read, version):
    text = POETRY.replace('"2.1"', f'"{version}"')
    if version == "2.0":
        text = "\n".join(it for it in text.split("\n") if not it.startswith(("markers", "groups")))
    assert shown(read(text)) == {"numpy": "1.26.4", "torch": "2.4.1+cpu"}
    assert shown(listing := read(text, "3.12"))["numpy"] == "2.3.0"
    assert listing.pip["torch"].index == "https://wheels.example/cpu"


def test_the_project_that_poetry_does_not_lock_is_no_difference(read, tmp_path):
    frozen = "numpy==1.26.4\ntorch==2.4.1+cpu\nours==0.1\n"
    assert differing(read(frozen), read(POETRY)) == ["ours 0.1 removed"]
    write(tmp_path, {"pyproject.toml": "[tool.poetry]\nname = 'Ours'"})
    assert differing(read(frozen), read(POETRY)) == []


def test_what_uv_and_pip_write_of_one_project_does_not_differ(read, tmp_path):
    wheel(index := tmp_path / "index", "sb-old", "1.0")
    wheel(index, "sb-old", "2.0")
    wheel(index, "sb-windows", "1.0")
    wheel(index, "sb-test", "1.0")
    needs = ["sb-windows; os_name == 'nt'", "sb-test; extra == 'more'"]
    wheel(index, "sb-top", "1.0", requires=needs, headers=["Provides-Extra: more"])
    wanted = [
        "sb-top[more]",
        "sb-old<2; python_version < '3.9'",
        "sb-old>=2; python_version >= '3.9'",
    ]
    project = (
        f"[project]\nname = 'x'\nversion = '1'\nrequires-python = '>=3.8'\ndependencies = {wanted}"
    )
    write(tmp_path, {"pyproject.toml": project})

    def uv(*arguments):
        flags = ["--no-cache", "--no-config", "--offline", "--python", sys.executable]
        flags += ["--no-index", "--find-links", index] * (arguments[0] != "pip")
        if arguments[0] == "pip":
            flags[-1] = tmp_path / ".venv"
        return subprocess.check_output([find_uv_bin(), *arguments, *flags], cwd=tmp_path)

    uv("sync")
    pip = [sys.executable, "-m", "pip", "--python", ".venv/bin/python"]
    texts = [
        uv("export"),
        uv("export", "--format=pylock.toml"),
        uv("pip", "freeze"),
        uv("pip", "list"),
    ]
    texts += [uv("pip", "list", "--format=json"), subprocess.check_output([*pip, "list", "-v"])]
    for listing in (*map(read, texts), read(None, name="uv.lock"), read(None, name=".venv")):
        assert shown(listing) == {"sb-top": "1.0", "sb-test": "1.0", "sb-old": "2.0"}, (
            listing.format
        )
    for listing in (read(None, "3.8", "uv.lock"), read(texts[1], "3.8")):
        assert shown(listing)["sb-old"] == "1.0"


def test_two_environments_differ_in_builds_and_edits_of_one_version(read, tmp_path):
    same = wheel(tmp_path / "1", "sb-same", "1.0"), wheel(tmp_path / "1", "sb-edited", "1.0")
    for name in "ab":
        built = wheel(tmp_path / name / "dist", "sb-built", "1.0", {"sb_built.py": f"x = {name!r}"})
        python = python_with(tmp_path / name, built, *same)
        install_editable(python, "sb-ours", "0.1", tmp_path / "ours")
    (site_of(python) / "sb_edited.py").write_text("version = '1.1'")
    found = listed_differences(read(None, name="a"), read(None, name="b/bin/python"))
    assert [(it.name, it.old[:9]) for it in found] == [
        ("sb-built", "1.0 build"),
        ("sb-edited", "1.0 build"),
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("a==1\nb==2\nnumpy=1.26\n", "saved, line 3: 'numpy=1.26' is no requirement"),
        ("Mine:\n```\na==1\n\nb==>2\n```", "saved, line 5: 'b==>2' is no requirement"),
        ("a==1\nb==1\nA==2\n", "line 3: a is 2 here, and 1 at line 1 of saved"),
        ("a==1\n-r gone.txt\n", "line 2: there is no file gone.txt to include"),
        ("a==1\n-r https://x.example/r.txt\n", "line 2: it includes a file by its URL"),
        ("a==1\n--frobnicate\n", "line 2: '--frobnicate' is no option"),
        ("a==1 ; colour == 'red'\n", "line 1: its marker cannot be read"),
        (TABLE + "what is this\n", "line 6: 'what is this' is no package"),
        (YAML.replace("  - openssl", "\t- openssl"), "line 7: it is not YAML"),
        (YAML.replace("numpy=", "numpy=>"), "line 6: 'numpy=>1.26.4=py311h64a7726_0' is no conda"),
        (YAML.replace("torch==", "torch="), "line 11: 'torch=2.4.1' is no requirement"),
        (EXPLICIT + "numpy\n", "line 6: 'numpy' is not the URL"),
        (POETRY.replace('"2.3.0"', "2.3.0"), "line 18: it is not TOML"),
        (POETRY.replace('version = "2.3.0"', ""), "line 16: the lock cannot be read: the key 'ver"),
        ('version = 7\n[[package]]\nname = "a"', "version 7 of uv.lock is not known"),
        ('lock-version = "1.0"\ncreated-by = "x"\n[[packages]]\nname = 1', "line 3: the lock"),
        (COLLECTED * 2, "line 22: a second report of collect_env begins"),
        (f"```\n{FREEZE}```\nand\n```\n{FREEZE}```", "line 8: a second list of packages"),
        ('[{"name": "a",\n oops', "line 2: it is not JSON"),
        ("Dear all,\nit broke.\n", "cannot tell what this is"),
        ("# nothing\n", "lists no packages"),
        (b"\x7fELF\0\1\2\0", "saved is not text"),
    ],
)
def test_bad_input_is_refused_with_its_file_line_and_cause(read, content, said):
    with pytest.raises(UsageError) as refusal:
        read(content)
    assert said in str(refusal.value)


def test_a_file_past_the_limit_is_refused(read, tmp_path):
    with (tmp_path / "saved").open("wb") as file:
        file.truncate(LARGEST_FILE + 1)
    with pytest.raises(UsageError, match="over 16 MiB"):
        read(None)


@settings(
    max_examples=300, derandomize=True, suppress_health_check=list(HealthCheck), deadline=None
)
@given(
    text=st.sampled_from(CLEAN),
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 30), st.text("=[]{}\"':-@#/\\ \n1a", max_size=4)),
        max_size=3,
    ),
)
def test_a_damaged_file_is_read_or_refused_and_never_crashes(read, text, edits):
    whole = read(text)
    for share, cut, added in edits:
        at = int(share * len(text))
        text = text[:at] + added + text[at + cut :]
    with suppress(UsageError):
        damaged = read(text)
        assert len(listed_differences(damaged, whole)) == len(listed_differences(whole, damaged))
