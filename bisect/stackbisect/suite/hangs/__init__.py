"""Finds the collective at which the ranks of a hung job part.

`flight_recorder` and `watchdog` read where each rank stands, from a living rank and from torch's
lines in a log. `parting` judges what they read.
"""
