"""The real regression, in Horovod's own releases, compiled with CUDA and NCCL."""

import pytest

from tests.commands import stackbisect

pytestmark = pytest.mark.e2e

RELEASES = ["--source", "releases"]


def labels(ran):
    return [culprit["label"] for culprit in ran.result["culprits"]]


def assert_blames_the_device_link(ran):
    assert (ran.code, labels(ran)) == (0, ["v0.24.0"])
    symptom = ran.result["symptom"]
    assert symptom["verdict"] == "at-risk"
    assert all(word in ran.text for word in ("scale_buffer_k", "V100", "relocatable only"))
    assert "v0.24.0 is the culprit" in (ran.out / "index.html").read_text()


def test_the_headline_command_blames_0_24_0_and_a_repeat_builds_nothing(tmp_path):
    command = ["bisect", "v0.23.0", "v0.24.1", *RELEASES, "--runtime", "conda"]
    assert_blames_the_device_link(stackbisect(*command, out=tmp_path / "first"))
    again = stackbisect(*command, out=tmp_path / "again")
    assert (labels(again), again.result["builds"]) == (["v0.24.0"], 0)


def test_the_fix_is_0_24_2(tmp_path):
    flags = ["--find", "fix", *RELEASES, "--runtime", "conda"]
    ran = stackbisect("bisect", "v0.24.1", "v0.28.1", *flags, out=tmp_path / "out")
    assert (ran.code, labels(ran)) == (0, ["v0.24.2"])


def test_the_headline_command_in_docker(on_docker, tmp_path):
    flags = [*RELEASES, "--runtime", "docker"]
    ran = stackbisect("bisect", "v0.23.0", "v0.24.1", *flags, out=tmp_path / "out")
    assert_blames_the_device_link(ran)
    assert ran.result["runtime"] == "docker"
