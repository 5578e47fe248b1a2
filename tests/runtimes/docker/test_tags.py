import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.docker.series import split_ends
from stackbisect.runtimes.docker.tags import tags_between

NOISE = ["latest", "main", "sha256-0f3a.sig", "1", "nightly", "buildcache"]
# Each row has a line from old to new, and tags that look as if they were on it.
LINES = [
    ("23.12-py3 24.01-py3 24.02-py3 24.10-py3", "24.02-py3-igpu 24.02-py2 24.02 24.11-py3"),
    ("nightly-20241130 nightly-20241202 nightly-20250101", "nightly-7 weekly-20241201"),
    ("2024-09-30 2024-10-02 2024-11-12", "2024-10-03-debug 20241004"),
    ("2024.9.28 2024.10.1 2024.10.15 2024.11.2", "2024.10 2024.10.3-debug"),
    ("v0.6.2 v0.6.3 v0.6.3.post1 v0.6.4", "v0.6 v0.6.3.post1-rocm"),
    ("v0.4.1-cu124 v0.4.1.post2-cu124 v0.4.2-cu124 v0.4.2.post1-cu124", "v0.4.1.post3-cu121"),
    ("1.2-1 1.2-2 1.3-1 1.3-10 1.4-1", "1.2 1.3-1-debug"),
    ("v1.9.0 v1.10.0 v1.10.2 v2.0.0", "v1.10 v1.11.0-rc1 1.10.1"),
    (
        "2.3.0-cuda12.1-cudnn9-runtime 2.4.0-cuda12.1-cudnn9-runtime "
        "2.10.0-cuda12.1-cudnn9-runtime",
        "2.4.0-cuda12.4-cudnn9-runtime 2.4.1-cuda11.8-cudnn9-runtime 2.4.0-cuda12.1-cudnn9-devel",
    ),
    (
        "2.5.0.dev20240911-cuda12.4 2.6.0.dev20240913-cuda12.4 2.6.0.dev20240915-cuda12.4",
        "2.6.0.dev20240914-cuda12.1",
    ),
    ("20241101-ab12cd3 20241102-1234567 20241104-0ffee00", "20241103-arm64"),
    ("3.10-20241101-9 3.10-20241101-10 3.10-20241102-1", "3.11-20241101-11"),
    ("cuda12.1-torch2.3.0 cuda12.1-torch2.4.0 cuda12.1-torch2.5.1", "cuda12.4-torch2.4.0"),
]


def undated(tag):
    return 0


@pytest.mark.parametrize(("line", "others"), LINES)
@settings(max_examples=3, derandomize=True, deadline=None)
@given(st.randoms())
def test_only_tags_of_the_ends_shape_and_flavour_are_put_in_order(line, others, random):
    line = line.split()
    random.shuffle(tags := [*line, *others.split(), *NOISE])
    assert tags_between(tags, line[0], line[-1], undated) == line
    assert tags_between(tags, None, line[-1], undated) == line
    assert tags_between(tags, line[1], None, undated)[: len(line) - 1] == line[1:]


def test_between_two_flavours_the_line_changes_over_once():
    tags = [
        "2.2-cu118",
        "2.2-cu121",
        "2.3-cu121",
        "2.3-cu124",
        "2.4-cu124",
        "2.5-cu121",
        "2.5-cu126",
    ]
    line = ["2.1-cu121", "2.2-cu121", "2.3-cu121", "2.4-cu124", "2.6-cu124"]
    assert tags_between(tags, line[0], line[-1], undated) == line


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("24.02-py3", "24.01-py3", "swapped"),
        ("24.01-py3", "24.02-py3-igpu", "not of one shape"),
        ("24.01", "latest", "not of one shape"),
        (None, "latest", "no date or version"),
        ("sha-ab12cd3", "sha-0ffee00", "cannot be put in order"),
    ],
)
def test_ends_that_give_no_order_are_refused(old, new, said):
    with pytest.raises(UsageError, match=said):
        tags_between([], old, new, undated)


def test_the_ends_name_one_repository():
    assert split_ends("docker://host:5000/a/b:1", "2") == ("host:5000/a/b", "1", "2")
    assert split_ends("python:3.11", "docker.io/library/python:3.12") == ("python", "3.11", "3.12")
    assert split_ends(None, "a/b:2") == ("a/b", None, "2")
    for ends in [("a/b:1", "a/c:2"), ("host:5000/a", "2"), ("1", "2"), (None, "A b:1"), ("", "")]:
        with pytest.raises(UsageError):
            split_ends(*ends)


def test_images_of_one_day_go_by_their_time_and_no_other_is_asked_for_it():
    day = ["20241112-fe12ab3", "20241112-0c9d8e7", "20241112-a1b2c3d"]
    line = ["20241111-bbbbbbb", *day, "20241113-ccccccc"]
    assert tags_between(line, line[0], line[-1], day.index) == line
    assert tags_between(line, day[0], day[-1], day.index) == day
