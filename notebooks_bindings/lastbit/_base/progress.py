"""A progress bar on a terminal or in a notebook, for work that turns out to be long."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from tqdm import tqdm

Progress: TypeAlias = bool | Callable[[float], None]
"""True for a bar, False for silence, or a function that takes the share done."""


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook, and not a log, a closed stream or None."""
    with suppress(AttributeError, ValueError, OSError):
        return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    return False


@contextmanager
def reporting(
    progress: Progress, label: str, delay: float = 2.0
) -> Iterator[Callable[[float], None] | None]:
    """Yields the function to call with the share done. The bar appears after `delay` seconds."""
    if callable(progress):
        yield progress
    elif not progress or not _is_watched():
        yield None
    else:
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(
            total=1.0, desc=label, delay=delay, leave=False, bar_format=layout, file=sys.stderr
        ) as bar:
            yield lambda done: bar.update(min(done, 1.0) - bar.n)
