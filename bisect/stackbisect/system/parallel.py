"""Runs work in several threads, and cancels them all when one raises or the user interrupts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

from stackbisect.system.process import cancel_all

Item = TypeVar("Item")
Result = TypeVar("Result")
# Beside a thread that computes, each system call waits this long. The usual 5 ms would add up.
_SWITCH_SECONDS = 0.0001


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], at_once: int
) -> list[Result]:
    """Returns the result of `work` for each item, in order, from at most `at_once` threads."""
    if at_once == 1 or len(items) == 1:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(at_once)
    try:
        futures = [pool.submit(work, item) for item in items]
        for future in as_completed(futures):
            future.result()
    except BaseException:
        cancel_all()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        cancel_all(False)
    return [future.result() for future in futures]


@contextmanager
def meanwhile(*chores: Callable[[], object]) -> Iterator[None]:
    """Does the chores in other threads while the block runs, and then waits for them.

    A chore only warms a cache. What it raises is dropped, for the cache's user to meet again.
    """
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    pool = ThreadPoolExecutor()
    try:
        for chore in chores:
            pool.submit(chore)
        yield
        pool.shutdown()
    except BaseException:
        cancel_all()
        pool.shutdown()
        cancel_all(False)
        raise
    finally:
        sys.setswitchinterval(interval)
