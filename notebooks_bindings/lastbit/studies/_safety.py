"""Whether a result is safe: as near the truth as HF eager's, in every head and stretch of tokens.

A figure for a whole array would hide the one head, or the few tokens, at which a method fails.
"""

import math
from collections.abc import Iterator

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.tabular import Row, number

from ._shared import PRECISIONS

STRETCH = 64
MARGIN = 4
MEANING = (
    f"Safe means that in every head, and every stretch of {STRETCH} tokens, the relative L2 error "
    f"against the oracle is within the limit: {MARGIN} times that of HF eager's own result, or of "
    "one rounding to the inputs' dtype if that is more."
)


def _norms(x: Array) -> Array:
    squares = np.einsum("rthw,rthw->rth", x, x)
    return np.sqrt(np.add.reduceat(squares, range(0, x.shape[1], STRETCH), axis=1))


class Limits:
    """The errors allowed in arrays [rows, tokens, heads, width], by row, stretch and head."""

    def __init__(self, true: Array, eager: Array, dtype: str) -> None:
        self.true = true
        self.sizes = _norms(true)
        rounding = 2.0 ** -(PRECISIONS[dtype].bits + 1)  # the typical error of one
        self.limits = MARGIN * np.maximum(self.errors(eager), rounding)
        self.unjudged = ~np.isfinite(self.limits)
        """Where the truth, or eager's own result, is not finite."""

    def errors(self, result: Array) -> Array:
        gaps = _norms(result.astype(np.float64) - self.true)
        errors = np.where(gaps == 0, 0.0, gaps / self.sizes)
        return np.where(np.isnan(errors), math.inf, errors)

    def by_head(self, result: Array) -> Iterator[Row]:
        """For each head that can be judged, the stretch that comes nearest its limit."""
        errors = self.errors(result)
        ratios = np.divide(errors, self.limits, out=np.full_like(errors, -1), where=~self.unjudged)
        for head in range(ratios.shape[2]):
            row, stretch = np.unravel_index(np.argmax(ratios[..., head]), ratios.shape[:2])
            place, start = (row, stretch, head), int(stretch) * STRETCH
            over = np.flatnonzero(ratios[row, :, head] > 1)
            if not self.unjudged[place]:
                yield {
                    "sequence": int(row),
                    "head": head,
                    "first_token": start,
                    "last_token": min(start + STRETCH, result.shape[1]) - 1,
                    "over_limit_from": int(over[0]) * STRETCH if len(over) else None,
                    "error": float(errors[place]),
                    "limit": float(self.limits[place]),
                }


def excess(row: Row) -> float:
    return float(row["error"] / row["limit"])


def answer(subject: str, rows: list[Row]) -> Row:
    """The verdict on a plan or a kernel, with the row that comes nearest its limit."""
    if not rows:
        return {"subject": subject, "safe": None}
    peak = max(rows, key=excess)
    place = {key: x for key, x in peak.items() if key not in ("plan", "number")}
    return {"subject": subject, "safe": excess(peak) <= 1} | place


def in_words(row: Row) -> str:
    """One sentence on an `answer`."""
    subject = row["subject"] if row["subject"].startswith("Your") else f"The plan {row['subject']}"
    if row["safe"] is None:
        return f"{subject} cannot be judged, as no true value is finite."
    if row.get("fails_in"):
        return f"{subject} is safe alone, but not within the plan {row['fails_in']}."
    case = " ".join(row["case"].splitlines())  # a label must not start a finding of its own
    place = [case, f"head {row['head']}" if "head" in row else f"matrix {row['matrix']}"]
    if row.get("sequence"):
        place.insert(1, f"sequence {row['sequence']}")
    if row.get("part") == "final state":
        place.append("the final state")
    elif "first_token" in row:
        first, last = row["first_token"], row["last_token"]
        place.append(f"token {first}" if first == last else f"tokens {first} to {last}")
        if row.get("over_limit_from") not in (None, first):
            place.append(f"over the limit from token {row['over_limit_from']}")
    return (
        f"{subject} is {'safe' if row['safe'] else 'not safe'}: its worst error is "
        f"{number(row['error'])}, against a limit of {number(row['limit'])} ({', '.join(place)})."
    )
