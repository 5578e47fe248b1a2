"""The search algorithms: trials go in, and the next trials or a conclusion come out.

Start at `engine.py`. `failure/` bisects a failure, `metric/` bisects a measured value, and
`shrink/` narrows a diff. `fleet/` finds bad nodes.
`stepping.py` finds an end that passes, where none is known. Nothing here
uses git, the clock or I/O.
"""
