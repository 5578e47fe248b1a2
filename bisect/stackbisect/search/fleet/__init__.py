"""Finds the bad nodes and links of a fleet.

Start at `search.py`. `rounds.py` tries nodes alone and in pairs, with `suspects.py` to weigh what
was seen and `baseline.py` to say what is slow. `scale.py` halves a job that fails only at scale.
`outliers.py` ranks nodes that cannot be tried again.
"""
