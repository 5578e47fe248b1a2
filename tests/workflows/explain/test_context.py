from stackbisect.sources.changes import changes_with, read_diff
from stackbisect.sources.repository import Repository
from stackbisect.workflows.explain.diff import list_lines
from tests.support.repositories import Repo


def test_each_line_has_three_of_context_and_none_is_shown_twice(tmp_path):
    repo, mirror = Repo(tmp_path), Repository(tmp_path)
    old = repo.commit({"file": "\n".join("abcdefghijklmnop")})
    files = read_diff(mirror, old, repo.commit({"file": "\n".join("aBcDefghijklnop")}))
    lines = list_lines(changes_with(files, files[0].edits), mirror)

    rows = ["".join(row).strip() for row in lines.as_diff(with_context=True)]

    assert " ".join(rows) == "@file:2 a -b +B c @file:4 -d +D e f g @file:13 j k l -m n o p"
    assert len([*lines.as_diff()]) == 8
