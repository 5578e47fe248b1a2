"""What other users of the machine can see of a call to uv."""

from unittest.mock import Mock

from stackbisect.runtimes.packages import installers
from stackbisect.runtimes.packages.indexes import Indexes


def test_the_password_of_a_page_of_links_stays_off_the_command_line(
    tmp_path, empty_cache, monkeypatch
):
    monkeypatch.setattr(installers, "run", run := Mock())
    indexes = Indexes((), ("https://me:hunter2@wheels.example/a,b", "file:///wheels"))
    installers.uv_pip(["install", *indexes.flags, "thing"], tmp_path / "log", indexes.variables)
    command = run.call_args.args[0]
    assert command.argv[-3:] == ["install", "--no-index", "thing"]
    assert command.env["UV_FIND_LINKS"] == "https://me:hunter2@wheels.example/a%2Cb,file:///wheels"
