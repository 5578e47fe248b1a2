import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stackbisect.executors.ssh.hosts import SshHost, read_hosts
from stackbisect.model.errors import UsageError


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ("a,b, c,a", "a b c"),
        ("gpu[08-11]", "gpu08 gpu09 gpu10 gpu11"),
        ("gpu[1-3,7]-ib,login", "gpu1-ib gpu2-ib gpu3-ib gpu7-ib login"),
        ("r[1-2]n[9-10]", "r1n9 r1n10 r2n9 r2n10"),
        ("10.0.0.[1-2],fd00::1", "10.0.0.1 10.0.0.2 fd00::1"),
        ("ssh://a:2201,ssh://me@a:2202,ssh://[fd00::1]:22", "a:2201 a:2202 [fd00::1]:22"),
        ("gpu[1-3],^gpu2", "gpu1 gpu3"),
    ],
)
def test_a_list_names_each_host_once(value, names):
    assert [it.name for it in read_hosts(value)] == names.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_host_file_is_read_as_its_launcher_wrote_it(tmp_path, encoding):
    lines = [
        "worker-[1-2] slots=8  # DeepSpeed",
        "# Open MPI",
        "",
        "a slots = 2 max_slots=4",
        "a slots=2",
        "me@corp@b max-slots=3 port=2222",
        "off slots=0",
        "c:4 binding=core ifhn=c-ib user=you",
        "d",
        "d",
    ]
    (tmp_path / "hosts").write_bytes("\r\n".join(lines).encode(encoding))
    assert read_hosts(f"@{tmp_path}/hosts") == [
        SshHost("worker-1", slots=8),
        SshHost("worker-2", slots=8),
        SshHost("a", slots=4),
        SshHost("b", "me@corp", 2222, 3),
        SshHost("c", "you", slots=4),
        SshHost("d"),
    ]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("-v", "is not the name of a host"),
        ("me@-v", "is not the name of a host"),
        ("a user=-v", "is not the name of a user"),
        ("a;b", "is not the name of a host"),
        ("gpu[1-", "is not the name of a host"),
        ("gpu[4-1]", "rising ranges"),
        ("gpu[1-999999999]", "over 100,000 hosts"),
        ("a slots=many", "slots must be a number"),
        ("a slot=1", "slot= is not one of"),
        ("a 8", "write slots=8"),
        ("a slots=8 max_slots=4", "more slots than its max_slots"),
        ("a:2222", "write ssh://a:2222"),
        ("slots=2", "follows no host"),
        ("you@good", "for both me and you"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, says):
    (tmp_path / "hosts").write_text(f"me@good\n{line}\n")
    with pytest.raises(UsageError, match=f"hosts, line 2: .*{says}"):
        read_hosts(f"@{tmp_path}/hosts")


@pytest.mark.parametrize(
    ("value", "says"), [(",", "names no host"), ("@/no/file", "cannot be read")]
)
def test_no_hosts_is_an_error(value, says):
    with pytest.raises(UsageError, match=says):
        read_hosts(value)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"a-@:[],1=^ $;%/", "ssh://", "slots", "user"]), max_size=9))
def test_any_text_gives_plain_names_or_a_usage_error(parts):
    try:
        hosts = read_hosts("".join(["x,", *parts]))
    except UsageError:
        return
    for word in (word for it in hosts for word in (it.host, it.user) if word):
        assert not word.startswith("-")
        assert not set(word) & set("[], $;%/=")
