"""The triangular inverse: methods by precision, size and conditioning."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lastbit import cases, oracle, simulate
from lastbit._base.arrays import Array
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number

from . import _kernel, _plot
from ._shared import KERNEL, PRECISIONS, distinct, select, steps, worst
from ._study import Study, study

METHODS = {
    "substitution": "forward substitution",
    "doubling": "block doubling",
    "squaring": "repeated squaring",
    "newton_schulz": "Newton-Schulz",
}
SIZES = (16, 32, 64, 128)
SIMILARITIES = (0.0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 0.99)
CORRELATED = 0.9
SPREADS = (0.1, 0.5, 1.5, 2.5, 3.5, 4.5, 6.0)  # of random entries, times the root of the size
KEYS: Row = {"count": 4, "key_size": 128, "beta_range": (0.9, 1.0)}
_BITS = dict(PRECISIONS.values())


def backward_bound(size: int, precision: str) -> float:
    """Substitution solves a system that is within this share of I + L, entry by entry.

    That is the textbook's n u / (1 - n u) for its FP32 sums, and one more rounding for what it
    stores in a narrower format.
    """
    sums = size * 2.0**-24 / (1 - size * 2.0**-24)
    stored = 0.0 if precision == "FP32" else 2.0 ** -_BITS[precision]
    return sums + stored + sums * stored


def _norms(x: Array) -> Array:
    return np.abs(x).sum(-1).max(-1)


def _exact(l: Array) -> tuple[Array, Array, Array]:
    """I + L, its true inverse and its condition number, for each matrix of l [count, n, n]."""
    system = np.eye(l.shape[-1]) + np.tril(l.astype(np.float64), -1)
    true = oracle.tri_inverse(l, progress=False)
    return system, true, _norms(system) * _norms(true)


def _error_bounds(conditions: Array, size: int, precision: str) -> Array:
    reach = backward_bound(size, precision) * conditions
    return np.where(reach < 1, reach / (1 - reach), math.inf)


def judge(l: Array, kernel: _kernel.Kernel) -> tuple[list[float], list[float]]:
    """The kernel's error on each matrix, and the bound for substitution in FP32."""
    _, true, conditions = _exact(l)
    [found] = _kernel.results("tri_inverse", kernel, {"l": l})[KERNEL]
    errors = _norms(found.astype(np.float64) - true) / _norms(true)
    bounds = _error_bounds(conditions, l.shape[-1], "FP32")
    return np.where(np.isnan(errors), math.inf, errors).tolist(), bounds.tolist()


def measure(l: Array, precisions: Iterable[str], kernel: _kernel.Kernel = None) -> Iterator[Row]:
    """For each method and precision, the matrix of l [count, n, n] that it inverts worst."""
    size = l.shape[-1]
    system, true, conditions = _exact(l)
    results = {
        (name, PRECISIONS[precision].name): simulate.tri_inverse(l, method=x, precision=precision)
        for precision in precisions
        for x, name in METHODS.items()
    }
    for name, [found] in _kernel.results("tri_inverse", kernel, {"l": l}).items():
        results[name, "FP32"] = found
    for (method, precision), result in results.items():
        x = result.astype(np.float64)
        errors = _norms(x - true) / _norms(true)
        residuals = _norms(system @ x - np.eye(size)) / (_norms(system) * _norms(x))
        i = np.argmax(errors)  # a NaN wins
        error, residual = (math.inf if np.isnan(y[i]) else float(y[i]) for y in (errors, residuals))
        yield {
            "method": method,
            "precision": precision,
            "size": size,
            "matrix": int(i),
            "condition": float(conditions[i]),
            "error": error,
            "residual": residual,
            "residual_bound": backward_bound(size, precision),
            "error_bound": float(_error_bounds(conditions[i], size, precision)),
        }


@study
def inverse(
    *,
    size: int = 64,
    kernel: _kernel.Kernel = None,
    seed: int = 0,
    progress: Progress = True,
) -> Study:
    """Four ways to (I + L)^-1 in four precisions, beside the bound for forward substitution.

    Args:
        size: The n, from 2 to 256, that the finding is about, and at which `kernel` is called.
    """
    if not isinstance(size, int | np.integer) or not 2 <= size <= 256:
        raise ValueError(f"size: got {size!r}, wanted an integer from 2 to 256")
    size = int(size)
    families = [("keys", x) for x in SIMILARITIES] + [("entries", x) for x in SPREADS]
    batches = list(itertools.product(sorted({*SIZES, size}), families))
    rows = []
    for n, (family, x) in steps(batches, progress, "inverse"):
        if family == "keys":
            l = cases.tri_inverse(size=n, similarity=x, seed=seed, **KEYS)["l"]
        else:
            l = np.tril(cases.random((KEYS["count"], n, n), seed=seed, scale=x / math.sqrt(n)), -1)
        origin = {"family": family, "similarity": x if family == "keys" else None}
        rows += [origin | row for row in measure(l, PRECISIONS, kernel if n == size else None)]

    at_size = select(rows, size=size)
    keys = select(at_size, family="keys")
    summary = [
        _summary(select(keys, precision=precision, method=method))
        for precision in distinct(keys, "precision")
        for method in distinct(select(keys, precision=precision), "method")
    ]
    return Study(
        "Inverse: method, precision and size",
        _finding(select(summary, precision="FP32"), select(rows, family="keys"), size),
        "L is beta k k^T below the diagonal, for unit keys of 128 and beta from 0.9 to 1; matrices "
        "of random entries add the ill-conditioned end. Each point is the worst of "
        f"{KEYS['count']} matrices. With A = I + L, and in the infinity norm, the error is "
        "|X - inv(A)| / |inv(A)| and the residual is |A X - I| / (|A| |X|). Sums run in FP32, and "
        "the precision is that of every matrix stored. The dashed bound is forward substitution's: "
        "a residual of e and an error of e c / (1 - e c) at condition c, where e is n FP32 "
        "roundings and one more in the stored format. A method breaks the bound where its residual "
        "does. Newton-Schulz starts from I and takes log2(n) + 2 steps.",
        KEYS
        | {
            "size": size,
            "sizes": SIZES,
            "similarities": SIMILARITIES,
            "spreads": SPREADS,
            "seed": seed,
        },
        {"on keys": summary, "errors": rows},
        {
            f"Error by key similarity, at n = {size}": partial(_draw_sweep, keys, "similarity"),
            f"Error and residual by condition, at n = {size}": partial(draw_conditions, at_size),
            f"Error by size, at key similarity {CORRELATED}": partial(
                _draw_sweep, select(rows, similarity=CORRELATED), "size"
            ),
        },
    )


