"""Keeps results and files safe from the state of the process around lastbit."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import ParamSpec, TextIO, TypeVar, cast

import numpy as np

from lastbit import _core

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_default_environment(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For arithmetic in Python or NumPy: it rounds to nearest, keeps subnormals, and neither warns
    nor raises on an overflow or underflow, whatever the host has set."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with _core.DefaultFloatEnvironment(), np.errstate(all="ignore"):
            return function(*args, **keywords)

    return guarded


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """A signal that would end the process at once first runs the block's `finally` clauses."""
    names = ("SIGTERM", "SIGHUP", "SIGQUIT")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    in_main = threading.current_thread() is threading.main_thread()
    caught = [n for n in numbers if in_main and signal.getsignal(n) is signal.SIG_DFL]
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # another must not cut the clean-up short
            raise KeyboardInterrupt

    try:
        for number in caught:
            signal.signal(number, stop)
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


class _Lenient:
    """A text stream that drops what nobody reads any more, and escapes what it cannot encode."""

    def __init__(self, stream: TextIO, ignored: type[OSError]) -> None:
        self._stream, self._ignored = stream, ignored

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        escaped = text.encode(encoding, "backslashreplace").decode(encoding)
        self._attempt(lambda: self._stream.write(escaped))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:  # or Python would fail again as it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, self._ignored):
                raise


@contextmanager
def lenient_streams() -> Iterator[None]:
    """A command goes on to write its files and give its exit code when stdout or stderr is missing
    or closed, or when the reader of its pipe has left. A full disk under stdout is an error."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)  # or the next file opened would take a stream's number
    with open(descriptor, "w") as nowhere:

        def lenient(stream: TextIO | None, ignored: type[OSError]) -> TextIO:
            usable = nowhere if stream is None or stream.closed else stream
            return cast(TextIO, _Lenient(usable, ignored))

        with (
            redirect_stdout(lenient(sys.stdout, BrokenPipeError)),
            redirect_stderr(lenient(sys.stderr, OSError)),
        ):
            yield
