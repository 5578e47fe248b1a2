"""What a repository tells of its commits' files and tags."""

from stackbisect.sources.repository import Repository, is_build_file
from tests.support.repositories import Repo


def test_whole_words_are_found_in_text_files_of_any_name(tmp_path):
    repo = Repo(tmp_path)
    repo.git("config", "grep.lineNumber", "true")
    files = {"a:b\nc.cu": "scale(x); -shift", "d.h": "scale", "e.h": "rescale", "f.o": "\0 scale"}
    commit, mirror = repo.commit(files), Repository(tmp_path)
    assert mirror.files_containing(commit, ["scale", "-shift", "absent"]) == {
        "scale": {"a:b\nc.cu", "d.h"},
        "-shift": {"a:b\nc.cu"},
    }
    assert mirror.files_containing(commit, ["scale"], "*.h") == {"scale": {"d.h"}}
    assert mirror.files_containing(commit, []) == {}


def test_build_files_are_known_by_their_paths():
    built_by = ["ops/CMakeLists.txt", "makefiles/common.mk", "setup.py", "a/BUILD.bazel"]
    assert list(filter(is_build_file, [*built_by, "notes.txt", "my_setup.py"])) == built_by
