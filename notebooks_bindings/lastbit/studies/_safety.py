"""Whether a result is safe: as near the truth as HF eager's, in every head and stretch of tokens.

A figure for a whole array would hide the one head, or the few tokens, at which a method fails.
"""

import math
from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.tabular import Row, number

from ._shared import PRECISIONS

STRETCH = 64
MARGIN = 4
CHANNELS = 128  # of the convolution, which count as one head
STATE = "final state"
SETTINGS = {"stretch": STRETCH, "margin": MARGIN}
MEANING = (
    f"Safe means that in every head, and every stretch of {STRETCH} tokens, the relative L2 error "
    f"against the oracle is within the limit: {MARGIN} times that of HF eager's own result, or of "
    "one rounding to the inputs' dtype if that is more. The worst place is the one where the error "
    "is largest beside its limit."
)


def _squares(x: Array) -> Array:
    """The squared norms of x [sequences, tokens, heads, width], by sequence, stretch and head."""
    return np.add.reduceat(np.einsum("rthw,rthw->rth", x, x), range(0, x.shape[1], STRETCH), 1)


def _relative(gaps: Array, sizes: Array) -> Array:
    errors = np.where(gaps == 0, 0.0, np.sqrt(gaps / sizes))
    return np.where(np.isnan(errors), math.inf, errors)


def _gaps(result: Array, true: Array) -> Array:
    difference = result.astype(np.float64)
    difference -= true
    return _squares(difference)


def is_within(error: float, result: Array, true: Array) -> bool:
    """Whether every head and stretch is, but those that would be zero in FP32."""
    sizes = _squares(true)
    return bool(np.all((_gaps(result, true) <= error**2 * sizes) | (sizes < 2.0**-300)))


def least_limit(dtype: str) -> float:
    return MARGIN * 2.0 ** -(PRECISIONS[dtype].bits + 1)  # of the typical error of one rounding


class Limits:
    """The errors allowed in one result [sequences, tokens, heads, width]."""

    def __init__(self, true: Array, eager: Array, dtype: str) -> None:
        self.true = true
        self.sizes = _squares(true)
        own = _relative(_gaps(eager, true), self.sizes)
        self.limits = np.maximum(MARGIN * own, least_limit(dtype))
        self.unjudged = ~np.isfinite(self.limits)
        """Where the truth, or eager's own result, is not finite."""


class Trace(NamedTuple):
    """The error and the limit of one head, stretch by stretch."""

    row: Row
    errors: Array
    limits: Array


def excess(row: Row) -> float:
    return float(row["error"] / row["limit"])


