"""The accuracy bound: a multiple of the worst error that sound algorithms make on the same input.

Results are cut into tiles, one for each row, head and stretch of tokens. Each tile's error is taken
in two norms, RMS and largest element, relative to the same norm of the oracle's tile.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lastbit._base.arrays import Array, numpy_dtype

from ._trial import GRADIENT, Arrays, Trial

if TYPE_CHECKING:
    from ._op import Op

MULTIPLE = 4
GRADIENT_MULTIPLE = 8
UNIT_ROUNDOFF = {"float32": 2.0**-23, "float16": 2.0**-11, "bfloat16": 2.0**-8}
"""FP32's is doubled, for the last bit of an exp or an rsqrt."""
# Below these, a result is subnormal or may be flushed.
_NEGLIGIBLE = {"float32": 2.0**-120, "float16": 2.0**-24, "bfloat16": 2.0**-120}
_FEW_ELEMENTS = 256


class Miss(NamedTuple):
    """An output's worst tile."""

    output: str
    excess: float
    """The error over the bound; above 1 is a failure."""
    error: float = np.inf
    bound: float = 0.0
    where: str = ""
    flaw: str = ""
    """"missing", "shape", "not finite" or "NaN lost", if no error can be measured."""

    def __str__(self) -> str:
        if self.flaw:
            return f"{self.output} {self.where}"
        if not np.isfinite(self.error):
            return f"{self.output} is not zero {self.where}, where it should be"
        return f"{self.output} errs by {self.error:.2g} {self.where} (bound {self.bound:.2g})"


def worst(misses: dict[str, Miss]) -> Miss:
    return max(misses.values(), key=lambda miss: miss.excess, default=Miss("", 0.0))


