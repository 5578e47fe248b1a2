"""Preparing a cell's environment, and running commands in it."""
