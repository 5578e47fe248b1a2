"""A `--script` is one process only where nothing could start its ranks."""

from argparse import Namespace
from pathlib import Path

import pytest

from stackbisect.suite import main as suite
from stackbisect.suite.facts import Build, Facts
from stackbisect.suite.outcome import Outcome
from stackbisect.suite.plan import Context
from stackbisect.suite.settings import Settings
from tests.support.in_process import stackbisect
from tests.support.overlays import write
from tests.support.venvs import user_venv


@pytest.mark.parametrize(
    ("facts", "is_alone"),
    [
        (Facts(), True),
        (Facts(frameworks={"torch": Build()}), False),
        (Facts(broken={"torch": Outcome("crash", "it cannot be imported")}), False),
    ],
)
def test_a_script_has_its_ranks_wherever_a_library_could_use_them(facts, is_alone, monkeypatch):
    monkeypatch.setattr(
        suite, "run_users_program", lambda _, context, config=None: (context, config)
    )
    context = Context(facts, {}, Settings(), "cpu", 2, Path(), (), False)
    args = Namespace(steps=None, alone=True, program=["repro.py"])
    context, config = suite._program_document(args, context)
    assert (context.ranks, bool(config)) == (1 if is_alone else 2, is_alone)


@pytest.mark.e2e
def test_a_script_whose_helper_needs_two_ranks_does_not_pass_as_one_process(tmp_path, monkeypatch):
    helper = "import os\nassert os.environ.get('WORLD_SIZE', '1') == '1', 'the sum is wrong'"
    write(tmp_path, {"helper.py": helper, "repro.py": "import helper"})
    monkeypatch.setenv("PATH", str(user_venv(tmp_path / "venv").parent), prepend=":")
    ran = stackbisect("probe", "--script", tmp_path / "repro.py", out=tmp_path / "out")
    assert ran.code != 0 and "the sum is wrong" in ran.text
