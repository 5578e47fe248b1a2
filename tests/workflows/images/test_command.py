import uuid
from contextlib import closing
from pathlib import Path

import docker
import pytest

from tests.runtimes.docker.stand_ins import company_base
from tests.runtimes.docker.tiny_project import ODD, make_tiny_project
from tests.support import in_process
from tests.support.commands import stackbisect
from tests.support.manual import typed

CUDA_FROM_SOURCE = 'cuda = "11.3"\ngpu = "V100"\nnccl = { directory = "nccl" }'
GREETING_WITH_NCCL = "hello from v1 nccl for -gencode=arch=compute_70,code=sm_70"


@pytest.fixture
def tiny(tmp_path):
    return make_tiny_project(tmp_path)


@pytest.fixture
def cell(on_docker, monkeypatch):
    """On a base of this test's own, so that it shares no tag with anything else."""
    monkeypatch.delenv("STACKBISECT_BASE_IMAGE")
    name = f"stackbisect-test-company:{uuid.uuid4().hex}"
    on_docker.client.images.get(company_base(on_docker)).tag(name)
    yield f'id = "own"\nimage = "{name}"'
    on_docker.command("rmi", name, check=False)


def images(*arguments, **more):
    ran = stackbisect("images", *arguments, **more)
    assert ran.code == 0
    return ran.text


def built(*arguments):
    return images("build", *arguments).split()[-1]


def inside(daemon, image, script):
    options = ["--rm", "--network=host", "--user=4321", "--entrypoint="]
    return daemon.command("run", *options, image, "sh", "-c", script).stdout.strip()


def exists(daemon, image):
    return daemon.command("image", "inspect", image, check=False).returncode == 0


def test_a_new_revision_adds_one_layer_to_the_environment(on_docker, tiny, cell):
    flags = tiny.flags(cell)
    names = [built(*flags), built("v1", *flags), built(*flags, "v2")]
    environment, first, second = map(on_docker.client.images.get, names)
    for image in (first, second):
        assert image.attrs["RootFS"]["Layers"][:-1] == environment.attrs["RootFS"]["Layers"]
    assert inside(on_docker, second.id, 'greet; echo "$ODD"') == f"hello from v2\n{ODD}"
    assert second.labels["org.opencontainers.image.version"] == "v2"
    assert "hunter2" not in f"{second.attrs} {second.history()}"
    assert images("build", "v2", *flags).endswith(f"{names[2]}\n")
    assert on_docker.client.images.get(names[2]).id == second.id
    listed = images("list", *flags)
    assert all(name in listed for name in names)
    assert "tiny v2 with" in listed


def test_a_rendered_revision_builds_with_plain_docker_build(on_docker, tiny, cell, tmp_path):
    flags = tiny.flags(f"{cell}\n{CUDA_FROM_SOURCE}")
    no_daemon = {
        "DOCKER_HOST": f"unix://{tmp_path}/none",
        "PIP_INDEX_URL": "http://me:hunter2@127.0.0.1:9",
    }
    images("render", "v1", *flags, out=tmp_path / "out", env=no_daemon)
    context = (tmp_path / "out/own").rename(tmp_path / "moved")
    for file in filter(lambda path: path.is_file(), context.rglob("*")):
        assert b"hunter2" not in file.read_bytes()
        assert bytes(tmp_path) not in file.read_bytes()
    rendered = on_docker.command("build", "--quiet", "--network=host", str(context)).stdout.strip()
    script = 'greet; echo "$ODD"; grep -o "/opt/stack/builds/.*libnccl.*" /proc/self/maps | uniq'
    expected = [GREETING_WITH_NCCL, f"{ODD} ", "/opt/stack/builds/nccl-of-cell/lib/libnccl.so.2"]
    for image in (rendered, built("v1", *flags)):
        assert inside(on_docker, image, script).splitlines() == expected


@pytest.mark.e2e
def test_a_rendered_plain_environment_builds_with_plain_docker_build(on_docker, tiny, tmp_path):
    flags = tiny.flags('id = "small"\npython = "3.8"\ntorch = "none"')
    for _ in range(2):
        images("render", *flags, out=tmp_path / "out")
    context = str(tmp_path / "out/small")
    image = on_docker.command("build", "--quiet", "--network=host", context).stdout.strip()
    assert inside(on_docker, image, "python -V && $CXX -dumpversion").startswith("Python 3.8.")
    assert on_docker.client.images.get(image).labels["stackbisect.content"] == built(*flags)


def test_render_leaves_other_files_alone(on_docker, tiny, cell, tmp_path):
    (tmp_path / "out/own").mkdir(parents=True)
    (tmp_path / "out/own/Dockerfile").write_text("mine")
    ran = stackbisect("images", "render", *tiny.flags(cell), out=tmp_path / "out")
    assert (ran.code, (tmp_path / "out/own/Dockerfile").read_text()) == (2, "mine")


