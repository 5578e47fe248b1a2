import os
import re
import subprocess

from tests.docs.pages import TUTORIAL, blocks
from tests.support.repositories import IDENTITY
from tests.support.starters import with_the_commands_on_path

END_OF_A_BLOCK = "=== the end of a block ==="


def test_the_walkthrough_runs_as_it_stands_and_prints_what_it_shows(tmp_path, empty_cache):
    script, shown = "", []
    for block in blocks(TUTORIAL, "sh", "text"):
        if block.info == "sh":
            script += f"{block.content}echo '{END_OF_A_BLOCK}'\n"
            shown.append([])
        else:
            shown[-1] += block.content.splitlines()
    env = os.environ | IDENTITY | {"PATH": with_the_commands_on_path()}
    env["DOCKER_HOST"] = f"unix://{tmp_path}/no-daemon"

    ran = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
    )

    print(ran.stdout)
    assert ran.returncode == 0
    for lines, printed in zip(shown, ran.stdout.split(END_OF_A_BLOCK)[:-1], strict=True):
        for line in lines:
            pattern = ".*".join(map(re.escape, line.split("[...]")))
            found = re.search(f"^{pattern}$", printed, re.MULTILINE)
            assert found, line
            printed = printed[found.end() :]
