"""The agent: stackbisect's process on each node of a job, for the length of one task.

It is sent through the node's shell and never installed, so it needs only the standard library of
Python 3.7. Start with `session.py`, which talks to stackbisect. `guard.py` is detached from that
connection, and `lead.py` and `follower.py` run the task under it.
"""
