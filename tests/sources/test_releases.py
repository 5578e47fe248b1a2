import hashlib
import io
import json
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.config.project import Project
from stackbisect.model.errors import InfraError, UsageError
from stackbisect.sources.releases import parse_index
from stackbisect.sources.repository import read_history
from stackbisect.sources.source import SourceKind, open_source
from tests.support.in_process import stackbisect
from tests.support.quiet import Quiet
from tests.support.web import serving, silent_host

VERSIONS = ["0.8.0", "0.9.0", "0.10.0", "0.11.0", "1.0.0rc1"]


def archive_of(version):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in {"VERSION": version, ".gitignore": "*", "../../out": ""}.items():
            member = tarfile.TarInfo(f"toy-{version}/{name}")
            member.size, member.mode = len(text), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


@pytest.fixture
def index(tmp_path, monkeypatch, empty_cache):
    site = tmp_path / "site"
    (site / "simple/toy").mkdir(parents=True)
    links = []
    for version in reversed(VERSIONS):
        data = archive_of(version)
        (site / f"toy-{version}.tar.gz").write_bytes(data)
        digest = hashlib.sha256(data).hexdigest()
        links.append(f'<a href="../../toy-{version}.tar.gz#sha256={digest}">{version}</a>')
    (site / "simple/toy/index.html").write_text("\n".join(links))
    with serving(site) as server:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server.url}/simple")
        server.site = site
        yield server


def releases():
    return open_source(Project(name="toy", pypi="toy"), Quiet())


def test_releases_form_a_tagged_history_and_only_the_range_is_fetched(index, tmp_path):
    source = releases()
    old, new = source.resolve("0.9.0"), source.resolve("v0.11.0")
    source.origin.connect(old, new)
    history = read_history(source.mirror, old, new)
    assert [source.label(commit) for commit in history.parents] == ["v0.11.0", "v0.10.0"]
    assert len([path for path in index.requested if path.endswith(".tar.gz")]) == 3
    source.check_out(history.parents[new][0], tmp_path / "checkout")
    assert (tmp_path / "checkout/VERSION").read_text() == "0.10.0"
    assert (tmp_path / "checkout/VERSION").stat().st_mode & 0o100
    assert not list(tmp_path.rglob("out"))


def test_stepping_back_fetches_only_the_final_releases_that_it_needs(index, tmp_path):
    (project := tmp_path / "toy.toml").write_text('name = "toy"\npypi = "toy"')
    flags = ["--project", project, "--runtime=host", "--run", "grep -q 10 VERSION", "--no-explain"]
    ran = stackbisect("bisect", "--bad", "1.0.0rc1", *flags, out=tmp_path / "out")
    assert [it["label"] for it in ran.result["steps"]] == ["v0.11.0", "v0.10.0"]
    assert ran.result["culprits"][0]["label"] == "v0.11.0"
    assert len([path for path in index.requested if path.endswith(".tar.gz")]) == 3


def test_a_release_has_the_same_commit_on_every_machine(index, tmp_path, monkeypatch):
    first = releases()
    first.origin.connect(first.resolve("0.8.0"), first.resolve("0.11.0"))
    monkeypatch.setenv("STACKBISECT_CACHE", str(tmp_path / "another cache"))
    assert releases().resolve("0.10.0") == first.resolve("0.10.0")


def test_the_newest_release_is_no_candidate(index):
    source = releases()
    assert source.label(source.resolve(None)) == "v0.11.0"


def test_a_caret_names_the_release_before(index):
    source = releases()
    assert source.label(source.resolve("0.10.0^")) == "v0.9.0"
    with pytest.raises(UsageError, match="has no parent"):
        source.resolve("v0.8.0^")


def test_an_archive_with_another_hash_is_refused(index):
    (index.site / "toy-0.9.0.tar.gz").write_bytes(archive_of("tampered"))
    with pytest.raises(InfraError, match="SHA-256"):
        releases().resolve("0.9.0")


def test_a_hiccup_is_retried_and_a_missing_file_is_not(index):
    source = releases()
    index.hiccups.append(503)
    assert source.label(source.resolve("0.9.0")) == "v0.9.0"
    (index.site / "toy-0.8.0.tar.gz").unlink()
    with pytest.raises(InfraError, match="404"):
        source.resolve("0.8.0")
    assert index.requested.count("/toy-0.8.0.tar.gz") == 1


def test_fetched_releases_work_while_the_index_is_down(index):
    commit = releases().resolve("0.9.0")
    index.hiccups += [403]
    assert releases().resolve("0.9.0") == commit


def test_an_unknown_release_suggests_near_ones(index):
    with pytest.raises(UsageError, match=r"Did you mean v0\.10\.0"):
        releases().resolve("v0.10.1")


@pytest.mark.parametrize("listening", [False, True], ids=["refuses", "never answers"])
def test_releases_stand_in_for_an_unreachable_repository(index, monkeypatch, listening):
    monkeypatch.setattr("stackbisect.sources.mirror._REACH_SECONDS", 0.5)
    with silent_host(listening) as url:
        project = Project(name="toy", pypi="toy", repository=f"{url}/toy.git")
        assert "release archives" in open_source(project, Quiet()).description
        for insisting in ({"kind": SourceKind.GIT}, {"repo": project.repository}):
            with pytest.raises(InfraError, match="cannot be reached"):
                open_source(project, Quiet(), **insisting)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 30)] * 3), unique=True))
def test_both_forms_of_the_index_give_the_source_archives_in_order(numbers):
    names = [f"toy-{a}.{b}.{c}{end}" for a, b, c in numbers for end in ("-py3.whl", ".tar.gz")]
    as_json = json.dumps({"files": [{"url": name, "hashes": {"sha256": "00"}} for name in names]})
    as_html = "".join(f'<a href="{name}#sha256=00">x</a>' for name in names)
    listed = parse_index(as_json, "https://index.test/toy/")
    assert listed == parse_index(as_html, "https://index.test/toy/")
    assert [release.version.release for release in listed] == sorted(numbers)
