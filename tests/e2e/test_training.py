"""Real silent training errors, found from plain training scripts with no assertion."""

import shutil

import pytest

from tests.support.commands import stackbisect
from tests.support.manual import typed
from tests.support.repositories import NO_FORGE
from tests.support.venvs import user_venv
from tests.training.recordings import ON_CPUS, SCRIPTS

pytestmark = pytest.mark.e2e


def versions(ran):
    return [it["version"] for it in ran.result["culprits"]]


def test_deepspeeds_quartered_gradients_are_traced_to_their_lines(tmp_path):
    shutil.copy(SCRIPTS / "zero2.py", tmp_path / "train.py")
    ran = typed(
        "stackbisect bisect --axis deepspeed 0.17.0 0.18.2 --train train.py --ranks 2",
        "--explain-time=3000",
        cwd=tmp_path,
        env=ON_CPUS,
        first=user_venv(tmp_path / "venv", "deepspeed==0.18.2").parent,
    )
    assert (ran.code, versions(ran)) == (0, ["0.17.6"])
    summary = ran.result["symptom"]["summary"]
    assert summary.startswith("from step 1, every gradient and update is 0.25x that of deepspeed")
    assert summary.endswith("(1 / 4 accumulation steps)")
    assert {it["path"] for it in ran.result["lines"]} == {"deepspeed/runtime/zero/stage_1_and_2.py"}


def test_the_release_of_transformers_that_was_mended_is_not_blamed(tmp_path):
    python = user_venv(tmp_path / "venv", "transformers==4.46.3", "accelerate==1.1.1")
    flags = ["--axis", "transformers", "4.46.3", "4.48.0", "--train", SCRIPTS / "llama.py"]
    flags += ["--python", python, "--repro-rate", "1", "--explain-time", "3000"]
    ran = stackbisect("bisect", *flags, out=tmp_path / "out", cwd=tmp_path, env=ON_CPUS | NO_FORGE)
    assert (ran.code, versions(ran)) == (0, ["4.48.0"])
    assert "4 accumulation steps" in ran.result["symptom"]["summary"]
    assert {it["path"] for it in ran.result["lines"]} == {"transformers/trainer.py"}
