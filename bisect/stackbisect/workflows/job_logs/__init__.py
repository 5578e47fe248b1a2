"""`compare` of two jobs' logs. Start at `run.py`.

`stream` gives a log in blocks, and `job` reads them through `nccl_info` and `errors`. `differences`
and `first_failure` judge what was read, and `result` reports it.
"""