def _summary(rows: list[Row]) -> Row:
    broken = (row["similarity"] for row in rows if row["residual"] > row["residual_bound"])
    return {
        "precision": rows[0]["precision"],
        "method": rows[0]["method"],
        "error_on_random_keys": rows[0]["error"],
        "worst_error": worst(rows, "error")["error"],
        "breaks_bound_at_similarity": next(broken, None),
    }


def _breaks_elsewhere(method: str, rows: list[Row]) -> str | None:
    """Another size or precision at which a method that holds in FP32 does not."""
    broken = [row for row in select(rows, method=method) if row["residual"] > row["residual_bound"]]
    sizes = distinct(select(broken, precision="FP32"), "size")
    precisions = [x for x in _BITS if x != "FP32" and select(broken, precision=x)]
    places = [f"at n = {min(sizes)}"] if sizes else []
    places += [f"in {listed(precisions)}"] if precisions else []
    return f"{method} breaks it {', and '.join(places)}" if places else None


def _finding(summary: list[Row], rows: list[Row], size: int) -> str:
    sound = select(summary, breaks_bound_at_similarity=None)
    clauses = [
        f"{row['method']} breaks the textbook bound on the residual at a key similarity of "
        f"{row['breaks_bound_at_similarity']:g} and reaches an error of "
        + number(row["worst_error"])
        for row in summary
        if row not in sound
    ]
    if sound:
        most = number(max(row["worst_error"] for row in sound))
        clauses.append(
            f"{listed(row['method'] for row in sound)} {'stay' if len(sound) > 1 else 'stays'} "
            f"inside the bound on all keys, with errors up to {most}"
        )
    elsewhere = [x for row in sound if (x := _breaks_elsewhere(row["method"], rows))]
    but = f" But {'; '.join(elsewhere)}." if elsewhere else ""
    return f"In FP32 at n = {size}, {'; '.join(clauses)}.{but}"


def draw_panel(axes: Axes, rows: list[Row], x: str, scale: list[float]) -> None:
    hold = _plot.log_axis(axes, "y", "relative error", scale)
    _plot.lines(axes, rows, x, "error", "method", hold)
    stable = select(rows, method=METHODS["substitution"])
    bound = [y if math.isfinite(y) else math.nan for y in _plot.column(stable, "error_bound")]
    axes.plot(_plot.column(stable, x), bound, label="bound for substitution", **_plot.GUIDE)
    if x == "size":
        _plot.doubling_axis(axes, "size n (rows)", distinct(rows, "size"))
    else:
        axes.set_xlabel("key similarity (cosine)")


def _draw_sweep(rows: list[Row], x: str) -> Figure:
    precisions = distinct(rows, "precision")
    figure, panels = _plot.panels(1, len(precisions), 3.8, sharey=True)
    for axes, precision in zip(panels, precisions, strict=True):
        draw_panel(axes, select(rows, precision=precision), x, _plot.column(rows, "error"))
        axes.set_title(precision)
        axes.label_outer()
    _plot.legend(figure)
    return figure


def draw_conditions(rows: list[Row]) -> Figure:
    precisions = distinct(rows, "precision")
    figure, panels = _plot.panels(2, len(precisions), 6, sharex=True, sharey="row")
    finite = filter(math.isfinite, _plot.column(rows, "condition"))
    conditions = np.geomspace(1, max([2.0, *finite]), 200)
    places = itertools.product(("error", "residual"), precisions)
    for axes, (y, precision) in zip(panels, places, strict=True):
        hold = _plot.log_axis(axes, "y", f"relative {y}", _plot.column(rows, y))
        own = select(rows, precision=precision)
        _plot.lines(axes, own, "condition", y, "method", hold, linestyle="")
        e = backward_bound(rows[0]["size"], precision)
        x = conditions[e * conditions < 1] if y == "error" else conditions
        bound = e * x / (1 - e * x) if y == "error" else np.full_like(x, e)
        axes.plot(x, bound, label="bound for substitution", **_plot.GUIDE)
        axes.set(xscale="log", xlabel="condition number", title=precision if y == "error" else "")
        axes.minorticks_off()
        axes.label_outer()
    _plot.legend(figure)
    return figure
