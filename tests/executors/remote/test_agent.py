"""The parts of the agent that need no node: the mirror, and the signed link."""

import socket

import pytest

from stackbisect.executors.remote.agent.link import Link
from stackbisect.executors.remote.agent.mirror import Mirror
from stackbisect.executors.remote.agent.spec import Spec


def test_a_signal_arrives_after_what_was_written_before_it(tmp_path):
    (own := tmp_path / "a/launch").mkdir(parents=True)
    other, arrived = Mirror(str(tmp_path / "b"), pytest.fail), []

    def send(payload, **message):
        other.accept(message, payload)
        arrived.append(message["file"])

    mirror, large = Mirror(str(own.parent), send), bytes(range(256)) * 5000
    (own / "0.events").write_text("one\n")
    mirror.push(["launch"])
    (own / "dump.bin").write_bytes(large)
    (own / "a.done").touch()
    (own / "0.events").write_text("one\ntwo\n")
    (own / "half.partial").write_text("not yet")
    assert mirror.push(["launch"])
    assert set(arrived[-2:]) == {"launch/0.events", "launch/a.done"}
    copies = {it.name: it.read_bytes() for it in (tmp_path / "b/launch").iterdir()}
    assert copies == {"0.events": b"one\ntwo\n", "a.done": b"", "dump.bin": large}
    assert not mirror.push(["launch"])
    assert not other.push(["launch"])  # Nothing is sent back.


@pytest.mark.parametrize("key", ["the task's", "another"])
def test_only_a_node_with_the_tasks_key_is_heard(key):
    def spec(index, key):
        return Spec([], "/", 1, 1, ["a", "b"], index, key=key)

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as near,
        server.accept()[0] as far,
    ):
        Link(near, spec(1, key)).send(b"bytes", index=1)
        lead = Link(far, spec(0, "the task's"))
        if key == "another":
            with pytest.raises(ConnectionError, match="not signed"):
                lead.receive()
        else:
            assert lead.receive() == ({"index": 1}, b"bytes")
