"""Kubernetes as a `Cluster`: each launch is an Indexed Job, whose pods wait for shells.

Start at `cluster.py`. `template.py` reads the user's file, `manifest.py` makes a Job of it, and
`status.py` says what a Job's state means. `role.yaml` has every right that they need.
"""
