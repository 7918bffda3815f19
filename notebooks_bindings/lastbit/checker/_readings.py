"""A reading is one way to understand an op: its conventions, and the slips that a kernel makes.

The diagnosis looks for the reading under which a kernel's results are right.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

Reading: TypeAlias = Mapping[str, Hashable]


class Alternative(NamedTuple):
    """Another value for one entry of a reading, and the finding that it would be."""

    entry: str
    value: Hashable
    kind: str
    name: str
    text: str
    remedy: str = ""
    """A declaration that would settle it, other than that of a convention."""


class Fit(NamedTuple):
    """A family of alternatives, one for each positive number."""

    alternative: Callable[[float], Alternative]
    starts: Sequence[float]
    """The search begins from the best of these."""


class Open(NamedTuple):
    """The values of a convention that no list could hold."""

    wanted: str
    accepts: Callable[[object], bool]


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value is not True and 0 < value < float("inf")


POSITIVE = Open("a positive number", is_positive)


def factor_fit(entry: str, name: str, subject: str) -> Fit:
    """A factor far from 1 is a convention. One near 1 can only be a slip."""

    def alternative(factor: float) -> Alternative:
        kind = "formula" if abs(factor - 1) < 0.05 else "convention"
        return Alternative(entry, factor, kind, name, f"{subject} multiplied by {factor:.7g}")

    return Fit(alternative, (1.0, 0.5, 2.0, 0.1, 10.0))


def number_in(reading: Reading, entry: str) -> float:
    value = reading[entry]
    assert isinstance(value, int | float)
    return value