class Tally:
    """How each subject, such as a plan or a kernel, fares. It keeps figures, and no result."""

    def __init__(self) -> None:
        self._heads: dict[str, dict[tuple[int, int], Row]] = {}
        self._sums: dict[tuple[str, int, str], Array] = {}
        self.traces: dict[str, Trace] = {}
        """By subject, the head that does worst."""
        self._along: Array = np.empty(0)  # the errors and limits of the latest result but a state
        self.unjudged = 0

    def limits(self, true: Array, eager: Array, dtype: str) -> Limits:
        limits = Limits(true, eager, dtype)
        self.unjudged += int(limits.unjudged.sum())
        return limits

    def add(self, subject: str, where: Row, limits: Limits, result: Array) -> None:
        """`where` has the case's number and name, the part, and the result's first sequence."""
        gaps = _gaps(result, limits.true)
        key = subject, where["number"], where["part"]
        self._sums[key] = self._sums.get(key, 0) + np.sum([gaps, limits.sizes], (1, 2))
        errors = _relative(gaps, limits.sizes)
        ratios = np.where(limits.unjudged, -1, errors / limits.limits)
        if where["part"] != STATE:  # a state comes after its output, and is drawn beside it
            self._along = np.stack([errors, limits.limits])
        heads = self._heads.setdefault(subject, {})
        for head in range(ratios.shape[2]):
            sequence, stretch = np.unravel_index(np.argmax(ratios[..., head]), ratios.shape[:2])
            if limits.unjudged[sequence, stretch, head]:
                continue
            start = int(stretch) * STRETCH
            output = min(sequence, self._along.shape[1] - 1)  # packed sequences share a row
            along = self._along[:, output, :, head]
            over = np.flatnonzero(along[0] > along[1])
            row = where | {
                "sequence": where["sequence"] + int(sequence),
                "head": head,
                "first_token": start,
                "last_token": min(start + STRETCH, result.shape[1]) - 1,
                "over_limit_from": int(over[0]) * STRETCH if len(over) else None,
                "error": float(errors[sequence, stretch, head]),
                "limit": float(limits.limits[sequence, stretch, head]),
            }
            if where["part"] == STATE:
                row |= dict.fromkeys(("first_token", "last_token"))
            place = where["number"], head
            heads[place] = max(heads.get(place, row), row, key=excess)
            shown = self.traces.get(subject)
            if shown is None or excess(row) > excess(shown.row):
                self.traces[subject] = Trace(row, *along.copy())

    def heads(self, subject: str) -> list[Row]:
        """The worst place in each case and head that could be judged."""
        return list(self._heads.get(subject, {}).values())

    def table(self, column: str) -> list[Row]:
        return [{column: name} | row for name in self._heads for row in self.heads(name)]

    def errors(self, subject: str, case: int, part: str) -> tuple[float, float]:
        """The error of one whole result, and that of its worst head."""
        gaps, sizes = self._sums[subject, case, part]
        return float(_relative(gaps.sum(), sizes.sum())), float(_relative(gaps, sizes).max())

    def note(self) -> list[str]:
        """What a finding must add."""
        if not self.unjudged:
            return []
        return [
            f"Stretches that were not judged, as HF eager's result or the truth is not finite "
            f"there: {self.unjudged:,}."
        ]


def answer(subject: str, rows: list[Row]) -> Row:
    """The verdict on a plan or a kernel, with the row that is worst beside its limit."""
    if not rows:
        return {"subject": subject, "safe": None}
    peak = max(rows, key=excess)
    return {"subject": subject, "safe": excess(peak) <= 1} | peak


def rank(row: Row) -> tuple[bool, bool]:
    """Sorts answers from not safe to safe."""
    return row["safe"] is True, bool(row.get("fails_in"))


def head_of(row: Row) -> str:
    if row.get("part") == "channels":
        return f"the {CHANNELS} channels from {row['head'] * CHANNELS}"
    head = f"head {row['head']}" if "head" in row else f"matrix {row['matrix']}"
    if (part := row.get("part", "output")) == "output":
        return head
    return f"{head} of the {part}" if " " in part else f"{head} of {part}"


def _place_of(row: Row) -> str:
    words = [" ".join(row["case"].splitlines())]  # a label must not start a finding of its own
    if row.get("sequence"):
        words.append(f"sequence {row['sequence']}")
    words.append(head_of(row))
    if (first := row.get("first_token")) is not None:
        last = row["last_token"]
        words.append(f"token {first}" if first == last else f"tokens {first} to {last}")
    if (start := row.get("over_limit_from")) not in (None, first):
        words.append(f"{'its output ' * (first is None)}over the limit from token {start}")
    return ", ".join(words)


def in_words(row: Row) -> str:
    """A line on an `answer`, which starts with the verdict."""
    subject = row["subject"]
    if subject.startswith(("Your ", "The ")):
        subject = subject[0].lower() + subject[1:]
    else:
        subject = f"the plan {subject}"
    if row["safe"] is None:
        return f"Not judged: {subject}, as HF eager's result or the truth is nowhere finite."
    worst = f"{number(row['error'])}, against a limit of {number(row['limit'])} ({_place_of(row)})"
    if row.get("fails_in"):
        return f"Safe only alone: {subject} fails {row['fails_in']}. Alone, it reaches {worst}."
    return f"{'Safe' if row['safe'] else 'Not safe'}: {subject}. Its worst error is {worst}."
