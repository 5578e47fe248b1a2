import pytest

from stackbisect.errors import UsageError
from stackbisect.record.events import RunStopped, TrialRan
from stackbisect.record.journal import Journal


def test_events_come_back_by_kind_and_a_torn_last_line_is_ignored(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    events = [RunStopped("one\ntwo\u2028three"), RunStopped("four")]
    for event in events:
        journal.append(event)
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write('{"event": "run-stopped", "rea')
    assert journal.read(RunStopped) == events
    assert journal.read(TrialRan) == []


def test_bytes_that_are_not_text_do_not_spoil_it(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.append(RunStopped(b"caf\xe9".decode(errors="surrogateescape")))
    assert journal.read(RunStopped) == [RunStopped("caf?")]


def test_a_damaged_line_is_named(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.append(RunStopped("once"))
    with (tmp_path / "journal.jsonl").open("ab") as file:
        file.write(b'{"event": "run-stopped", "reason": \xff}\n')
    with pytest.raises(UsageError, match=r"Line 2 of .*journal\.jsonl cannot be read"):
        journal.read(RunStopped)


def test_a_journal_that_was_read_is_followed_as_it_grows_or_begins_anew(tmp_path):
    path = tmp_path / "journal.jsonl"
    reader, writer = Journal(path), Journal(path)
    writer.append(RunStopped("one"))
    line = path.read_text().replace("one", "two")
    for part, reasons in ((line[:40], ["one"]), (line[40:], ["one", "two"])):
        with path.open("a") as file:
            file.write(part)
        assert [it.reason for it in reader.read(RunStopped)] == reasons
    path.write_text(line.replace("two", "six") * 2)
    assert reader.read(RunStopped) == [RunStopped("six")] * 2
    writer.start(RunStopped("anew"))
    assert reader.read(RunStopped) == [RunStopped("anew")]
