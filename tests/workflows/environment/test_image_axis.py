"""`bisect --axis image`, with a real registry and a real daemon."""

import json
from types import SimpleNamespace

import pytest
import requests

from stackbisect.runtimes.base import RuntimeOptions
from stackbisect.runtimes.docker import series
from stackbisect.runtimes.docker.runtime import DockerRuntime
from stackbisect.storage.stores.registry import RegistryBackend
from tests.runtimes.docker.stand_ins import slim_base
from tests.support.in_process import stackbisect
from tests.support.registry import serving_registry
from tests.support.schemas import validate

QUICK = ["--repro-rate", "1", "--confidence", "0.9"]
CHECK = ["--run", 'test "$FUSED" != 1', *QUICK]
# The 4th is missing, the 6th has lost its blob, and the 8th is the image of the 7th again.
DAYS = {1: 0, 2: 0, 3: 0, 5: 0, 6: 1, 7: 1, 9: 1}


@pytest.fixture(scope="module")
def repository(docker_daemon, tmp_path_factory):
    directory, base = tmp_path_factory.mktemp("registry"), slim_base(docker_daemon)
    images = docker_daemon.client.images
    with serving_registry(directory) as name:
        for day, fused in DAYS.items():
            tag = f"{name}:nightly-2024110{day}"
            docker_daemon.build(tag, f"FROM {base}\nENV FUSED={fused} BUILT_ON={day}")
            blob = images.get(tag).id.partition(":")[2]
            images.push(tag)
            images.remove(tag)
            if day == 6:
                next(directory.glob(f"registry/**/blobs/sha256/*/{blob}/data")).unlink()
        host, _, path = name.partition("/")
        seventh = RegistryBackend(name).read_manifest("nightly-20241107")
        for tag in ("nightly-20241108", "nightly-20241104-debug", "latest"):
            kind = {"Content-Type": json.loads(seventh)["mediaType"]}
            url = f"http://{host}/v2/{path}/manifests/{tag}"
            requests.put(url, seventh, headers=kind, timeout=60).raise_for_status()
        yield name


@pytest.fixture(autouse=True)
def no_leftovers(on_docker, repository):
    yield
    for day in here(on_docker, repository):
        pulled = [f"{repository}@{RegistryBackend(repository).digest(f'nightly-2024110{day}')}"]
        series.Pulls(DockerRuntime(RuntimeOptions()), pulled, pulled, print, print).remove_all()


def here(daemon, repository):
    """Returns the days whose images the daemon has."""
    configs = (it.attrs["Config"]["Env"] for it in daemon.client.images.list(repository))
    return sorted(int(it[-1]) for env in configs for it in env if it.startswith("BUILT_ON="))


def test_the_tag_is_found_and_narrowed_and_the_users_image_stays(on_docker, repository, tmp_path):
    on_docker.client.images.pull(old := f"{repository}:nightly-20241101")
    ends = ["--axis", "image", old, f"{repository}:nightly-20241109"]
    ran = stackbisect("bisect", *ends, *CHECK, out=tmp_path / "out")
    assert (ran.code, [it["version"] for it in ran.result["culprits"]]) == (0, ["nightly-20241107"])
    assert ran.result["releases"] == [f"nightly-2024110{day}" for day in DAYS]
    assert f"neither cleared nor blamed: {repository}:nightly-20241106" in ran.result["reason"]
    assert [(it["name"], it["new"]) for it in ran.result["companions_to_blame"]] == [("FUSED", "1")]
    assert (ran.out / ran.result["comparison"] / "index.html").exists()
    assert len(ran.events("image-pulled")) < len(DAYS) - 2
    assert here(on_docker, repository) == [1, 5, 7]
    on_docker.client.images.remove(old)
    validate(ran.result, closed=True)


@pytest.mark.e2e
def test_it_steps_back_on_a_full_disk_and_resumes_with_the_digests_that_it_began_with(
    on_docker, repository, tmp_path, monkeypatch
):
    held = []

    def no_room(_):
        held.append(len(here(on_docker, repository)))
        return SimpleNamespace(free=0)

    bad = ["--axis", "image", "--bad", f"{repository}:nightly-20241109", "--no-explain"]
    with monkeypatch.context() as patch:
        patch.setattr(series, "shutil", SimpleNamespace(disk_usage=no_room))
        ran = stackbisect("bisect", *bad, *CHECK, out=tmp_path / "out")
    first = ran.result
    assert [it["version"] for it in first["culprits"]] == ["nightly-20241107"]
    assert max(held) == 1

    lines = (ran.out / "journal.jsonl").read_text().splitlines(keepends=True)
    (ran.out / "journal.jsonl").write_text("".join(lines[: len(lines) // 2]))
    monkeypatch.setattr(RegistryBackend, "names", lambda *_: [])
    assert stackbisect("resume", ran.out).code == 0
    assert (ran.result["culprits"], ran.result["digests"]) == (first["culprits"], first["digests"])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("nightly-20241107", "nightly-20241108", "are the same image"),
        ("nightly-20241104", "nightly-20241109", "has no tag 'nightly-20241104'"),
        ("nightly-20241101", "latest", "not of one shape"),
    ],
)
def test_bad_ends_are_refused_before_anything_is_pulled(repository, tmp_path, old, new, said):
    ends = ["--axis", "image", f"{repository}:{old}", new]
    ran = stackbisect("bisect", *ends, *CHECK, out=tmp_path / "out")
    assert (ran.code, said in ran.text, ran.out.exists()) == (2, True, False)
