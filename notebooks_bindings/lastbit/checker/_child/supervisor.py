"""Starts a worker whenever the checker asks, and kills it when the checker says so or is gone."""

import contextlib
import os
import resource
import signal
import socket
import sys
from typing import NoReturn

from . import worker

# A request to start a worker is one of these bytes, with the worker's channel and output.
FORK = b"f"
FORK_WITH_TORCH = b"t"
"""The supervisor imports torch first, so that no later worker spends seconds on it."""
EXEC = b"e"
"""A new interpreter: on macOS, a fork cannot use the system's frameworks."""
STOP = b"s"
"""Follows each of those. The answer is the worker's exit code, as one signed integer."""
CODE_BYTES = 2


def command(module: str, descriptor: int) -> list[str]:
    """Runs `main(descriptor)` of one of this package's modules, on this process's `sys.path`."""
    path = [str(entry) for entry in sys.path]
    program = (
        f"import sys; sys.path[:] = {path!a}; "
        f"from {__package__}.{module} import main; main({descriptor})"
    )
    return [sys.executable, "-u", "-c", program]  # -u unbuffers C's printf too


def main(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a check may see dozens of crashes
    with socket.socket(fileno=descriptor) as checker, contextlib.suppress(ConnectionError):
        checker.set_inheritable(False)
        while True:
            how, descriptors, _, _ = socket.recv_fds(checker, 1, 2)
            if not how:
                os._exit(0)  # there is nothing to clean up, and torch is slow to unload
            if how == FORK_WITH_TORCH:
                import torch  # noqa: F401
            if (pid := os.fork()) == 0:
                checker.close()
                _become_worker(how, *descriptors)
            try:
                for own_copy in descriptors:
                    os.close(own_copy)
                checker.recv(1)  # STOP, or the end of the file
            finally:
                code = _kill(pid)
            checker.sendall(code.to_bytes(CODE_BYTES, "big", signed=True))


def _become_worker(how: bytes, channel: int, output: int) -> NoReturn:
    os.setpgid(0, 0)  # whatever the kernel starts joins this group, and is killed with it
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    if how == EXEC:
        os.set_inheritable(channel, True)
        os.execv(sys.executable, command("worker", channel))
    worker.main(channel)
    sys.exit()


def _kill(pid: int) -> int:
    """Returns the exit code, which is the worker's own if it had ended already."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
