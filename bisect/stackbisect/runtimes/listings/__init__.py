"""Reads what a user has of an environment: a file that lists its packages, or the environment.

Start at formats.py, which tells the kind and gives a `Listing`. saved.py reads the text as people
save and paste it, each format has a module, and differences.py compares two listings.
"""