def tile_norms(x: Array, axes: str, stretch: int) -> Array:
    """[norm, row, head, stretch] of an FP64 array."""
    leading = []
    for letters in ("b", "hg", "t"):
        found = [i for i, axis in enumerate(axes) if axis in letters]
        if not found:
            x = x[..., None]
        leading.append(found[0] if found else x.ndim - 1)
    x = np.abs(np.moveaxis(x, leading, (0, 1, 2)))
    x = x.reshape(*x.shape[:3], -1)
    # A short last stretch joins the one before it: a lone token's error is too erratic.
    starts = np.arange(0, max(x.shape[2] - stretch // 2, 1), stretch)
    counts = np.diff(starts, append=x.shape[2]) * x.shape[3]
    squares = np.add.reduceat(np.einsum("bhtd,bhtd->bht", x, x), starts, axis=2)
    return np.stack([np.sqrt(squares / counts), np.maximum.reduceat(x.max(3), starts, axis=2)])


class Reference:
    """One trial's truth and bounds, each found when it is first needed."""

    def __init__(self, op: "Op", trial: Trial) -> None:
        self.op = op
        self.trial = trial
        self._worst_errors: dict[str, Arrays] = {}
        self._bounds: dict[tuple[str, str], Array] = {}

    @cached_property
    def truth(self) -> Arrays:
        return self.op.truth(self.trial)

    @cached_property
    def _scales(self) -> Arrays:
        return {name: self._scale(name, x) for name, x in self.truth.items()}

    @cached_property
    def ill_conditioned(self) -> str:
        if self.trial.family == "nan":
            return ""
        for name, x in self.truth.items():
            dtype = self.op.result_dtype(self.trial, name)
            if not np.isfinite(np.abs(x).max().astype(numpy_dtype(dtype))):
                return f"the true {name} is not finite in {dtype}"
        return self.op.ill_conditioned(self.trial)

    def _norms(self, name: str, x: Array) -> Array:
        return tile_norms(x, self.op.axes_of(name, self.trial.inputs), self.op.stretch)

    def _scale(self, name: str, x: Array) -> Array:
        scale = self._norms(name, x)
        if name.startswith(GRADIENT):  # a small stretch of it is a difference of large terms
            scale = np.maximum(scale, scale.mean(3, keepdims=True))
        return scale

    def _worst_error(self, precision: str) -> Arrays:
        """Relative, over the baselines of this class and of the tighter ones."""
        if precision not in self._worst_errors:
            classes = self.op.classes(self.trial.dtype)
            rank = classes.index(precision) if precision in classes else 0
            errors = dict(self._worst_error(classes[rank - 1])) if rank else {}
            for baseline in self.op.baselines(self.trial, precision):
                for name in baseline.keys() & self.truth.keys():
                    error = self._norms(name, baseline[name].astype(np.float64) - self.truth[name])
                    scale = self._scales[name]
                    relative = np.where(scale > 0, np.nan_to_num(error / scale, nan=np.inf), 0)
                    errors[name] = np.maximum(errors.get(name, 0), relative)
            self._worst_errors[precision] = errors
        return self._worst_errors[precision]

    def bound(self, name: str, precision: str) -> Array:
        """The relative error allowed in each tile."""
        precision = self.op.class_of(self.trial, name, precision)
        if (name, precision) not in self._bounds:
            own = self._worst_error(precision)[name]
            # The baselines can be lucky in a tile. So it gets at least their typical error over
            # all tiles, and a share of the unit roundoff: all of it, if too few elements average.
            typical = np.median(own.reshape(2, -1), axis=1).reshape(2, 1, 1, 1)
            dtype = self.op.result_dtype(self.trial, name)
            least = self.op.headroom * UNIT_ROUNDOFF["float32"]
            unit = max(UNIT_ROUNDOFF[precision], UNIT_ROUNDOFF.get(dtype, 0), least)
            few = np.count_nonzero(self.truth[name]) < _FEW_ELEMENTS * own[0].size
            few |= self.op.extent(self.trial.inputs, "t") < self.op.stretch // 2
            floor = np.maximum(typical, unit if few else unit / 2)
            multiple = GRADIENT_MULTIPLE if name.startswith(GRADIENT) else MULTIPLE
            self._bounds[name, precision] = multiple * np.maximum(own, floor)
        return self._bounds[name, precision]

    def misses(
        self, results: Arrays, precision: str, expected: Arrays | None = None
    ) -> dict[str, Miss]:
        """Each output against the oracle or, under the same relative bound, against `expected`."""
        return {
            name: self._miss(name, results.get(name), wanted, precision)
            for name, wanted in (self.truth if expected is None else expected).items()
        }

    def _miss(self, name: str, got: Array, wanted: Array, precision: str) -> Miss:
        if got is None:
            return Miss(name, np.inf, where="is missing", flaw="missing")
        if got.shape != wanted.shape:
            where = f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
            return Miss(name, np.inf, where=where, flaw="shape")
        got = got.astype(np.float64)
        if self.trial.family == "nan":
            return _lost_nan(name, got, wanted)
        if not (finite := np.isfinite(got)).all():
            at = tuple(np.argwhere(~finite)[0].tolist())
            where = f"is {got[at]} at {list(at)}, not {float(wanted[at]):.4g}"
            return Miss(name, np.inf, where=where, flaw="not finite")
        scale = self._scales[name] if wanted is self.truth[name] else self._scale(name, wanted)
        error = self._norms(name, got - wanted)
        bound = self.bound(name, precision)
        if bound.shape != error.shape:  # a reading that gives another shape
            bound = np.full(error.shape, bound.max())
        negligible = MULTIPLE * _NEGLIGIBLE[self.op.result_dtype(self.trial, name)]
        excess = np.nan_to_num(error / (bound * scale + negligible), nan=np.inf, posinf=np.inf)
        at = np.unravel_index(np.argmax(excess), excess.shape)
        row, head, stretch = map(int, at[1:])
        where = self._place(name, got.shape, row, head, stretch, excess.shape[3] - 1)
        relative = float(error[at] / scale[at]) if error[at] else 0.0
        return Miss(name, float(excess[at]), relative, float(bound[at]), where)

    def _place(
        self, name: str, shape: tuple[int, ...], row: int, head: int, stretch: int, last: int
    ) -> str:
        axes = self.op.axes_of(name, self.trial.inputs)
        inverse = axes.count("t") == 2
        words = [f"{'matrix' if inverse else 'row'} {row}"]
        if set(axes) & set("hg"):
            words.append(f"head {head}")
        if "t" in axes:
            start = stretch * self.op.stretch
            stop = shape[axes.index("t")] if stretch == last else start + self.op.stretch
            noun = "row" if inverse else "token"
            words.append(f"{noun}s {start}-{stop - 1}" if stop - start > 1 else f"{noun} {start}")
        return "in " + ", ".join(words)


def _lost_nan(name: str, got: Array, wanted: Array) -> Miss:
    """A NaN may spread, or move within its last axis, but not vanish."""
    lost = np.isnan(wanted).any(-1) & ~np.isnan(got).any(-1)
    if not lost.any():
        return Miss(name, 0.0, 0.0)
    at = tuple(np.argwhere(np.isnan(wanted) & lost[..., None])[0].tolist())
    return Miss(name, np.inf, where=f"is {got[at]:.4g} at {list(at)}, not NaN", flaw="NaN lost")
