"""Grades a kernel's outcomes, runs further cases for the diagnosis, and keeps track of which
failures still lack a name."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from lastbit.checker._changes import expected_under, moves_tokens
from lastbit.checker._kernel import one_line, without_bulk
from lastbit.checker._op import Op
from lastbit.checker._readings import Reading
from lastbit.checker._reference import Miss, worst
from lastbit.checker._suite.factors import DRAW, Settings
from lastbit.checker._suite.space import LARGEST, Item
from lastbit.checker._trial import GRADIENT, Arrays, Outcome, Trial

from .grader import Grader

_KERNEL_SECONDS = 90.0
"""Experiments stop once the kernel has spent so long on them: it may compile for each shape. To
that is added ten times as long as the grading took, so that a busy machine loses no names."""
_NEARLY = 16
_SUITE_ELEMENTS = 400_000_000
"""In a suite of more, as at a model's head count, the later cases' true results are not kept."""
_KEPT_ELEMENTS = 2**25
"""The experiments that are kept have at most so many inputs and results, about 0.4 GB in all."""


class Examination:
    def __init__(
        self,
        op: Op,
        outcomes: Sequence[Outcome],
        call: Callable[[Trial], Outcome] | None,
        advance: Callable[[float], None],
    ) -> None:
        """Without `call` there are no experiments, other than those that the outcomes hold."""
        self.op = op
        self.call = call
        self.grader = Grader(op)
        # The cases of a version 1 export include hints, which lie outside the op's domain.
        self.outcomes = [o for o in outcomes if o.trial.family != "hint"]
        self.by_name = {o.trial.name: o for o in outcomes}
        self.reading = op.declared
        """The declared conventions, with the deviations that hold in every case."""
        self._by_settings = {
            _key(o.trial.settings): o for o in self.outcomes if o.trial.settings is not None
        }
        self._experiments: dict[frozenset[Item], Outcome] = {}
        self._seconds_left, start = _KERNEL_SECONDS, time.monotonic()
        self.mishaps: dict[str, str] = {}
        """The checker's own steps that failed, with their errors."""
        self.fresh_cases = 0
        """How many cases beyond the suite have passed."""
        self._as_declared = WeakKeyDictionary[Outcome, dict[str, Miss]]()
        self._as_read = WeakKeyDictionary[Outcome, dict[str, Miss]]()
        self.ill_conditioned: dict[str, str] = {}
        self.judged: list[Outcome] = []
        # Ordinary cases come first, since they show the class that the others are held to.
        in_order = sorted(self.outcomes, key=lambda o: o.trial.family != "ordinary")
        elements = 0
        for i, outcome in enumerate(in_order):
            if not outcome.problem and (why := op.reference(outcome.trial).ill_conditioned):
                self.ill_conditioned[outcome.trial.name] = why
            elif not outcome.problem:
                self.judged.append(outcome)
                elements += outcome.elements
                if worst(self.as_declared(outcome)).excess <= 1 and elements > _SUITE_ELEMENTS:
                    op.reference(outcome.trial).forget_truth()
            advance((i + 1) / len(in_order))
        self._seconds_left += 10 * (time.monotonic() - start)
        self.failing = [o for o in self.judged if worst(self.as_declared(o)).excess > 1]
        """The outcomes that are wrong under the declared conventions."""
        self.wrong = list(self.failing)
        """Those that are wrong under the reading found, too."""
        self.open = self.wrong + [o for o in self.outcomes if o.problem]
        """The failures that no finding accounts for yet."""

    @contextmanager
    def attempting(self, step: str) -> Iterator[None]:
        """For a step that can neither pass nor fail a kernel. A faulty kernel's results may be
        anything, and an error in explaining them must not cost the verdict, which notes it."""
        try:
            yield
        except Exception as error:
            self.mishaps.setdefault(step, one_line(error))

    def explore(self, fresh: Iterable[Outcome]) -> None:
        """Grades further outcomes up to the first failure, and keeps only that."""
        for outcome in fresh:
            if outcome.problem or outcome.overrun or self.is_wrong(outcome):
                self.outcomes.append(outcome)
                self.judged += [] if outcome.problem else [outcome]
                self.failing = [outcome] if self.is_wrong(outcome) else []
                self.wrong = list(self.failing)
                self.open = [outcome] if outcome.problem else list(self.failing)
                return
            self.fresh_cases += 1

    def as_declared(self, outcome: Outcome) -> dict[str, Miss]:
        if outcome not in self._as_declared:
            truth = self.op.reference(outcome.trial).truth
            self._as_declared[outcome] = self._graded(outcome, truth)
        return self._as_declared[outcome]

    def _graded(self, outcome: Outcome, expected: Arrays) -> dict[str, Miss]:
        trial = outcome.trial
        misses = self.grader.misses(outcome, expected, learn=True)
        if trial.settings and any(self.grader.held_tighter(trial, m) for m in misses.values()):
            # The kernel may take a less precise path at this shape, whatever the values.
            control = self.experiment(self.op.space.mild(trial.settings))
            if control and not control.problem:
                self.misses(control)
                misses = self.grader.misses(outcome, expected)
        return misses

    def misses(self, outcome: Outcome) -> dict[str, Miss]:
        """Under the reading found."""
        declared = self.as_declared(outcome)
        if self.reading is self.op.declared or worst(declared).excess <= 1:
            return declared
        if outcome not in self._as_read:
            self._as_read[outcome] = self.under(outcome, self.reading, learn=True)
        return self._as_read[outcome]

    def under(self, outcome: Outcome, reading: Reading, *, learn: bool = False) -> dict[str, Miss]:
        """The forward results under another reading. A deviation can change the gradients and
        leave the results alone, so they are not judged."""
        trial, declared = outcome.trial, self.as_declared(outcome)
        in_pieces = trial.cuts and moves_tokens(reading)  # the model makes one call
        if in_pieces or self.op.undefined(trial, reading):
            return {}
        expected = expected_under(self.op, trial, reading)
        if not expected:
            return declared
        truth = self.op.reference(trial).truth
        if worst(declared).excess > 1 and _diverges(expected, truth) and trial.family != "nan":
            return {}  # every arithmetic then diverges in its own way
        misses = self._graded(outcome, expected) if learn else self.grader.misses(outcome, expected)
        for name, miss in misses.items():
            # The bound was made for the oracle's values, so it is enough to come near it, if the
            # reading removes nearly all of the error.
            if 1 < miss.excess < _NEARLY and miss.error < min(0.05, declared[name].error / 10):
                misses[name] = miss._replace(excess=1.0)
        return misses

    def miss(self, outcome: Outcome) -> Miss:
        """The worst output, of the forward ones if any is wrong."""
        misses = self.misses(outcome)
        forward = worst({n: miss for n, miss in misses.items() if not n.startswith(GRADIENT)})
        return forward if forward.excess > 1 else worst(misses)

    def is_wrong(self, outcome: Outcome) -> bool:
        if outcome.problem or self.op.reference(outcome.trial).ill_conditioned:
            return False
        return self.miss(outcome).excess > 1

    def expected(self, outcome: Outcome) -> Arrays:
        """The results under the reading found."""
        truth = self.op.reference(outcome.trial).truth
        if self.reading is self.op.declared:
            return truth
        return truth | expected_under(self.op, outcome.trial, self.reading)

    def adopt(self, reading: Reading) -> None:
        self.reading = reading
        self._as_read.clear()
        self.wrong = [o for o in self.failing if self.is_wrong(o)]
        self.open = [o for o in self.open if o.problem or o in self.wrong]

    def experiment(self, settings: Settings) -> Outcome | None:
        """The kernel on the case with these settings, if there is one and it can be run."""
        space = self.op.space
        settings = space.departures(settings)
        if known := self._by_settings.get(key := _key(settings)) or self._experiments.get(key):
            return known
        if not space.allows(settings):
            return None
        if self.call is None:
            undrawn = {name: value for name, value in settings.items() if name != DRAW}
            return self._by_settings.get(_key(space.departures(space.fitted(undrawn) or undrawn)))
        too_large = space.cost(settings) > LARGEST or settings.get("layout") == "far"
        if too_large or self._seconds_left < 0:
            return None
        trial = self.op.case(settings)
        start = time.monotonic()
        outcome = self.call(trial)
        self._seconds_left -= time.monotonic() - start
        self._keep(key, outcome := without_bulk(self.op, outcome))
        return outcome

    def _keep(self, key: frozenset[Item], outcome: Outcome) -> None:
        """To make room, the oldest of the large experiments goes."""
        kept = self._experiments
        while sum(o.elements for o in kept.values()) > _KEPT_ELEMENTS:
            mean = _KEPT_ELEMENTS / len(kept)
            del kept[next(old for old, o in kept.items() if o.elements >= mean)]
        kept[key] = outcome

    def passing(self) -> list[Outcome]:
        """Of the suite and of the experiments so far, under the reading found."""
        graded = [o for o in list(self._as_declared) if o.trial.family != "nan"]
        return [o for o in graded if self.miss(o).excess <= 1]

    def family(self, name: str, among: Iterable[Outcome]) -> list[Outcome]:
        return [o for o in among if o.trial.family == name]

    def settle(self, outcomes: Iterable[Outcome]) -> None:
        settled = set(outcomes)
        self.open = [o for o in self.open if o not in settled]


def _key(settings: Settings) -> frozenset[Item]:
    return frozenset(settings.items())


def _diverges(expected: Arrays, truth: Arrays) -> bool:
    def largest(arrays: Arrays) -> float:
        return max(float(np.nan_to_num(np.abs(x).max(), nan=np.inf)) for x in arrays.values())

    return largest(expected) > 1e3 * largest(truth)
