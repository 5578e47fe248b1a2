"""A real Kubernetes, private to the tests. Only its GPUs are fake.

Start at `cluster.py`, which has the fixtures. `boot.sh` starts the daemons in namespaces of their
own, with the files of `settings.py`. `relay.py` is the one way in.
"""
