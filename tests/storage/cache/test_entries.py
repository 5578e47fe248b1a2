import pytest

from stackbisect.storage.cache.entries import fill_once
from stackbisect.storage.cache.files import finish_removals, work_directory
from stackbisect.system.parallel import in_parallel

pytestmark = pytest.mark.usefixtures("empty_cache")


def test_an_entry_is_filled_once_however_many_ask(tmp_path):
    fills = []
    in_parallel(lambda _: fill_once(tmp_path / "entry", fills.append), range(4), at_once=4)
    assert fills == [tmp_path / "entry"]


def test_what_a_killed_run_left_is_not_used(tmp_path):
    (tmp_path / "entry").mkdir()
    (tmp_path / "entry/half").touch()
    entry = fill_once(tmp_path / "entry", lambda path: (path / "whole").touch())
    assert [file.name for file in entry.iterdir()] == ["whole"]


def test_work_directories_are_private_while_held_and_empty_when_reused():
    with work_directory() as first, work_directory() as second:
        assert first != second
        (first / "left").touch()
    with work_directory() as again:
        assert (again, list(again.iterdir())) == (first, [])


def test_a_removal_in_the_background_frees_the_path_and_leaves_nothing():
    with work_directory(removed_in_background=True) as first:
        (first / "left").touch()
    with work_directory() as again:
        assert (again, list(again.iterdir())) == (first, [])
    finish_removals()
    assert [it for it in first.parent.iterdir() if it.is_dir()] == []
