"""What ssh and Kubernetes share: running a trial on nodes that see none of this machine's files.

`cluster.py` has the interface that each of them implements.
"""
