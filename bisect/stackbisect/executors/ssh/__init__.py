"""Hosts that are reached with the system's ssh. Start with `cluster.py`."""
