"""Runs a kernel in a child process, so that the check outlives it.

Three processes take part. The checker (`parent.py`) sends trials to a worker (`worker.py`), which
holds the kernel. A supervisor (`supervisor.py`) starts and kills workers. It runs none of the
user's code, so it always notices when the checker is gone, even while a worker hangs in C.
"""
