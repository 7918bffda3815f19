"""The accuracy bound: a multiple of the worst error that sound algorithms make on the same input.

Results are cut into tiles, one for each row, head and stretch of tokens. Each tile's error is taken
in two norms, RMS and largest element, relative to the same norm of the oracle's tile. What the
result's own last rounding accounts for is left out, so the error is that of the arithmetic inside.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from lastbit import _core
from lastbit._base.arrays import Array, numpy_dtype

from ._trial import GRADIENT, Arrays, Trial

MULTIPLE = 4
GRADIENT_MULTIPLE = 8
WIDEST_BOUND = 0.25
"""A wider bound would let noise through, so meeting it proves nothing."""
GROSS = 0.1
UNIT_ROUNDOFF = {"float32": 2.0**-23, "float16": 2.0**-11, "bfloat16": 2.0**-8}
"""FP32's is doubled, for the last bit of an exp or an rsqrt."""
# Below these, a result is subnormal or may be flushed.
_NEGLIGIBLE = {"float32": 2.0**-120, "float16": 2.0**-24, "bfloat16": 2.0**-120}
_FEW_ELEMENTS = 256
_LANES = 32

Baseline = Callable[[], Arrays]
"""Runs one sound algorithm. Most cases pass before all of them have run."""


class Answers(Protocol):
    """What a reference asks of an op. `Op` describes each."""

    stretch: ClassVar[int]
    headroom: ClassVar[int]

    def truth(self, trial: Trial) -> Arrays: ...
    def baselines(self, trial: Trial, precision: str) -> Sequence[Baseline]: ...
    def entry_bound(self, trial: Trial, output: str, precision: str) -> Array | None: ...
    def classes(self, dtype: str) -> tuple[str, ...]: ...
    def class_of(self, trial: Trial, output: str, precision: str) -> str: ...
    def result_dtype(self, trial: Trial, output: str) -> str: ...
    def ill_conditioned(self, trial: Trial) -> str: ...
    def axes_of(self, name: str, inputs: Arrays) -> str: ...
    def extent(self, inputs: Arrays, letter: str) -> int: ...
    def noun(self, letter: str) -> str: ...


class Miss(NamedTuple):
    """An output's worst tile."""

    output: str
    excess: float
    """The error over the bound; above 1 is a failure."""
    error: float = np.inf
    bound: float = 0.0
    where: str = ""
    flaw: str = ""
    """"missing", "shape", "not finite", "NaN lost", "NaN spreads" or "bias", if the failure is not
    that of a tile."""
    proved: bool = True
    """False if it only meets a bound that is too wide to mean anything."""
    precision: str = ""
    """The tightest class that the output was found to meet, if any."""

    def __str__(self) -> str:
        if self.flaw:
            return f"{self.output} {self.where}"
        if not np.isfinite(self.error):
            return f"{self.output} is not zero {self.where}, where it should be"
        bound = "" if self.error > GROSS and self.excess > 1 else f" (bound {self.bound:.2g})"
        return f"{self.output} errs by {self.error:.2g} {self.where}{bound}"


class Errors(NamedTuple):
    """An output's errors, and the sizes of what was wanted, each [norm, row, head, stretch]."""

    output: str
    absolute: Array
    scale: Array


def worst(misses: dict[str, Miss]) -> Miss:
    return max(misses.values(), key=lambda miss: miss.excess, default=Miss("", 0.0))


def _in_four_axes(x: Array, axes: str) -> Array:
    """[row, head, token, the rest], in FP32 or FP64."""
    leading = []
    for letters in ("b", "hg", "t"):
        found = [i for i, axis in enumerate(axes) if axis in letters]
        if not found:
            x = x[..., None]
        leading.append(found[0] if found else x.ndim - 1)
    x = x.transpose(*leading, *(axis for axis in range(x.ndim) if axis not in leading))
    x = x.reshape(*x.shape[:3], -1)
    return x.astype(np.float32) if x.itemsize < 4 else x


