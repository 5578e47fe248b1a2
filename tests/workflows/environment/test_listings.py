"""`compare` on what a user has: files that list packages, and environments."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from stackbisect.runtimes.packages.installers import install_conda, solve_conda
from stackbisect.runtimes.packages.resolve import usable_glibc
from tests.support.in_process import stackbisect
from tests.support.manual import typed
from tests.support.overlays import (
    install,
    install_editable,
    only_these,
    python_with,
    snapshot,
    wheel,
    write,
)
from tests.support.pipes import piped
from tests.support.schemas import validate
from tests.support.venvs import site_of, user_venv
from tests.support.web import serving

CHECK = "import sb_gauge\nassert sb_gauge.ok, 'the gauge is off'\n"
QUICK = ["--repro-rate", "1", "--confidence", "0.9"]
GOOD = "sb-base==1.0\nsb-gauge==1.0\nsb-idle==1.0\n"
BAD = "sb-base==1.0\nsb-gauge==1.3\nsb-idle==2.0\n"
HERE = ".".join(map(str, sys.version_info[:3]))


def gauge(folder, version, ok, *requires):
    return wheel(folder, "sb-gauge", version, {"sb_gauge.py": f"ok = {ok}\n"}, requires)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """It has sb-gauge, which broke at 1.2. The current Python has no packages."""
    index = tmp_path / "index"
    for version in ("1.0", "1.1", "1.2", "1.3"):
        gauge(index, version, version < "1.2", "sb-base")
    for name, version in (("sb-base", "1.0"), ("sb-idle", "1.0"), ("sb-idle", "2.0")):
        wheel(index, name, version)
    path = f"{python_with(tmp_path / 'current').parent}:{os.environ['PATH']}"
    for name, value in {**only_these(index), "PATH": path}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.chdir(write(tmp_path / "here", {"check.py": CHECK, "good": GOOD, "bad": BAD}))
    return index


def compare(a="good", b="bad", *flags, deep=False, **files):
    write(Path.cwd(), files)
    flags = ["--run", "python check.py", *QUICK, *flags, *["--no-explain"] * (not deep)]
    return stackbisect("compare", a, b, *flags, out=Path.cwd().parent / "out")


def names(ran, field="needed"):
    return [it["name"] for it in ran.result[field]]


def test_with_no_check_it_lists_and_installs_nothing(index, empty_cache, tmp_path):
    write(Path.cwd(), {"good": GOOD + "torch==2.4.0\n", "bad": BAD + "torch==2.4.1\n"})
    ran = stackbisect("compare", "good", "bad", out=tmp_path / "out")
    assert (ran.code, ran.result["outcome"]) == (0, "listed")
    assert names(ran, "differences") == ["torch", "sb-idle", "sb-gauge"]
    assert not [*empty_cache.glob("layers/*"), *empty_cache.glob("overlays/*")]


def test_sides_may_be_pipes(index, tmp_path):
    pipes = piped(tmp_path / "a", GOOD), piped(tmp_path / "b", BAD)
    ran = stackbisect("compare", *pipes, out=tmp_path / "out")
    assert names(ran, "differences") == ["sb-idle", "sb-gauge"]
    refused = stackbisect("compare", "good", piped(tmp_path / "c", f"{BAD}no package\n"))
    assert "line 4: 'no package' is no requirement" in refused.unwrapped


def test_two_files_lead_to_the_release_and_its_line_and_share_what_is_alike(index, empty_cache):
    ran = compare("bad", "good", deep=True)
    assert (ran.code, names(ran)) == (0, ["sb-gauge"])
    assert [it["label"] for it in validate(ran.result, closed=True)["culprits"]] == ["sb-gauge 1.2"]
    assert "undone" not in ran.result["reason"]
    assert "+ ok = False" in (ran.out / "index.html").read_text()
    laid = [*empty_cache.glob("overlays/overlay-*/lib/*/*/sb_base.py")]
    assert laid and all(it.is_symlink() for it in laid)

    shutil.rmtree(empty_cache)  # A reader has neither side.
    env = {**os.environ, "UV_FIND_LINKS": str(index), "UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
    env["PATH"] += f":{Path(sys.executable).parent}"
    script = ran.out / "reproducer/reproduce.sh"
    shown = subprocess.run(["sh", script], env=env, capture_output=True, text=True)
    assert shown.returncode == 0 and "the gauge is off" in shown.stdout, shown.stdout
    assert "lay sb-base===1.0" in (ran.out / "reproducer/good.sh").read_text()


def test_a_venv_is_only_read_and_lends_what_no_index_has(index, tmp_path):
    private = wheel(tmp_path, "sb-base", "1.0+ours")
    python = python_with(tmp_path / "a venv", private, *index.glob("sb_gauge-1.3*"))
    install_editable(python, "sb-ours", "0.1", write(tmp_path / "ours", {"sb_ours.py": ""}))
    before = snapshot(tmp_path / "a venv", tmp_path / "ours")
    good = f"sb-base==1.0+ours\nsb-gauge==1.0\n-e {tmp_path}/ours#egg=sb-ours\n"
    check = f"import sb_ours, sb_base\nassert 'ours' in sb_base.version\n{CHECK}"
    ran = compare("good", tmp_path / "a venv", deep=True, good=good, **{"check.py": check})
    assert [it["label"] for it in ran.result["culprits"]] == ["sb-gauge 1.2"]
    assert names(ran, "differences") == ["sb-gauge"]
    assert snapshot(tmp_path / "a venv", tmp_path / "ours") == before


@pytest.mark.e2e
def test_of_two_venvs_a_private_build_is_blamed_and_so_is_a_stray_file(index, tmp_path):
    for name, ok, idle in (("one", True, "1.0"), ("two", False, "2.0")):
        built = gauge(tmp_path / f"dist-{name}", "1.0", ok)
        python = python_with(tmp_path / name, built, *index.glob(f"sb_idle-{idle}*"))
    (needed,) = compare(tmp_path / "one", tmp_path / "two").result["needed"]
    assert (needed["name"], needed["old"][:9]) == ("sb-gauge", "1.0 build")

    write(site_of(python), {"stray.py": ""})
    check = "import importlib.util\nassert not importlib.util.find_spec('stray')"
    ran = compare(tmp_path / "one", tmp_path / "two", **{"check.py": check})
    assert names(ran) == ["the rest of the environment"]


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("sb-gauge @ file:///builds/gone/sb_gauge-1.3-py3-none-any.whl", "not on this machine"),
        ("sb-gauge==1.3+ours", "no index has it"),
        (f"sb-gauge==1.3 --hash=sha256:{'0' * 64}", "another file under that name"),
    ],
)
def test_what_cannot_be_had_is_named_and_the_indexs_namesake_is_not_blamed(index, line, why):
    ran = compare(bad=BAD.replace("sb-gauge==1.3", line))
    assert (ran.code, names(ran), names(ran, "unvaried")) == (4, [], ["sb-gauge"])
    assert why in ran.result["reason"] and "both sides have 1.0" in ran.result["reason"]
    assert "The cause may be among them" in ran.result["reason"]


def test_a_project_that_both_name_is_used_in_place_and_its_version_is_not_varied(index, tmp_path):
    ours = write(tmp_path / "ours", {"pyproject.toml": "", "src/sb_ours.py": ""})
    good, bad = (f"# Editable install (sb-ours=={it})\n-e {ours}\n" for it in ("0.1", "0.2"))
    before = snapshot(ours)
    ran = compare(
        good=good + GOOD,
        bad=bad + GOOD.replace("idle==1", "idle==2"),
        **{"check.py": "import sb_ours"},
    )
    assert (ran.result["headline"], names(ran, "unvaried")) == ("Neither fails here", ["sb-ours"])
    assert f"sb-ours ({ours})" in ran.result["reason"] and snapshot(ours) == before


def test_a_package_is_not_blamed_for_needing_one_that_cannot_be_had(index):
    wheel(index, "sb-gauge", "2.0", {"sb_gauge.py": "from sb_secret import ok"}, ["sb-secret"])
    ran = compare(bad=GOOD.replace("gauge==1.0", "gauge==2.0") + "sb-secret==1.0\n")
    assert (ran.code, ran.result["headline"]) == (4, "No difference can be varied")
    assert set(names(ran, "unvaried")) == {"sb-gauge", "sb-secret"}


@pytest.mark.parametrize("one", ["a file", pytest.param("a venv", marks=pytest.mark.e2e)])
def test_a_package_whose_twin_overwrote_it_is_whole_without_the_twin(index, tmp_path, one):
    for name, ok in (("sb-gauge", True), ("sb-twin", False)):
        built = wheel(index, name, "3.0", {"sb_gauge.py": f"ok = {ok}\n"}, hashed=True)
        if ok:
            python_with(tmp_path / "a venv", built)
            both = python_with(tmp_path / "both")
        install(both, built)
    write(tmp_path, {"a file": "sb-gauge==3.0\n"})
    ran = compare(tmp_path / one, tmp_path / "both")
    assert names(ran, "differences") == ["sb-twin"]
    assert [(it["name"], it["new"]) for it in ran.result["needed"]] == [("sb-twin", "3.0")]
    assert "sb-gauge and sb-twin install some of the same files" in ran.result["reason"]


def test_a_version_is_not_blamed_for_an_edit_of_it_in_the_current_python(index, tmp_path):
    python = tmp_path / "current/bin/python"
    listed = wheel(index, "sb-gauge", "1.1", {"sb_gauge.py": "ok = True\n"}, hashed=True)
    install(python, listed, *index.glob("sb_[bi]*-1.0-*"))
    write(site_of(python), {"sb_gauge.py": "ok = False\n"})
    ran = compare(bad=GOOD.replace("gauge==1.0", "gauge==1.1"))
    assert "which is left as it is" in ran.unwrapped
    assert (ran.code, ran.result["headline"]) == (4, "Neither fails here")


@pytest.mark.parametrize("python", ["{0}/current/bin/python", "{1} run python"])
def test_a_check_that_starts_another_python_still_gets_each_side(index, tmp_path, python):
    install(tmp_path / "current/bin/python", *index.glob("sb_gauge-1.1*"))
    project = '[project]\nname = "ours"\nversion = "0"\n'
    command = f"UV_OFFLINE=1 {python.format(tmp_path, find_uv_bin())} check.py"
    flags = ["--run", command, *QUICK, "--no-explain", "--with", "pyproject.toml"]
    write(Path.cwd(), {"pyproject.toml": project, "bad": GOOD.replace("gauge==1.0", "gauge==1.3")})
    ran = stackbisect("compare", "good", "bad", *flags, out=tmp_path / "out")
    assert names(ran) == ["sb-gauge"]


@pytest.mark.parametrize(
    ("check", "said"),
    [
        ("assert sb_gauge.ok and sb_idle.version < '2'", "still fails, so there is a second cause"),
        ("assert sb_idle.version < '2'\nsb_gauge.ok or {}['dial']", "fails in another way"),
    ],
)
def test_a_second_cause_is_not_passed_over(index, check, said):
    ran = compare(**{"check.py": f"import sb_gauge, sb_idle\n{check}\n"})
    assert names(ran) == ["sb-idle"]
    assert f"With only that undone, bad {said}" in ran.result["reason"]


def report(driver, gauge="1.0"):
    return (
        f"<details>\n\n```\nPython version: {HERE} (main)\nNvidia driver version: {driver}\n"
        f"[pip3] sb-gauge=={gauge}\n```\n</details>\n"
    )


def test_a_driver_is_named_as_not_varied_and_nothing_else_is_blamed(index):
    ran = compare(good=report("535.1"), bad=report("550.2", "1.1"))
    assert (ran.code, names(ran), names(ran, "unvaried")) == (4, [], ["driver"])
    assert "could not be varied here: driver 535.1 to 550.2" in ran.result["reason"]


def test_a_partial_side_gets_the_rest_from_the_other_and_a_loose_one_its_needs(index, tmp_path):
    unlisted = wheel(index, "sb-unlisted", "1.0")
    install(tmp_path / "current/bin/python", unlisted, *index.glob("sb_[bi]*-1.0-*"))
    check = f"import sb_base\n{CHECK}"
    ran = compare(bad=report("550.2", "1.3"), **{"check.py": f"import sb_idle\n{check}"})
    assert (names(ran), names(ran, "differences")) == (["sb-gauge"], ["sb-gauge"])
    ran = compare(good="sb-gauge<1.2\n", bad="sb-gauge\n", **{"check.py": check})
    assert [(it["old"], it["new"]) for it in ran.result["needed"]] == [("1.1", "1.3")]


@pytest.mark.e2e
def test_blame_passes_to_what_a_package_drags_along(index):
    wheel(index, "sb-dial", "1.0", requires=["sb-gauge"])
    wheel(index, "sb-dial", "2.0", requires=["sb-gauge>=1.3"])
    check = CHECK.replace("the gauge", "sb_dial")
    files = {"good": f"{GOOD}sb-dial==1.0", "bad": f"{BAD}sb-dial==2.0", "check.py": check}
    assert names(compare(**files)) == ["sb-gauge"]


def test_a_files_own_index_is_used_and_its_password_is_stored_nowhere(index, tmp_path):
    private = tmp_path / "private/sb-gauge"
    files = [gauge(private, it, it < "5.1") for it in ("5.0", "5.1", "5.2")]
    digest = hashlib.sha256(files[0].read_bytes()).hexdigest()
    with serving(private.parent) as server:
        option = f"--index-url {server.url.replace('//', '//me:pa55-w0rd-Xq7@')}\n"
        good = f"{option}sb-gauge==5.0 --hash=sha256:{digest}\n"
        ran = compare(good=good, bad=f"{option}sb-gauge==5.2\n", deep=True)
    assert [it["label"] for it in ran.result["culprits"]] == ["sb-gauge 5.1"]
    stored = [it for it in ran.out.rglob("*") if it.is_file()]
    assert [it for it in stored if b"pa55-w0rd" in it.read_bytes()] == []
    assert "pa55-w0rd" not in ran.text
    assert f"--index-url={server.url}" in (ran.out / "reproducer/bad.sh").read_text()


def test_a_run_resumes_from_the_files_that_it_kept(index, tmp_path):
    def interrupted():
        ran = compare(good="-r more/base.txt\n", **{"more/base.txt": GOOD})
        lines = (journal := ran.out / "journal.jsonl").read_text().splitlines(keepends=True)
        last = [number for number, line in enumerate(lines) if '"observation"' in line][1]
        journal.write_text("".join(lines[: last + 1]))
        return ran.out

    out = interrupted()
    stopped = (out / "journal.jsonl").read_text()
    shutil.rmtree("more")
    Path("bad").unlink()
    resumed = stackbisect("resume", out)
    assert "with 2 finished trials" in resumed.text and "changes with sb-gauge" in resumed.text

    (out / "journal.jsonl").write_text(stopped)
    install(tmp_path / "current/bin/python", *index.glob("sb_base*"))
    refused = stackbisect("resume", out)
    assert refused.code == 2 and "have changed since it started" in refused.text
    afresh = compare(good=GOOD, bad=BAD)
    assert "starting afresh" in afresh.text and "finished trials" not in afresh.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["good", "check.py"], "check.py, line 1: 'import sb_gauge' is no requirement"),
        (["good", "."], "is a directory that holds no environment"),
        (["good", "debian:12"], "Name two of a kind"),
        (["good", "bad", "good"], "3 sides were given"),
        (["good", "bad", "--runtime", "docker"], "--runtime docker is for cells"),
        (["good", "bad", "--python", "/no/python"], "There is no Python at"),
    ],
)
def test_what_cannot_be_compared_is_refused(index, arguments, said):
    ran = stackbisect("compare", *arguments)
    assert (ran.code, said in ran.unwrapped) == (2, True)


# Each package, with its version in a freeze of 2021 and in one of 2024.
REAL = """
attrs 21.2.0 23.2.0          blinker 1.5 1.8.2            cachetools 4.2.2 5.3.3
click 8.0.1 8.1.7            cloudpickle 1.6.0 3.0.0      colorama 0.4.4 0.4.6
cycler 0.11.0 0.12.1         decorator 5.0.9 5.1.1        distro 1.6.0 1.9.0
einops 0.3.0 0.8.0           filelock 3.0.12 3.14.0       h11 0.12.0 0.14.0
humanize 3.13.1 4.9.0        idna 3.2 3.7                 iniconfig 1.1.1 2.0.0
itsdangerous 2.0.0 2.2.0     jmespath 0.10.0 1.0.1        more-itertools 8.8.0 10.2.0
platformdirs 2.3.0 4.2.2     pluggy 1.0.0 1.5.0           pyparsing 2.4.7 3.1.2
semver 2.13.0 3.0.2          six 1.15.0 1.16.0            smmap 4.0.0 5.0.1
sniffio 1.2.0 1.3.1          tabulate 0.8.9 0.9.0         tenacity 8.1.0 8.3.0
toolz 0.11.1 0.12.1          typing-extensions 3.10.0.2 4.12.0
wcwidth 0.2.5 0.2.13         xmltodict 0.12.0 0.13.0      zipp 3.5.0 3.19.0
mdurl 0.1.2 0.1.2            toml 0.10.2 0.10.2
"""


@pytest.mark.e2e
def test_two_real_freezes_and_a_script_name_the_package_and_its_release(tmp_path):
    words = REAL.split()
    for file, versions in (("good.txt", words[1::3]), ("bad.txt", words[2::3])):
        pins = map("==".join, zip(words[::3], versions, strict=True))
        write(tmp_path, {file: "\n".join(pins)})
    script = "import itsdangerous as signing\nassert hasattr(signing, 'json'), 'it cannot sign'\n"
    here = write(tmp_path, {"repro.py": script})
    ran = typed("stackbisect compare good.txt bad.txt --script repro.py", cwd=here)
    assert len(ran.result["differences"]) == 32 and ran.result["unvaried"] == []
    assert (ran.code, names(ran)) == (0, ["itsdangerous"])
    assert [it["label"] for it in ran.result["culprits"]] == ["itsdangerous 2.1.0"]


def conda_prefix(directory, *specs):
    log = directory.with_suffix(".log")
    packages = solve_conda({"": specs}, usable_glibc(), log)[""]
    install_conda(packages, directory, log)
    return packages


@pytest.mark.e2e
def test_a_conda_package_is_found_between_a_prefix_and_an_export(tmp_path, monkeypatch):
    conda_prefix(tmp_path / "old", "python=3.11", "itsdangerous=2.0.1", "six=1.15")
    new = conda_prefix(tmp_path / "new", "python=3.11", "itsdangerous=2.2.0", "six=1.16")
    lines = "".join(f"  - {it.name}={it.version}={it.build}\n" for it in new)
    export = f"channels: [conda-forge]\ndependencies:\n{lines}  - pip:\n    - toml==0.10.2\n"
    check = "import itsdangerous\nassert hasattr(itsdangerous, 'json')\n"
    monkeypatch.chdir(write(tmp_path / "here", {"check.py": check}))
    ran = compare(tmp_path / "old", bad=export)
    assert set(names(ran, "differences")) == {"itsdangerous", "six", "toml"}
    assert [(it["kind"], it["name"]) for it in ran.result["needed"]] == [("conda", "itsdangerous")]


@pytest.mark.e2e
def test_a_conda_package_is_not_blamed_for_an_edit_of_the_prefix(tmp_path, monkeypatch):
    conda_prefix(tmp_path / "old", "python=3.11", "six=1.15")
    conda_prefix(tmp_path / "new", "python=3.11", "six=1.16")
    write(tmp_path / "new/lib/python3.11/site-packages", {"stray.py": ""})
    check = "import importlib.util\nassert not importlib.util.find_spec('stray')"
    monkeypatch.chdir(write(tmp_path / "here", {"check.py": check}))
    ran = compare(tmp_path / "old", tmp_path / "new")
    assert (ran.code, names(ran), ran.result["headline"]) == (4, [], "No package is to blame")


@pytest.mark.e2e
def test_another_python_is_tried_and_no_package_takes_its_blame(index):
    check = "import sb_gauge, sys\nassert sys.version_info[:2] != (3, 8)\n"
    ran = compare(
        bad=f"# autogenerated by pip-compile with Python 3.8\n{BAD}",
        **{"check.py": check, "good": report("1").replace("sb-gauge==1.0", "sb-idle==1.0")},
    )
    assert [(it["name"], it["new"][:4]) for it in ran.result["needed"]] == [("python", "3.8.")]


@pytest.mark.e2e
def test_torchs_own_report_agrees_with_its_venv(tmp_path):
    python = user_venv(tmp_path / "venv")
    printed = subprocess.check_output([python, "-m", "torch.utils.collect_env"], text=True)
    write(tmp_path, {"same": printed, "other": printed.replace("2.13.0", "2.12.0")})
    for name, differing in (("same", []), ("other", ["torch"])):
        ran = stackbisect("compare", python, tmp_path / name, out=tmp_path / "out")
        assert names(ran, "differences") == differing
