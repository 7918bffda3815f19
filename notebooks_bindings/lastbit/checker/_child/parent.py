"""The checker's side of a child process."""

import codecs
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from lastbit._base.foreign import Foreign
from lastbit.checker._kernel import MAX_ERROR_LENGTH, Description, Handling, Host, Reply
from lastbit.checker._op import Op
from lastbit.checker._trial import Trial

from . import supervisor
from .worker import Load, Prepare, Prepared

DEFAULT_TIMEOUT = 120.0
CAN_FORK = sys.platform == "linux"
MAX_HANGS = 12
MAX_RESTART_SECONDS = 300.0
"""Past either of these in all, the remaining cases are not run."""

_LOAD_SECONDS = 600.0
_EXIT_SECONDS = 2.0
# A kernel that has hung has failed. From then on a call gets this multiple of the longest one that
# returned, or the least number of seconds.
_PATIENCE = 20
_LEAST_SECONDS = 5.0


class _LostError(Exception):
    """The worker gave no answer, and is gone."""

    def __init__(self, problem: str, how: str) -> None:
        super().__init__(how)
        self.problem = problem


class _Output(threading.Thread):
    """Copies what a worker prints to stderr, and keeps the end of it."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(daemon=True)
        self.end = ""
        self._descriptor = descriptor
        self.start()

    def run(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with open(self._descriptor, "rb", buffering=0) as pipe:
            while chunk := pipe.read(2**16):
                text = decoder.decode(chunk)
                self.end = (self.end + text)[-MAX_ERROR_LENGTH:]
                with contextlib.suppress(AttributeError, OSError, ValueError):  # None, or closed
                    sys.stderr.write(text)


class _Worker:
    def __init__(self, control: socket.socket, how: bytes) -> None:
        self._control = control
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout the user's program has set
        theirs.setblocking(True)
        reading, writing = os.pipe()
        self._channel = Connection(ours.detach())
        self._output = _Output(reading)
        with theirs, open(writing, "wb"):
            socket.send_fds(control, [how], [theirs.fileno(), writing])

    def ask(self, request: Load | Prepare | Trial, seconds: float) -> Foreign:
        """The answer, whose type follows from the request's."""
        self._output.end = ""
        try:
            self._channel.send(request)
            if self._channel.poll(seconds):
                return self._channel.recv()
        except (EOFError, OSError):
            code = self.stop()
            problem, how = "exits", f"it ended the process with status {code}"
            if code < 0:
                problem, how = "crashes", f"it died of signal {-code} ({signal.strsignal(-code)})"
        else:
            self.stop()
            problem, how = "hangs", f"it did not return in {seconds:.3g} s"
        last_words = [f"after printing {x!r}" for x in self._output.end.strip().splitlines()[-1:]]
        raise _LostError(problem, ", ".join([how, *last_words]))

    def stop(self) -> int:
        """Kills the worker and whatever it started, and returns its exit code."""
        self._control.sendall(supervisor.STOP)
        code = self._control.recv(supervisor.CODE_BYTES, socket.MSG_WAITALL)
        self.release(_EXIT_SECONDS)
        if not code:
            raise ChildProcessError("the process that supervises the kernel has ended")
        return int.from_bytes(code, "big", signed=True)

    def release(self, seconds: float) -> None:
        """Lets the worker end by itself, and waits so long for the last of its output."""
        self._channel.close()
        self._output.join(seconds)


class Child:
    """Stands for the host that `loader`, which must be picklable, makes in a child process."""

    def __init__(self, loader: Callable[[], Host]) -> None:
        self._load = Load(loader)
        self._start = supervisor.FORK if CAN_FORK else supervisor.EXEC
        self._worker: _Worker | None = None
        self._hangs = 0
        self._longest_call = self._restart_seconds = 0.0

    def __enter__(self) -> "Child":
        self._control, theirs = socket.socketpair()
        self._control.setblocking(True)
        theirs.setblocking(True)
        with theirs:
            # In a session of its own, it survives the signal that ends the checker's.
            self._supervisor = subprocess.Popen(
                supervisor.command("supervisor", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            self.description: Description = self._set_up(self._load)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if self._worker:
                self._worker.release(0 if failure else _EXIT_SECONDS)
        finally:
            self._control.close()
            self._supervisor.wait()

    def prepare(self, op: Op, handling: Handling) -> str | None:
        self._timeout = handling.timeout or DEFAULT_TIMEOUT
        self._prepare = Prepare(op, handling)
        prepared: Prepared = self._set_up(self._prepare)
        if prepared.uses_torch and CAN_FORK:
            self._start = supervisor.FORK_WITH_TORCH
        return prepared.device

    def call(self, trial: Trial) -> Reply:
        if self._worker is None and (reason := self._restart()):
            return Reply({}, "not run", reason)
        assert self._worker is not None
        seconds = self._timeout
        if self._hangs:
            seconds = min(seconds, max(_PATIENCE * self._longest_call, _LEAST_SECONDS))
        started = time.monotonic()
        try:
            reply: Reply = self._worker.ask(trial, seconds)
        except _LostError as lost:
            self._worker = None
            self._hangs += lost.problem == "hangs"
            return Reply({}, lost.problem, str(lost))
        self._longest_call = max(self._longest_call, time.monotonic() - started)
        if reply.problem == "device fault":
            self._worker.stop()
            self._worker = None
        return reply

    def _set_up(self, request: Load | Prepare) -> Foreign:
        self._worker = self._worker or _Worker(self._control, self._start)
        try:
            answer = self._worker.ask(request, _LOAD_SECONDS)
        except _LostError as lost:
            self._worker = None
            raise ImportError(f"kernel: got one that does not load: {lost}") from None
        if isinstance(answer, Exception):
            self._worker.stop()
            self._worker = None
            raise answer
        return answer

    def _restart(self) -> str:
        """Returns the reason if it does not."""
        if self._hangs >= MAX_HANGS:
            return f"the kernel had hung {self._hangs} times"
        if self._restart_seconds > MAX_RESTART_SECONDS:
            return "the kernel could not be restarted in time"
        started = time.monotonic()
        try:
            self._set_up(self._load)
            self._set_up(self._prepare)
        except (ImportError, TypeError, ValueError) as error:
            self._restart_seconds = float("inf")
            return f"the kernel could not be restarted ({error})"
        self._restart_seconds += time.monotonic() - started
        return ""
