import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.packages.catalog import Release, parse_releases
from stackbisect.workflows.environment.release_range import between

FILES = [
    ("my_tool-1.10.0-py3-none-any.whl", "2021-03-02T00:00:00Z", False),
    ("my-tool-1.10.0.tar.gz", "2021-03-01T00:00:00Z", True),
    ("my_tool-1.9.0+cu113-cp38-cp38-linux_x86_64.whl", None, False),
    ("my-tool-2.0rc1.tar.gz", None, False),
    ("my-tool-1.9.1.zip", None, True),
    ("my_tool-0.1.win32.exe", None, False),
]
EXPECTED = [
    Release("1.9.0+cu113"),
    Release("1.9.1", final=False, yanked=True),
    Release("1.10.0", datetime(2021, 3, 1, tzinfo=UTC)),
    Release("2.0rc1", final=False),
]
KNOWN = [
    *map(Release, ["1.8.1", "1.9.0", "1.9.0+cu113", "1.9.1"]),
    Release("1.10.0rc1", final=False),
    *map(Release, ["1.10.0", "1.10.0+cu113", "1.11.1", "1.11.2"]),
]


def test_json_and_html_pages_give_the_same_releases():
    files = [{"filename": name, "upload-time": time, "yanked": gone} for name, time, gone in FILES]
    assert parse_releases(json.dumps({"files": files})) == EXPECTED
    links = [
        f'<a data-requires-python="&gt;=3" href="../{name.replace("+", "%2B")}#sha256=0"'
        + f' data-upload-time="{time}"' * bool(time)
        + ' data-yanked=""' * gone
        + ">x</a>"
        for name, time, gone in FILES
    ]
    assert parse_releases("".join(links)) == EXPECTED


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(), st.none() | st.text() | st.integers())
def test_a_file_that_makes_no_sense_spoils_no_other(name, time):
    files = [{"filename": name, "upload-time": time}, {"filename": "a-1.0.tar.gz"}]
    assert "1.0" in [it.version for it in parse_releases(json.dumps({"files": files}))]


@pytest.mark.parametrize(
    ("old", "new", "searched"),
    [
        ("v1.8.1", "1.10", ["1.8.1", "1.9.0", "1.9.1", "1.10.0"]),
        ("1.9.1", "1.10.0rc1", ["1.9.1", "1.10.0rc1"]),
        ("1.9.0+cu113", "1.10.0+cu113", ["1.9.0+cu113", "1.10.0+cu113"]),
        ("1.11", "1.9.1", ["1.11.2", "1.11.1", "1.10.0", "1.9.1"]),
    ],
)
def test_the_releases_between_two_ends(old, new, searched):
    assert [it.version for it in between(KNOWN, "it", old, new, either_way=True)] == searched


def test_one_release_is_no_range():
    with pytest.raises(UsageError, match="same release"):
        between(KNOWN, "it", "1.9", "1.9.0")
