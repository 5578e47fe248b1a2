"""Chores run beside a block, and end with it."""

import threading

import pytest

from stackbisect.system.parallel import meanwhile
from stackbisect.system.process import pause, raise_if_cancelled


def test_a_block_waits_for_its_chores_and_ignores_their_errors():
    inside, done = threading.Event(), []
    with meanwhile(lambda: 1 / 0, lambda: done.append(inside.wait(60))):
        inside.set()
    assert done == [True]


def test_an_error_in_the_block_cancels_its_chores_and_nothing_later():
    cancelled = []

    def chore():
        try:
            pause(60)
        except KeyboardInterrupt:
            cancelled.append(True)

    with pytest.raises(LookupError), meanwhile(chore):
        raise LookupError
    assert cancelled
    raise_if_cancelled()
