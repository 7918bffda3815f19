"""What stands in the place of the true results: zeros, an input, true results that belong
elsewhere, or true ones times a factor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations, islice

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._changes import expected_under
from lastbit.checker._grading.bias import gain
from lastbit.checker._grading.examination import Examination
from lastbit.checker._op import Label
from lastbit.checker._trial import Outcome

from .symptoms import GLARING, nouns_of, plural, wrong_elements

_ENOUGH = 8
"""So many elements do not agree by chance."""
_SHOWN = 6
_MOST_SLICES = 1024


def labels(examination: Examination, outcome: Outcome) -> list[Label]:
    """The first description that fits the worst output, if any does."""
    miss = examination.miss(outcome)
    if miss.flaw or miss.error < GLARING:
        return []
    got = outcome.results[miss.output].astype(np.float64)
    result = _Result(examination, outcome, miss.output, got)
    if not result.wrong.any():
        return []
    tests = (result.unwritten, result.scaled, result.reordered, result.moved, result.by_vector)
    return list(islice(chain.from_iterable(test() for test in tests), 1))


@dataclass
class _Result:
    examination: Examination
    outcome: Outcome
    name: str
    got: Array

    @cached_property
    def expected(self) -> dict[str, Array]:
        return self.examination.expected(self.outcome)

    @property
    def wanted(self) -> Array:
        return self.expected[self.name]

    @cached_property
    def wrong(self) -> Array:
        return wrong_elements(self.got, self.wanted)

    def _noun(self, axis: int) -> str:
        return nouns_of(self.examination.op, self.name, self.outcome.trial.inputs)[axis]

    def unwritten(self) -> Iterator[Label]:
        found, text = self.got[self.wrong], f"The wrong elements of {self.name} are"
        if (found == found[0]).all() and (len(found) >= _ENOUGH or not found[0]):
            yield Label("indexing", "not written", f"{text} all {found[0]:.5g}")
        for name, x in self.outcome.trial.inputs.items():
            alike = np.shape(x) == self.got.shape
            if alike and np.array_equal(x[self.wrong].astype(np.float64), found):
                yield Label("indexing", "not written", f"{text} those of the input {name}")

    def scaled(self) -> Iterator[Label]:
        got, wanted = self.got[self.wrong], self.wanted[self.wrong]
        if len(got) > _ENOUGH and (factor := gain(got, wanted)) and _near(got, factor * wanted):
            text = f"The wrong elements of {self.name} are {factor:.4g} times the true ones"
            yield Label("formula", "scaled in part", text)

    def reordered(self) -> Iterator[Label]:
        """Whether it is the true result with two axes swapped, and then only reshaped."""
        for first, second in combinations(range(self.got.ndim), 2):
            swapped = self.wanted.swapaxes(first, second)
            unswapped = self.wanted.reshape(swapped.shape).swapaxes(first, second)
            if _near(self.got, swapped.reshape(self.got.shape)) or _near(self.got, unswapped):
                text = (
                    f"{self.name} has the true values, laid out as if its {self._noun(first)} and "
                    f"{self._noun(second)} axes ({first} and {second}) were swapped"
                )
                yield Label("indexing", "result layout", text)

    def moved(self) -> Iterator[Label]:
        for axis in range(self.got.ndim):
            yield from self._permuted(axis)
        at = tuple(np.argwhere(self.wrong.any(-1))[0].tolist())
        lanes = self.wrong[at]
        for name, x in self.expected.items():
            if lanes.sum() < _ENOUGH or x.shape[-1:] != lanes.shape:
                continue
            distances = np.linalg.norm(x[..., lanes] - self.got[at][lanes], axis=-1)
            source = np.unravel_index(np.argmin(distances), distances.shape)
            if _near(self.got[at][lanes], x[source][lanes]):
                text = (
                    f"The wrong lanes of {self.name}{list(at)} are those of "
                    f"{name}{list(map(int, source))}"
                )
                yield Label("indexing", "misplaced" if name == self.name else "cross-wired", text)

    def _permuted(self, axis: int) -> Iterator[Label]:
        """Whether each wrong slice along an axis is another slice of the true result."""
        length = self.got.shape[axis]
        got, wanted, wrong = (
            np.moveaxis(x, axis, 0).reshape(length, -1) for x in (self.got, self.wanted, self.wrong)
        )
        slices, columns = np.flatnonzero(wrong.any(1)), wrong.any(0)
        if length > _MOST_SLICES or columns.sum() < _ENOUGH:
            return
        got, wanted = got[slices][:, columns], wanted[:, columns]
        sources = (np.square(wanted).sum(1) - 2 * got @ wanted.T).argmin(1)
        if (sources != slices).all() and _near(got, wanted[sources]):
            noun = plural(self._noun(axis))
            text = (
                f"In {self.name}, the {noun} {_listed(slices)} (axis {axis}) hold the true results "
                f"of the {noun} {_listed(sources)}"
            )
            yield Label("indexing", f"{noun} misplaced", text)

    def by_vector(self) -> Iterator[Label]:
        """A wrong norm or gate leaves each vector's direction right. Doubling each input in turn
        shows what the factor depends on."""
        examination, trial = self.examination, self.outcome.trial
        if (factors := _vector_factors(self.got, self.wanted)) is None:
            return
        text = (
            f"Each vector of {self.name} has the right direction and the wrong length, as from a "
            f"wrong norm or gate: {factors.min():.3g} to {factors.max():.3g} times the true one"
        )
        for name, x in trial.inputs.items():
            if examination.call and isinstance(x, np.ndarray) and x.dtype.kind not in "iub":
                doubled = replace(trial, inputs=trial.inputs | {name: x + x})
                true = expected_under(examination.op, doubled, examination.reading)
                if self.name not in true:  # a reading gives no gradients
                    break
                got = examination.call(doubled).results.get(self.name)
                after = _vector_factors(got, true[self.name])
                power = 0 if after is None else np.median(np.log2(np.abs(after / factors)))
                if abs(power) > 0.1:
                    text += f"; that factor goes as the size of {name} to the power {power:.2g}"
        yield Label("formula", "vector lengths", text)


def _vector_factors(got: Array | None, wanted: Array) -> Array | None:
    """If each vector along the last axis is the true one times a factor, those factors."""
    if got is None or got.shape != wanted.shape or got.shape[-1] < _ENOUGH:
        return None
    got = got.astype(np.float64)
    factors = (got * wanted).sum(-1) / (wanted * wanted).sum(-1)
    return factors if _near(factors[..., None] * wanted, got) else None


def _near(got: Array, wanted: Array) -> bool:
    return bool(np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted))


def _listed(indices: Array) -> str:
    return ", ".join(map(str, indices[:_SHOWN])) + ", ..." * (len(indices) > _SHOWN)
