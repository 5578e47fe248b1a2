"""The part of a task on each node but the first: it runs what the lead asks for."""

from __future__ import annotations

import json
import os
import queue
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from .link import SECONDS_TO_GREET, Link, in_background
from .mirror import Mirror
from .node import start
from .ranks import run_ranks, with_place
from .spec import LostError, Spec

_ROUNDS = 3
_WITH_PATHS = ("/plan.json", "/sitecustomize.py")


def run(directory: Path, spec: Spec, env: dict[str, str], output: int) -> dict[str, Any]:
    """Serves the lead until it has finished."""
    link = _connect(spec)

    def send(payload: bytes, **message: Any) -> None:
        is_text = "output" in message or message["file"].endswith((".events", ".stack"))
        link.send(spec.for_lead(payload) if is_text else payload, **message)

    mirror = Mirror(spec.scratch, send)
    orders: queue.Queue[Any] = queue.Queue()
    in_background(_listen, spec, link, mirror, orders)
    while True:
        order = orders.get()
        if isinstance(order, Exception):
            raise order
        if "finish" in order:
            link.send(finished=True)
            link.close()
            return {}
        if "master" in order:
            own = with_place(spec, env, order["master"], link.own_address)
            command = start(spec.argv, spec.cwd, own, output)
            in_background(lambda it: link.send(status=it.wait()), command)
        elif "launch" in order:
            pipe, write_end = os.pipe()
            passing_on = in_background(_pass_on, pipe, send)
            status = run_ranks(
                spec,
                env,
                order["launch"],
                link.own_address,
                write_end,
                mirror,
                lambda has_ranks: has_ranks and orders.empty(),
            )
            os.close(write_end)
            passing_on.join(1)
            link.send(status=status)


def _connect(spec: Spec) -> Link:
    """Returns a link to the lead, by the first of its addresses that answers with the key."""
    lead, errors = spec.nodes[0], {}
    for address in spec.addresses * _ROUNDS:
        try:
            connection = socket.create_connection((address, spec.port), SECONDS_TO_GREET)
            link = Link(connection, spec, lead)
            link.send(index=spec.index)
            link.receive()
        except OSError as error:
            errors[address] = f"{address}: {error.strerror or error}"
        else:
            link.keep_alive()
            return link
    why = f"cannot reach {lead} on port {spec.port} ({'; '.join(errors.values())})"
    raise LostError(why, spec.nodes[spec.index], lead)


def _listen(spec: Spec, link: Link, mirror: Mirror, orders: queue.Queue[Any]) -> None:
    try:
        for message, payload in link.messages():
            if "file" in message:
                has_paths = message["file"].endswith(_WITH_PATHS)
                mirror.accept(message, spec.from_lead(payload) if has_paths else payload)
            elif message:
                orders.put(json.loads(spec.from_lead(json.dumps(message).encode())))
    except (LostError, OSError) as error:
        orders.put(error)


def _pass_on(pipe: int, send: Callable[..., None]) -> None:
    with suppress(OSError), os.fdopen(pipe, "rb", 0) as stream:
        for chunk in iter(lambda: stream.read(1 << 16), b""):
            send(chunk, output=True)
