"""`bisect --axis` among nightlies, on a local index that is laid out as PyTorch's is."""

import shlex
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from stackbisect.cli.main import parse_command
from stackbisect.journal.arguments import CommandLine
from tests.runtimes.docker.stand_ins import PASSWORD, company_base, private_mirror
from tests.support.in_process import stackbisect
from tests.support.overlays import only_these, python_with, wheel, write
from tests.support.packages import matrix_of
from tests.support.repositories import NO_FORGE, Repo
from tests.support.schemas import validate

URL = "https://github.com/example/torch"
DAYS = (10, 11, 13, 14, 16)
QUICK = ["--repro-rate", "1", "--confidence", "0.9", "--no-explain"]
CHECK = "import torch, torchvision\nassert torch.ok and torchvision.ok, 'the loss is off'\n"


def version(major, day, build="cu124"):
    """The base version changes on the 13th."""
    return f"{major}.{5 + (day >= 13)}.0.dev202409{day}" + f"+{build}" * bool(build)


class Nightlies:
    """torch and torchvision, which pins it. Each is broken from its day in `broken` on.

    `main` has each day's commit, and the wheels record a snapshot of that.
    """

    def __init__(self, folder, broken, no_companion=(), vision=""):
        self.folder, self.main, self.wheels = folder, {}, {}
        self.repo, snapshot = Repo(folder / "forge/torch"), []
        self.repo.git("config", "uploadpack.allowFilter", "true")
        for day in DAYS:
            self.main[day] = self.repo.commit({"day": str(day)})
            subject = f"2024-09-{day} nightly release ({self.main[day]})"
            snapshot = ["-p", self.repo.git("commit-tree", "HEAD^{tree}", *snapshot, "-m", subject)]
            self.repo.git("update-ref", "refs/heads/nightly", snapshot[1])
            # The label of the other build sorts last, so a resolver would prefer it.
            for build in ("cu124", "xpu"):
                own = f"day = {day}\nassert {build!r} == 'cu124'\n"
                for name, major in (("torch", 2), ("torchvision", 0)):
                    is_torch = name == "torch"
                    code = f"{own}ok = {day < broken.get(name, 99)}\n{'' if is_torch else vision}"
                    commit = snapshot[1] if is_torch else f"{day}ab" * 10
                    files = {"__init__.py": code, "version.py": f"git_version = {commit!r}\n"}
                    if is_torch or day not in no_companion:
                        self.wheels[name, day, build] = wheel(
                            folder / "index" / name,
                            name,
                            version(major, day, build),
                            {f"{name}/{path}": text for path, text in files.items()},
                            [] if is_torch else [f"torch=={version(2, day, '')}"],
                            headers=[f"Project-URL: Repository, {URL}"] * is_torch,
                        )
        wheel(folder / "index/torchvision", "torchvision", "0.1.6", requires=["torch"])

    @contextmanager
    def served(self, under=""):
        """Yields the index's URL, which holds a password."""
        pages = {}
        for package in (self.folder / "index").iterdir():
            files = {quote(it.name): it.read_bytes() for it in package.iterdir()}
            links = "".join(f'<a href="{it}">{it}</a>' for it in files)
            files[""] = f"<!DOCTYPE html>{links}".encode()
            pages |= {f"{under}/{package.name}/{name}": it for name, it in files.items()}
        with private_mirror(pages) as url:
            yield url

    def venv(self, day=16):
        own = (self.wheels[name, day, "cu124"] for name in ("torch", "torchvision"))
        return ["--python", python_with(self.folder / "venv", *own)]

    @property
    def forge(self):
        key = f"url.{self.repo.path.parent}/.insteadOf"
        return NO_FORGE | {"GIT_CONFIG_KEY_0": key, "GIT_CONFIG_VALUE_0": URL.removesuffix("torch")}


@pytest.fixture
def search(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "here", {"check.py": CHECK}))

    def run(nightlies, *arguments, env=NO_FORGE):
        with nightlies.served() as url:
            flags = ["--axis", "torch", *arguments, "--run", "python check.py", *QUICK]
            env = {"PIP_INDEX_URL": url, **env}
            return stackbisect("bisect", *flags, out=tmp_path / "out", env=env)

    return run


def blamed(ran):
    return [(it["package"], it["version"]) for it in ran.result["culprits"]]


def test_dates_lead_to_the_nightly_and_to_the_commits_that_its_snapshot_copies(tmp_path, search):
    nightlies = Nightlies(tmp_path, {"torch": 13})
    flags = nightlies.venv()
    nightlies.wheels["torch", 16, "cu124"].unlink()  # The user's own has gone from the index.
    ran = search(nightlies, "2024-09-10", "20240916", *flags, env=nightlies.forge)
    assert (ran.code, blamed(ran)) == (0, [("torch", version(2, 13))])
    assert ran.result["releases"] == [version(2, day) for day in DAYS]
    assert [it["new"] for it in ran.result["companions"]] == [version(0, 13)]
    (commits,), old, new = ran.result["commits"], nightlies.main[11], nightlies.main[13]
    assert (commits["old"], commits["new"]) == (old, new) != tuple(commits["recorded"])
    link = f"{URL}/compare/{old}...{new}"
    assert link in ran.text and f'href="{link}"' in (ran.out / "index.html").read_text()
    assert commits["command"] in ran.text
    args = parse_command(CommandLine(tuple(shlex.split(commits["command"])[1:])))[1]
    assert (args.old, args.new, args.repo, args.run) == (old, new, URL, "python check.py")
    assert [*map(str, args.with_files)] == ["check.py"]
    validate(ran.result, closed=True)
    stored = (it.read_bytes() for it in ran.out.rglob("*") if it.is_file())
    assert PASSWORD not in ran.text and not any(PASSWORD.encode() in it for it in stored)


