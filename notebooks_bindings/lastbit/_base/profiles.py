"""Which arithmetic a transformers release has, and the warning outside a profile's envelope."""

import importlib.metadata
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

DEFAULT_PROFILE = "hf-5.17-hopper"
FLA_PROFILE = "fla-0.6-hopper"
FLA_NORM_SAMPLE = 2**23
"""FLA's autotuner may pick another order for the l2norm's sum. In BF16 that changes only a few
elements of q and k in a million, so a test of the installed FLA normalises this many."""
NEWEST_READ = (5, 27)


class ParityWarning(UserWarning):
    """The result is as accurate as ever, but the profile's bits are not promised for this call."""


_unwarned = ContextVar("unwarned", default=False)


@contextmanager
def parity_unwarned() -> Iterator[None]:
    """No ParityWarning in this thread. A warning filter would silence the other threads too."""
    token = _unwarned.set(True)
    try:
        yield
    finally:
        _unwarned.reset(token)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the caller's own line, so that the usual filter shows it once for that line."""
    level, frame = 1, inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("lastbit", "torch"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warnings_raise() -> bool:
    """Whether a ParityWarning may be an error. An op that writes in place must then warn first."""
    for each in warnings.filters:
        if each[0] == "error" and issubclass(ParityWarning, each[2]):
            return True
    return False


def warn_of_gap(subject: str, gap: str) -> None:
    if gap and not _unwarned.get():
        warn(f"{subject}: bit parity with eager is not promised, because {gap}", ParityWarning)


def profile_for(transformers_version: str | None = None) -> str:
    """The GDN profile of a transformers release, by default of the installed one."""
    version = transformers_version
    if version is None:
        try:
            version = importlib.metadata.version("transformers")
        except importlib.metadata.PackageNotFoundError:
            raise ValueError(
                "transformers_version: got None, wanted a version: transformers is not installed"
            ) from None
    parts = re.match(r"\s*v?(\d+)\.(\d+)", version) if isinstance(version, str) else None
    if parts is None:
        raise ValueError(f"transformers_version: got {version!r}, wanted a string such as '5.17.0'")
    release = (int(parts[1]), int(parts[2]))
    if release < (4, 57):
        raise ValueError(
            f"transformers_version: got {version!r}, wanted 4.57 or later: "
            "earlier releases have no gated delta rule"
        )
    if release > NEWEST_READ:
        newest = ".".join(map(str, NEWEST_READ))
        warn_of_gap(f"transformers {version}", f"the newest release covered is {newest}")
    return DEFAULT_PROFILE if release >= (5, 17) else "hf-4.57-hopper"
