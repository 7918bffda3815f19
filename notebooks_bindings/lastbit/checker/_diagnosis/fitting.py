"""Finds what a kernel computes in place of the op: the reading under which its results are right.

A reading is claimed only on evidence that chance cannot give. Under it, a result of random values
that was clearly wrong comes within the bound, and does so again on fresh values.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker import _changes
from lastbit.checker._grading.examination import Examination
from lastbit.checker._readings import Alternative, Fit, Reading
from lastbit.checker._reference import Errors, Miss, worst
from lastbit.checker._suite.factors import DRAW
from lastbit.checker._trial import GRADIENT, Arrays, Outcome

from .trigger import Trigger

_CLEARLY = 2.0
_WORK = 130_000_000
"""The elements that the models of one search may go through."""
_FLOAT32_NOISE = 1e-5
_NOTHING = np.empty(0)
_STEPS = 12
_SAMPLE = 12
_LETTERS = {"rows": "b", "heads": "h", "tokens": "t"}


class Explanation(NamedTuple):
    alternatives: tuple[Alternative, ...]
    reading: Reading
    witness: Outcome
    everywhere: bool
    """False if cases that pass refute it, so that it holds only under the trigger."""


def _with(reading: Reading, alternatives: Sequence[Alternative]) -> Reading:
    return {**reading, **{alternative.entry: alternative.value for alternative in alternatives}}


class _Witness:
    """A failing outcome on which readings are tried."""

    def __init__(self, examination: Examination, outcome: Outcome) -> None:
        self.examination = examination
        self.outcome = outcome
        misses = {
            n: m for n, m in examination.misses(outcome).items() if not n.startswith(GRADIENT)
        }
        self.right = {name for name, miss in misses.items() if miss.excess <= 1}
        self.wrong = [name for name, miss in misses.items() if _can_be_fitted(miss)]
        self.biased = bool(self.wrong) and all(misses[name].flaw == "bias" for name in self.wrong)
        self.models_left = max(_WORK // outcome.elements, 40)
        self._before = self._errors(examination.expected(outcome))

    def expected(self, reading: Reading) -> Arrays:
        self.models_left -= 1
        with self.examination.attempting("try some readings"):
            return _changes.expected_under(self.examination.op, self.outcome.trial, reading)
        return {}

    def _errors(self, expected: Arrays) -> dict[str, float]:
        """Each output's relative error, as a mean over its tiles."""
        reference, found = self.examination.op.reference(self.outcome.trial), {}
        for name in (*self.right, *self.wrong):
            errors = reference.errors(
                name, self.outcome.results[name], expected.get(name, _NOTHING)
            )
            if isinstance(errors, Errors):
                found[name] = float(np.mean(errors.absolute[0] / errors.scale[0].clip(1e-300)))
            else:
                found[name] = 0.0 if errors.excess <= 1 else math.inf
        return found

    def cured(self, expected: Arrays) -> int:
        """How many wrong outputs are right against these; 0 if a right one gets worse. A loose
        class admits many readings, so the error must also shrink."""
        if not expected:
            return 0
        before, after = self._before, self._errors(expected)
        if any(after[name] > 4 * before[name] + _FLOAT32_NOISE for name in self.right):
            return 0
        share = 0.9 if self.biased else 0.6
        nearer = {name: expected[name] for name in self.wrong if after[name] < share * before[name]}
        misses = self.examination.grader.misses(self.outcome, nearer)
        return sum(miss.excess <= 1 and miss.proved for miss in misses.values())

    def residual(self, expected: Arrays) -> Array | None:
        """That of the last wrong output, which the fewest faults reach. Each of its vectors counts
        alike, however small it is."""
        got, wanted = self.outcome.results[self.wrong[-1]], expected.get(self.wrong[-1])
        if wanted is None or wanted.shape != got.shape:
            return None
        got = got.astype(np.float64)
        size = np.abs(got).max(-1, keepdims=True)
        residual = ((got - wanted) / np.where(size > 0, size, size.max() or 1)).ravel()
        return residual if np.isfinite(residual).all() else None

    def distance(self, expected: Arrays) -> float:
        residual = self.residual(expected)
        return math.inf if residual is None else float(np.linalg.norm(residual))

    def fitted(self, base: Reading, fit: Fit) -> Alternative | None:
        """By Gauss-Newton steps on the number's logarithm."""

        def expected(number: float) -> Arrays:
            return self.expected(_with(base, [fit.alternative(number)]))

        distance, number = min((self.distance(expected(x)), float(x)) for x in fit.starts)
        for _ in range(_STEPS):
            here, near = (self.residual(expected(number * x)) for x in (1, 1.0001))
            if here is None or near is None or not (slope := (near - here) / 1e-4).any():
                return None
            step = float(np.clip(-np.vdot(slope, here) / np.vdot(slope, slope), -3, 3))
            for tried in (number * math.exp(step / 4**i) for i in range(4)):
                if (after := self.distance(expected(tried))) < distance:
                    break
            improved = after < 0.99 * distance
            distance, number = min((distance, number), (after, tried))
            if not improved:
                break
        without = self.distance(self.expected(base))
        if here is None or not distance < 0.9999 * without:
            return None
        # The number with the fewest digits that fits about as well is the one that was typed.
        slack = min(0.2 * distance + 1e-7 * math.sqrt(len(here)), 0.03 * (without - distance))
        for digits in range(1, 8):
            typed = float(f"{number:.{digits}g}")
            if self.distance(expected(typed)) <= distance + slack:
                return fit.alternative(typed)
        return fit.alternative(number)


