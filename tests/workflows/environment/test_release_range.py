"""Which releases two ends name, and which lie between them."""

from types import SimpleNamespace

import pytest

from stackbisect.model.errors import UsageError
from stackbisect.runtimes.packages.catalog import releases_among
from stackbisect.sources.package.recorded import commit_in
from stackbisect.workflows.environment.release_range import between, with_nightlies_named

DAYS = ["2.5.0.dev20240910", "2.5.0.dev20240912", "2.6.0.dev20240913", "2.6.0.dev20240916"]
CPU, CUDA = ([f"{it}+{build}" for it in DAYS] for build in ("cpu", "cu124"))
FINALS = ["2.3.0+cpu", "2.4.0+cpu", "2.5.0+cpu", "2.5.1+cpu", "2.6.0+cpu"]
OTHER_BRANCH, YANKED = "2.5.1.dev20240914+cpu", "2.6.0.dev20240915+cpu"
KNOWN = releases_among(
    (f"torch-{it}-py3-none-any.whl", None, it == YANKED)
    for it in [*CPU, *CUDA, *FINALS, OTHER_BRANCH, YANKED, "2.5.0rc1+cpu"]
)


def line(old, new, build="", known=KNOWN):
    ends = with_nightlies_named(known, "torch", old, new, build, SimpleNamespace(say=print))
    return [it.version for it in between(known, "torch", *ends)]


@pytest.mark.parametrize(
    ("old", "new", "build", "searched"),
    [
        (CPU[0], CPU[-1], "cu124", CPU),
        ("20240910", "2024-09-16", "cu124", CUDA),
        ("dev20240910", "20240916+cpu", "cu124", CPU),
        (f"torch=={DAYS[1]}", DAYS[2], "cpu", CPU[1:3]),
        ("20240911", "20240914", "cu124", CUDA),
        ("20240913", "20250101", "cu124", CUDA[2:]),
        ("2.3.0+cpu", CPU[1], "", [*FINALS[:2], *CPU[:2]]),
        (CPU[2], "2.6.0+cpu", "", [*CPU[2:], FINALS[-1]]),
        (None, CPU[-1], "", [*FINALS[:2], *CPU]),
        (CUDA[1], None, "", CUDA[1:]),
        (None, "2.5.1+cpu", "", FINALS[:4]),
    ],
)
def test_nightlies_of_one_build_go_by_date(old, new, build, searched):
    assert line(old, new, build) == searched


def test_a_commit_in_the_label_is_no_build():
    versions = ["1.0.dev20240101+g1a2b3c4", "1.0.dev20240102+gffe0123", "1.0.dev20240103+g00aa11b"]
    known = releases_among((f"torch-{it}.tar.gz", None, False) for it in versions)
    assert line("20240101", "20240103", known=known) == versions
    unordered = ["3.1.0+5fe38ffd73", "3.1.0+a1b2c3d4e5", "3.1.0+cf34004b8a"]
    known = releases_among((f"torch-{it}.tar.gz", None, False) for it in unordered)
    assert line(*unordered[::2], known=known) == unordered[::2]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("20240910", "20240916", r"several builds: cpu, cu124.*20240910\+cpu"),
        (CPU[0], CUDA[-1], "different builds"),
        ("20240801+cpu", "20240916", r"as old as 2024-08-01.*oldest is 2.5.0.dev20240910\+cpu"),
        ("2.5.0.dev20240911+cpu", "20240916", "nearest: 2.5.0.dev20240910.* and 2.5.0.dev20240912"),
        ("20240910+rocm6.2", "20240916", r"has \+rocm6.2 nightlies.*PIP_EXTRA_INDEX_URL"),
        ("20240916+cpu", "20240910", "swapped"),
        (None, CUDA[0], "no earlier release"),
    ],
)
def test_ends_that_cannot_be_had_are_refused_with_a_remedy(old, new, said):
    with pytest.raises(UsageError, match=said):
        line(old, new)


@pytest.mark.parametrize(
    ("text", "commit"),
    [
        ("cuda: Optional[str] = '12.4'\ngit_version = '1a2b3c4d'\n", "1a2b3c4d"),
        ('git_revision = "1a2b3c4d"', "1a2b3c4d"),
        ("commit_id: COMMIT_ID\n__commit_id__ = commit_id = 'g1a2b3c4d'", "1a2b3c4d"),
        ("_git_hash: str | None = '1a2b3c4d'", "1a2b3c4d"),
        (' "full-revisionid": "1a2b3c4d",', "1a2b3c4d"),
        ("git_version = 'Unknown'\nversion = '20240910'", None),
    ],
)
def test_the_commit_is_read_from_a_version_file(text, commit):
    assert commit_in(["", text]) == commit
