"""Which inputs a wrong result depends on. Some of a case's values are drawn anew, and what changes
in the kernel's results is compared with what changes in the true ones."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from lastbit._base.arrays import FLOAT_DTYPES, Array
from lastbit.checker._changes import expected_under
from lastbit.checker._grading.examination import Examination
from lastbit.checker._op import Label, ranges
from lastbit.checker._suite.factors import DRAW
from lastbit.checker._trial import GRADIENT, Outcome

from .symptoms import nouns_of, plural

_OTHER_DRAW = 4999
_MOST_ELEMENTS = 2**20
_SHOWN = 2
_NOTICEABLE = 0.02
"""A change of this share of a result's size is none of rounding."""


def labels(examination: Examination, outcome: Outcome) -> list[Label]:
    trial = outcome.trial
    usable = examination.call and trial.settings is not None
    if not usable or trial.family == "nan" or outcome.elements > _MOST_ELEMENTS:
        return []
    experiments = _Experiments(examination, outcome)
    whole = list(experiments.on_whole_inputs())
    return list(islice(whole or experiments.on_parts(), _SHOWN))


class _Experiments:
    def __init__(self, examination: Examination, outcome: Outcome) -> None:
        self.examination, self.op, self.trial = examination, examination.op, outcome.trial
        self.output = examination.miss(outcome).output
        self.got = outcome.results.get(self.output)
        self.wanted = examination.expected(outcome)[self.output]
        other = self.op.case({**(self.trial.settings or {}), DRAW: _OTHER_DRAW}).inputs
        self.fresh = {
            name: other[name]
            for name, x in self.trial.inputs.items()
            if isinstance(x, np.ndarray) and x.dtype.name in FLOAT_DTYPES
            if getattr(other.get(name), "shape", ()) == x.shape
        }

    def _changes(self, inputs: Mapping[str, Array]) -> tuple[Array, Array] | None:
        """With these inputs, how far each element moves in the kernel's result and in the true
        one, as a share of that result's RMS."""
        assert self.examination.call
        trial = replace(self.trial, inputs=self.trial.inputs | dict(inputs))
        got = self.examination.call(trial).results.get(self.output)
        if self.output.startswith(GRADIENT):
            wanted = self.op.truth(trial)[self.output]
        else:
            wanted = expected_under(self.op, trial, self.examination.reading).get(self.output)
        if any(getattr(x, "shape", ()) != self.wanted.shape for x in (self.got, got, wanted)):
            return None
        moves = _move(self.got, got), _move(self.wanted, wanted)
        return moves if np.isfinite(moves).all() else None

    def on_whole_inputs(self) -> Iterator[Label]:
        for name, x in self.fresh.items():
            if changes := self._changes({name: x}):
                moved, due = changes
                if moved.max() > _NOTICEABLE and not due.any():
                    text = f"{self.output} changes with {name}, on which it should not depend"
                    yield Label("indexing", "cross-wired", text)
                elif due.max() > _NOTICEABLE and not moved.any():
                    text = f"{self.output} does not change with {name} at all"
                    yield Label("formula", f"{name} ignored", text)

    def on_parts(self) -> Iterator[Label]:
        """One row, head, token or lane of one input at a time."""
        for name, fresh in self.fresh.items():
            for axis, noun in enumerate(nouns_of(self.op, name, self.trial.inputs)[: fresh.ndim]):
                if (length := fresh.shape[axis]) == 1:
                    continue
                for index in dict.fromkeys((1, length - 1, 0)):
                    x = self.trial.inputs[name].copy()
                    np.moveaxis(x, axis, 0)[index] = np.moveaxis(fresh, axis, 0)[index]
                    part = f"{noun} {index} of {name}"
                    if (changes := self._changes({name: x})) and (
                        label := self._astray(part, *changes)
                    ):
                        yield label
                        break

    def _astray(self, part: str, moved: Array, due: Array) -> Label | None:
        if due.max() > _NOTICEABLE and not moved.any():
            return Label("indexing", "input unread", f"{self.output} does not change with {part}")
        for axis, noun in enumerate(map(plural, nouns_of(self.op, self.output, self.trial.inputs))):
            others = tuple(i for i in range(moved.ndim) if i != axis)
            reached = np.flatnonzero(moved.max(others) > _NOTICEABLE)
            owed = np.asarray(due.any(others))
            if owed.any() and not owed[reached].all():
                text = (
                    f"A change in {part} reaches the {noun} {ranges(reached)} of {self.output} "
                    f"(axis {axis}), and should reach only {ranges(np.flatnonzero(owed))}"
                )
                return Label("indexing", f"{noun} mixed", text)
        return None


def _move(before: Array, after: Array) -> Array:
    before, after = before.astype(np.float64), after.astype(np.float64)
    return np.abs(after - before) / (np.sqrt(np.mean(before * before)) or 1)