def _can_be_fitted(miss: Miss) -> bool:
    return miss.flaw in ("bias", "shape") or (not miss.flaw and miss.excess > 1)


class _Search:
    def __init__(self, examination: Examination, trigger: Trigger) -> None:
        self.examination = examination
        self.trigger = trigger
        self.op = examination.op

    def _candidates(self, witness: _Witness) -> list[Iterable[Alternative | Fit]]:
        """In groups, the more telling first."""
        outcome = witness.outcome
        edges = {
            _LETTERS[c.factor]: c.edge
            for c in self.trigger.conditions
            if c.edge > 1 and c.factor in _LETTERS
        }
        own = [*_changes.at_edges(self.op, outcome, edges), *self.op.alternatives(outcome)]
        shared = list(_changes.anywhere(self.op, outcome))
        likely = itertools.filterfalse(_changes.is_rare, shared)
        return [
            [x for x in group if isinstance(x, kind)]
            for group in (own, list(likely), list(filter(_changes.is_rare, shared)))
            for kind in ((Fit,) if witness.biased else (Alternative, Fit))
        ]

    def _is_new(self, alternative: Alternative, base: Reading) -> bool:
        declared = self.op.declared.get(alternative.entry)
        return base.get(alternative.entry) == declared != alternative.value

    def _tried(
        self, witness: _Witness, first: tuple[Alternative, ...] = ()
    ) -> dict[tuple[Alternative, ...], tuple[int, float]]:
        """For each alternative on top of the `first`: the outputs cured, and the distance left."""
        base, scores = _with(self.examination.reading, first), {}
        for group in self._candidates(witness):
            for candidate in itertools.takewhile(lambda _: witness.models_left > 0, group):
                found = witness.fitted(base, candidate) if isinstance(candidate, Fit) else candidate
                if found and self._is_new(found, base):
                    expected = witness.expected(_with(base, [found]))
                    scores[(*first, found)] = witness.cured(expected), witness.distance(expected)
            if any(cured == len(witness.wrong) for cured, _ in scores.values()):
                break
        return scores

    def _conventions_together(self, witness: _Witness) -> Iterator[tuple[Alternative, ...]]:
        """Conventions often differ several at a time, and then none helps alone."""
        entries: dict[str, list[Alternative]] = {}
        for found in self.op.alternatives(witness.outcome):
            if isinstance(found, Fit) or found.kind != "convention":
                continue
            if self._is_new(found, self.examination.reading):
                entries.setdefault(found.entry, []).append(found)
        for count in (2, 3):
            for chosen in itertools.combinations(entries.values(), count):
                yield from itertools.product(*chosen)

    def fitting(self, witness: _Witness) -> list[tuple[Alternative, ...]]:
        """The sets of alternatives that put most of the witness right."""
        reading = self.examination.reading
        scores = self._tried(witness)
        cured = {found: count for found, (count, _) in scores.items()}
        if not any(cured.values()):
            for found in self._conventions_together(witness):
                cured[found] = witness.cured(witness.expected(_with(reading, found)))
        if not any(cured.values()) and scores:
            nearest = min(scores, key=lambda found: scores[found][1])
            if scores[nearest][1] < 0.6 * witness.distance(witness.expected(reading)):
                cured = {
                    found: count for found, (count, _) in self._tried(witness, nearest).items()
                }
        # Of those that fit about as closely as any, the ones that cure most.
        curing = [found for found, count in cured.items() if count]
        distances = {x: witness.distance(witness.expected(_with(reading, x))) for x in curing}
        limit = (1.1 if witness.biased else 1.5) * min(distances.values(), default=0)
        close = [x for x in curing if distances[x] <= limit + _FLOAT32_NOISE]
        return [x for x in close if cured[x] == max(map(cured.__getitem__, close))]

    def _again(self, outcome: Outcome) -> _Witness | None:
        """The same case with fresh values, if it fails too."""
        if outcome.trial.settings is None:
            return None
        draw = int(outcome.trial.settings.get(DRAW, 0)) + 5000
        again = self.examination.experiment({**outcome.trial.settings, DRAW: draw})
        if again is None or not self.examination.is_wrong(again):
            return None
        witness = _Witness(self.examination, again)
        return witness if witness.wrong else None

    def _holds_on(self, outcomes: Sequence[Outcome], reading: Reading, excess: float) -> int:
        return sum(worst(self.examination.under(o, reading)).excess <= excess for o in outcomes)

    def _shares_trigger(self, outcome: Outcome) -> bool:
        settings = outcome.trial.settings
        usable = settings is not None and not outcome.problem
        return usable and self.trigger.matches(self.op.space.full(settings or {}))

    def explanation(self, outcome: Outcome) -> Explanation | None:
        examination = self.examination
        witness = _Witness(examination, outcome)
        if not witness.wrong or not (fitting := self.fitting(witness)):
            return None
        readings = {found: _with(examination.reading, found) for found in fitting}
        if again := self._again(outcome):
            readings = {found: x for found, x in readings.items() if again.cured(again.expected(x))}
        if not readings:
            return None
        passing = _sample(examination.passing(), 3 * _SAMPLE)
        best = next(iter(readings))
        if len(readings) > 1:
            failing = _sample([o for o in examination.open if not o.problem], _SAMPLE)
            scores = {
                found: self._holds_on([*failing, *passing[::3]], reading, 1)
                for found, reading in itertools.islice(readings.items(), _SAMPLE)
            }
            best = max(scores, key=scores.__getitem__)
            # Of two spellings of one number, the shorter is the one that was meant.
            tied = [x for x in scores if scores[x] == scores[best] and x[0].entry == best[0].entry]
            best = min(tied, key=lambda x: sum(map(str.isdigit, str(x[0].value))))
        everywhere = self._holds_on(passing, readings[best], _CLEARLY) == len(passing)
        if not everywhere:  # it must then account for its trigger, and not for one case of it
            alike = _sample([o for o in examination.wrong if self._shares_trigger(o)], _SAMPLE)
            reduced = _Witness(examination, self.trigger.reduced)
            if 2 * self._holds_on(alike, readings[best], _CLEARLY) < len(alike):
                return None
            if not reduced.cured(reduced.expected(readings[best])):
                return None
        return Explanation(best, readings[best], outcome, everywhere)


def _sample(outcomes: Sequence[Outcome], count: int) -> list[Outcome]:
    """Small ones, from all over the list and from its end, where the latest experiments are."""
    usable = [o for o in outcomes if not o.trial.backward and o.trial.family != "nan"]
    small = [o for o in usable if o.elements <= 600_000]
    spread = small[:: max(1, 2 * len(small) // count)]
    return list(dict.fromkeys([*spread, *small[-count // 2 :]]))


def explain(examination: Examination, trigger: Trigger) -> Explanation | None:
    search = _Search(examination, trigger)
    if found := search.explanation(trigger.compact):
        return found
    # Several faults spoil the compact case, and the minimal one may show one of them alone. Much
    # coincides in so small a case, so a reading from there counts only if no case refutes it.
    if trigger.minimal is not trigger.compact:
        found = search.explanation(trigger.minimal)
    return found if found and found.everywhere else None