def test_images_go_through_a_registry_to_a_machine_that_builds_nothing(
    on_docker, tiny, cell, registry, tmp_path
):
    flags = tiny.flags(cell)
    environment, revision = built(*flags), built("v1", *flags)
    for which in ([], ["v1"]):
        images("push", *which, *flags, "--registry", registry)
    images("prune", *flags)
    on_docker.command("rmi", cell.split('"')[3])
    assert not exists(on_docker, environment)
    elsewhere = {"STACKBISECT_CACHE": str(tmp_path / "another cache")}
    for which, name in (([], environment), (["v1"], revision)):
        assert name in images("pull", *which, *flags, "--registry", registry, env=elsewhere)
    assert inside(on_docker, revision, "greet") == "hello from v1"
    # With its base gone, the environment can only be the one that was pulled.
    assert environment in images("build", *flags, env=elsewhere)
    assert not on_docker.client.images.list(registry)
    missing = stackbisect("images", "pull", "v2", *flags, "--registry", registry)
    assert (missing.code, "manifest unknown" in missing.text) == (3, True)


def test_prune_removes_the_chosen_images_and_never_the_users(on_docker, tiny, cell):
    flags = tiny.flags(cell)
    environment, first, second = built(*flags), built("v1", *flags), built("v2", *flags)
    theirs = on_docker.build(f"stackbisect:{uuid.uuid4().hex}", f"FROM {environment}\nENV MINE=1")
    everything = images("prune", "--dry-run")
    assert f"would remove {environment}" in everything
    assert theirs not in everything
    assert "stackbisect-test" not in everything
    images("prune", "v1", *flags)
    assert [exists(on_docker, name) for name in (environment, first, second)] == [True, False, True]
    images("prune", *flags)
    assert [exists(on_docker, name) for name in (environment, second, theirs)] == [
        False,
        False,
        True,
    ]
    on_docker.command("rmi", theirs)


@pytest.mark.e2e
def test_prune_alone_removes_all_our_images(own_daemon, on_docker, tiny, cell):
    """On a daemon of its own, as the other tests still need theirs."""
    name = built("v1", *tiny.flags(cell))
    with closing(docker.DockerClient(own_daemon.host, timeout=600)) as own:
        own.images.load(on_docker.client.images.get(name).save(named=name))
        assert own.images.list(name)
        ran = typed("stackbisect images prune", env={"DOCKER_HOST": own_daemon.host})
        assert (ran.code, own.images.list(name)) == (0, [])


def test_prune_removes_what_a_failed_build_left(on_docker, tiny, cell, tmp_path):
    flags, mark = tiny.flags(cell), uuid.uuid4().hex
    environment = built(*flags)
    (tmp_path / "extra.j2").write_text(f"LABEL mark={mark}\nRUN false\n")
    assert stackbisect("images", "build", *flags, "--templates", tmp_path).code == 3
    assert on_docker.client.images.list(filters={"label": f"mark={mark}"})
    images("prune", "--leftovers")
    assert not on_docker.client.images.list(filters={"label": f"mark={mark}"})
    assert exists(on_docker, environment)


def test_one_failing_cell_does_not_stop_the_others(tiny, cell):
    wrong = cell.replace('"own"', '"wrong"') + '\npython = "3.8"'
    ran = stackbisect("images", "build", *tiny.flags(wrong, cell))
    assert ran.code == 2
    assert "wrong: failed: The cell wrong asks for python 3.8" in ran.text
    assert "own: stackbisect:env-" in ran.text


def test_a_revision_that_does_not_build_is_named_with_its_log(tiny, cell):
    ran = stackbisect("images", "build", "broken", *tiny.flags(cell))
    assert (ran.code, "tiny broken does not build" in ran.text) == (1, True)
    log = Path(ran.text.split("See ")[-1].strip().removesuffix("."))
    assert "no such luck" in log.read_text()


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        (["biuld"], 2, "invalid choice"),
        (["push"], 2, "--registry"),
        (["push", "--registry", "127.0.0.1:9/Stacks:1"], 2, "not a repository"),
        (["build", "--runtime", "conda"], 2, "has no images"),
        (["build", "--cell", "nope"], 2, "No cell"),
        (["render", "--base-image", "a b"], 2, "not the name of an image"),
        (["build"], 3, "No Docker daemon answers"),
        (["prune"], 3, "No Docker daemon answers"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, arguments, code, complaint):
    ran = in_process.stackbisect(
        "images", *arguments, env={"DOCKER_HOST": f"unix://{tmp_path}/none"}
    )
    assert (ran.code, complaint in ran.text) == (code, True)
