"""The `bisect` workflow: finds the first bad commit between two revisions.

Start at `run.py`. `ends.py` checks the two ends, `loop.py` drives the search, `trials.py` runs what
it asks for, and `progress.py` prints that. `check.py`, `cases.py` and `shortcuts.py` guard the
answer against a check that changes, a suite of many tests, and cheap builds. `stepping.py`
finds the end that passes, for `--bad`.
"""
