"""What ssh and Kubernetes share: running a trial on nodes that see none of this machine's files.

`cluster.py` has the interface that each of them implements, and `executor.py` runs launches over
it. `environment.py` has a task's files staged and `tasks.py` follows it, while `agent/` runs it.
"""
