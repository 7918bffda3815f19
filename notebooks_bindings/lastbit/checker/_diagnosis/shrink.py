"""Cuts a failing case down, one axis at a time, for as long as it shows the same fault."""

import time
from collections.abc import Callable, Iterator

from lastbit.checker._kernel import Kernel
from lastbit.checker._op import Op
from lastbit.checker._trial import Outcome, Trial

_MAX_CALLS = 40
_MAX_SECONDS = 5.0  # a kernel may compile anew for each shape


def _ranges(length: int, letter: str) -> Iterator[tuple[int, int]]:
    """Shorter ranges, the boldest first."""
    if length > 2:
        yield from ((0, 1), (length - 1, length))
    dropped = length // 2
    while dropped:
        yield 0, length - dropped
        yield dropped, length
        dropped = dropped // 2 if letter == "t" else 0


def shrink(op: Op, kernel: Kernel, trial: Trial, shown_by: Callable[[Outcome], bool]) -> Trial:
    if trial.layout == "far":
        return trial
    calls, deadline = 0, time.monotonic() + _MAX_SECONDS
    for letter in op.shrinkable(trial):
        ranges = _ranges(op.extent(trial.inputs, letter), letter)
        while (span := next(ranges, None)) and calls < _MAX_CALLS and time.monotonic() < deadline:
            calls += 1
            smaller = op.shrunk(trial, letter, *span)
            if shown_by(kernel.call(smaller)):
                trial = smaller
                ranges = _ranges(op.extent(trial.inputs, letter), letter)
    return trial