class Reference:
    """One trial's truth and bounds, each found when it is first needed."""

    def __init__(self, op: Answers, trial: Trial) -> None:
        self.op = op
        self.trial = trial
        self._baseline_errors: dict[tuple[str, int], Arrays] = {}
        self._bounds: dict[tuple[str, str], list[Array]] = {}
        self._widest: dict[tuple[str, str], Array] = {}

    @cached_property
    def truth(self) -> Arrays:
        return self.op.truth(self.trial)

    def forget_truth(self) -> None:
        """To save memory. It is found again if it is needed."""
        del self.truth

    @cached_property
    def _scales(self) -> Arrays:
        return {name: self._scale(name, x) for name, x in self.truth.items()}

    @cached_property
    def ill_conditioned(self) -> str:
        if self.trial.family == "nan":
            return ""
        for name, x in self.truth.items():
            dtype = self.op.result_dtype(self.trial, name)
            if not np.isfinite(np.maximum(x.max(), -x.min()).astype(numpy_dtype(dtype))):
                return f"the true {name} is not finite in {dtype}"
        return self.op.ill_conditioned(self.trial)

    def norms(self, name: str, x: Array, less: Array | None = None, rounded: bool = False) -> Array:
        """The tiles' norms of x - `less`; if x is `rounded` to the result's dtype, beyond that."""
        axes = self.op.axes_of(name, self.trial.inputs)
        dtype = self.op.result_dtype(self.trial, name)
        roundoff = UNIT_ROUNDOFF[dtype] if rounded and dtype in ("float16", "bfloat16") else 0
        wanted = None if less is None else _in_four_axes(less, axes)
        return _core.tile_norms(_in_four_axes(x, axes), wanted, roundoff, self.op.stretch)

    def errors(self, name: str, got: Array | None, wanted: Array) -> Errors | Miss:
        """A miss at once if no error can be measured."""
        if got is None:
            return Miss(name, np.inf, where="is missing", flaw="missing")
        if got.shape != wanted.shape:
            where = f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
            return Miss(name, np.inf, where=where, flaw="shape")
        if self.trial.family == "nan":
            return self._nan_miss(name, got.astype(np.float64), wanted)
        absolute = self.norms(name, got, wanted, rounded=True)
        if not np.isfinite(absolute).all():
            at = tuple(np.argwhere(~np.isfinite(got.astype(np.float64) - wanted))[:1].flat)
            if not at:
                return Miss(name, np.inf, where="is too large to measure", flaw="not finite")
            where = f"is {got[at]} at {list(map(int, at))}, not {float(wanted[at]):.4g}"
            return Miss(name, np.inf, where=where, flaw="not finite")
        scale = self._scales[name] if wanted is self.truth[name] else self._scale(name, wanted)
        return Errors(name, absolute, scale)

    def miss(self, errors: Errors, precision: str, *, whole: bool = False) -> Miss:
        """Against one class's bound. Each baseline can only widen it, so they are run until the
        output passes, unless the `whole` bound is asked for."""
        key = errors.output, self.op.class_of(self.trial, errors.output, precision)
        if self.trial.family == "ordinary" and not whole:
            # No sound algorithm comes near such an error on mild values, so none need run.
            large_tiles = self.truth[errors.output].size >= _LANES * errors.scale[0].size
            miss = self._against(errors, next(self._growing_bounds(*key)))
            if miss.excess <= 1 or (large_tiles and miss.error > GROSS):
                return miss
        if whole or key in self._widest:
            miss = self._against(errors, [*self._growing_bounds(*key)][-1])
            if whole and miss.excess <= 1:
                return miss
        if key not in self._widest or miss.excess <= 1:
            for bound in self._growing_bounds(*key):
                if (miss := self._against(errors, bound)).excess <= 1:
                    return miss
        if (wide := self._against(errors, self._widest[key])).excess <= 1:
            return wide._replace(proved=False)
        return miss

    def misses(
        self, results: Arrays, precision: str, expected: Arrays | None = None
    ) -> dict[str, Miss]:
        """Each output against the oracle or, under the same relative bound, against `expected`."""
        found = {
            name: self.errors(name, results.get(name), wanted)
            for name, wanted in (self.truth if expected is None else expected).items()
        }
        return {n: x if isinstance(x, Miss) else self.miss(x, precision) for n, x in found.items()}

    def _scale(self, name: str, x: Array) -> Array:
        scale = self.norms(name, x)
        if not self.op.baselines(self.trial, self.trial.dtype):  # its bounds are absolute
            return np.ones_like(scale)
        if name.startswith(GRADIENT):
            # A small tile of a gradient is a difference of large terms. One with a single number
            # for each token can even be 0 throughout, and its terms are as large as its peers'.
            peers = [scale]
            if "-" not in self.op.axes_of(name, self.trial.inputs):
                alike = [n for n, y in self.truth.items() if y.shape == x.shape]
                peers += [self.norms(n, self.truth[n]) for n in alike if n.startswith(GRADIENT)]
            for norms in peers:
                scale = np.maximum(scale, norms.mean((1, 2, 3), keepdims=True))
        return scale

    def _relative_errors(self, name: str, precision: str) -> Iterator[Array]:
        """Those of each baseline of this class, and then of the tighter ones."""
        classes = self.op.classes(self.trial.dtype)
        for own in reversed(classes[: classes.index(precision) + 1]):
            for i, baseline in enumerate(self.op.baselines(self.trial, own)):
                if (own, i) not in self._baseline_errors:
                    results = baseline()
                    self._baseline_errors[own, i] = {
                        output: self._relative(output, results[output])
                        for output in results.keys() & self.truth.keys()
                    }
                if name in self._baseline_errors[own, i]:
                    yield self._baseline_errors[own, i][name]

    def _relative(self, name: str, x: Array) -> Array:
        scale = self._scales[name]
        if name.startswith(GRADIENT):  # autograd adds up parts that are each rounded so
            x = x.astype(numpy_dtype(self.op.result_dtype(self.trial, name)))
        return np.where(scale > 0, self.norms(name, x, self.truth[name]) / scale, 0)

    def _growing_bounds(self, name: str, precision: str) -> Iterator[Array]:
        """The relative error allowed in each tile: before any baseline has run, and after each.
        A baseline counts only in the tiles in which it is accurate itself."""
        known = self._bounds.setdefault((name, precision), [])
        if (name, precision) in self._widest:
            yield from known
            return
        if (stated := self.op.entry_bound(self.trial, name, precision)) is not None:
            self._widest[name, precision] = self.norms(name, stated)
            known.append(np.minimum(self._widest[name, precision], WIDEST_BOUND))
            yield from known
            return
        multiple = GRADIENT_MULTIPLE if name.startswith(GRADIENT) else MULTIPLE
        if not known:
            known.append(np.full_like(self._scales[name], multiple * self._floor(name, precision)))
        yield known[0]
        accurate = widest = known[0]
        for step, errors in enumerate(self._relative_errors(name, precision), 1):
            allowed = multiple * errors
            widest = np.maximum(widest, allowed)
            accurate = np.maximum(accurate, np.where(allowed <= WIDEST_BOUND, allowed, 0))
            if step == len(known):
                # The baselines can be lucky in a tile, so it gets at least their typical error.
                typical = np.median(accurate.reshape(2, -1), axis=1).reshape(2, 1, 1, 1)
                known.append(np.maximum(accurate, typical))
            yield known[step]
        self._widest[name, precision] = np.maximum(widest, known[-1])

    def _floor(self, name: str, precision: str) -> float:
        """Half of the unit roundoff, or all of it if too few elements or tokens average out."""
        unit = max(UNIT_ROUNDOFF[precision], self.op.headroom * UNIT_ROUNDOFF["float32"])
        few = np.count_nonzero(self.truth[name]) < _FEW_ELEMENTS * self._scales[name][0].size
        few |= self.op.extent(self.trial.inputs, "t") < self.op.stretch // 2
        return unit if few else unit / 2

    def _against(self, errors: Errors, bound: Array) -> Miss:
        name, absolute, scale = errors
        if bound.shape != absolute.shape:  # a reading that gives another shape
            bound = np.full(absolute.shape, bound.max())
        negligible = MULTIPLE * _NEGLIGIBLE.get(self.op.result_dtype(self.trial, name), 2.0**-120)
        excess = absolute / (np.where(scale > 0, bound * scale, 0) + negligible)
        at = np.unravel_index(np.argmax(excess), excess.shape)
        relative = float(absolute[at] / scale[at]) if absolute[at] else 0.0
        row, head, stretch = map(int, at[1:])
        where = self._place(name, row, head, stretch, excess.shape[3] - 1)
        # Zeros would pass for a user's result that underflows whole.
        proved = self.trial.family != "user" or not 0 < scale.max() <= negligible
        return Miss(name, float(excess[at]), relative, float(bound[at]), where, proved=proved)

    def _place(self, name: str, row: int, head: int, stretch: int, last: int) -> str:
        axes = self.op.axes_of(name, self.trial.inputs)
        words = [f"{self.op.noun('b')} {row}"] if "b" in axes else []
        if "h" in axes or "g" in axes:
            words.append(f"{self.op.noun('h')} {head}")
        if "t" in axes:
            start, noun = stretch * self.op.stretch, self.op.noun("t")
            tokens = self.truth[name].shape[axes.index("t")]
            stop = tokens if stretch == last else start + self.op.stretch
            words.append(f"{noun}s {start}-{stop - 1}" if stop - start > 1 else f"{noun} {start}")
        return "in " + ", ".join(words) if words else "as a whole"

    def _nan_miss(self, name: str, got: Array, wanted: Array) -> Miss:
        """A NaN may spread within its row and head, or move within its last axis. It may not vanish
        or reach another row or head."""
        due = np.isnan(wanted)
        lost = due & ~np.isnan(got).any(-1, keepdims=True)
        axes = self.op.axes_of(name, self.trial.inputs)
        within = tuple(i for i, axis in enumerate(axes) if axis not in "bhg")
        spread = np.isnan(got) & ~due.any(within, keepdims=True)
        for flaw, found in (("NaN lost", lost), ("NaN spreads", spread)):
            if found.any():
                at = tuple(np.argwhere(found)[0].tolist())
                where = f"is {got[at]:.4g} at {list(at)}, not {wanted[at]:.4g}"
                return Miss(name, np.inf, where=where, flaw=flaw)
        return Miss(name, 0.0, 0.0)
