"""Turning a revision into something a probe can run."""