def test_a_companion_that_broke_is_blamed_though_a_day_lacks_it(tmp_path, search):
    nightlies = Nightlies(tmp_path, {"torchvision": 14}, no_companion=[13])
    ran = search(nightlies, "20240911", "20240914", *nightlies.venv())
    assert (ran.code, blamed(ran)) == (0, [("torchvision", version(0, 14))])
    assert "is the culprit, and not torch" in ran.text
    assert "No nightly of torchvision fits" in ran.unwrapped
    (commits,) = ran.result["commits"]
    assert (commits["package"], commits["new"], commits["checked"]) == (
        "torchvision",
        "14ab" * 10,
        False,
    )


def test_none_is_blamed_if_a_nightly_and_its_companion_cannot_be_parted(tmp_path, search):
    strict = "import torch\nif torch.day != day: raise ImportError('undefined symbol')"
    nightlies = Nightlies(tmp_path, {"torchvision": 14}, vision=strict)
    (empty := tmp_path / "pypi").mkdir()
    with nightlies.served("/nightly/cu124") as url:
        env = NO_FORGE | {"STACKBISECT_TORCH_INDEX": url, "PIP_INDEX_URL": empty.as_uri()}
        ran = search(nightlies, "20240913", "20240914", *nightlies.venv(), env=env)
    scripts = "".join(it.read_text() for it in ran.out.glob("reproducer/**/*.sh"))
    assert f"=http://{url.partition('@')[2]}/nightly/cu124" in scripts and PASSWORD not in scripts
    assert (ran.code, ran.result["outcome"], blamed(ran)) == (4, "range", [])
    assert ran.result["candidates"] == [f"torch {version(2, 14)}", f"torchvision {version(0, 14)}"]
    assert [it["package"] for it in ran.result["commits"]] == ["torch", "torchvision"]
    assert "Its repository was not read" in ran.unwrapped


@pytest.mark.e2e
def test_the_lines_are_found_in_a_pinned_dependency_that_broke(tmp_path, monkeypatch):
    index, triton = tmp_path / "index", {10: "3.1.0+cf34004b8a", 11: "3.1.0+5fe38ffd73"}
    for day, its in triton.items():
        own = [
            wheel(index, "pytorch-triton", its, {"triton.py": f"ok = {day < 11}\n"}),
            wheel(index, "torch", version(2, day), requires=[f"pytorch-triton=={its}"]),
        ]
    monkeypatch.chdir(tmp_path)
    flags = ["--python", python_with(tmp_path / "venv", *own), *QUICK[:-1]]
    flags += ["--run", "python -c 'import torch, triton; assert triton.ok'"]
    ends = ["--axis", "torch", "20240910", "20240911"]
    ran = stackbisect("bisect", *ends, *flags, out=tmp_path / "out", env=only_these(index))
    assert blamed(ran) == [("pytorch-triton", triton[11])]
    assert [(it["old"], it["new"]) for it in ran.result["commits"]] == [
        ("cf34004b8a", "5fe38ffd73")
    ]
    assert [it["text"] for it in ran.result["lines"]] == ["ok = False"]


def test_a_cell_steps_back_through_the_nightlies_of_pytorchs_own_index(tmp_path, search):
    nightlies = Nightlies(tmp_path, {"torch": 16})
    wheel(tmp_path / "pypi/torch", "torch", "2.4.0")
    wheel(tmp_path / "pypi/torchvision", "torchvision", "0.4.0", requires=["torch==2.4.0"])
    cell = [*matrix_of(tmp_path / "matrix.toml", one=["torchvision"]), "--runtime", "conda"]
    cell += ["--at", "none", "--with", "check.py"]
    with nightlies.served("/nightly/cu124") as url:
        env = {"STACKBISECT_TORCH_INDEX": url, "UV_DEFAULT_INDEX": (tmp_path / "pypi").as_uri()}
        for package in (tmp_path / "pypi").iterdir():
            links = (f'<a href="{it.name}">{it.name}</a>' for it in package.glob("*.whl"))
            (package / "index.html").write_text("".join(links))
        ran = search(nightlies, "--bad", "20240916+cu124", *cell, env=NO_FORGE | env)
    assert (ran.code, blamed(ran)) == (0, [("torch", version(2, 16))])
    moved = [(it["old"], it["new"]) for it in ran.result["companions"]]
    assert moved == [(version(0, 14), version(0, 16))]


@pytest.mark.e2e
def test_an_image_gets_its_nightlies_from_an_extra_index(on_docker, tmp_path):
    for day in (10, 11):
        wheel(
            tmp_path / "index/sb-gauge", "sb-gauge", version(1, day), {"g.py": f"assert {day} < 11"}
        )
    nightlies = Nightlies(tmp_path, {})
    cell = f'[[include]]\nid = "one"\ncuda = "none"\nimage = "{company_base(on_docker)}"'
    write(tmp_path, {"matrix.toml": cell})
    flags = ["--matrix", tmp_path / "matrix.toml", "--at", "none", "--run", "python3 -c 'import g'"]
    with nightlies.served() as url, private_mirror({}) as empty:
        env = {"PIP_INDEX_URL": empty, "PIP_EXTRA_INDEX_URL": url}
        ends = ["--axis", "sb-gauge", "20240910", "20240911"]
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("STACKBISECT_BASE_IMAGE")
            ran = stackbisect("bisect", *ends, *flags, *QUICK, out=tmp_path / "out", env=env)
    assert blamed(ran) == [("sb-gauge", version(1, 11))]
