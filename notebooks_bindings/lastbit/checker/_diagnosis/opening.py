"""Before the suite, finds the conventions that decide how its inputs must be made.

A kernel with another layout of the state cannot even be called on most cases. So once such a
convention is found, the suite is made in it, and can go on to find the kernel's other faults.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lastbit.checker._grading.examination import Examination
from lastbit.checker._op import Op
from lastbit.checker._readings import Alternative, Open
from lastbit.checker._reference import GROSS
from lastbit.checker._trial import Fault, Outcome, Trial

from .diagnose import declaration
from .trigger import COMPACT


class Opening(NamedTuple):
    op: Op
    """With the conventions found declared."""
    faults: Sequence[Fault]
    examination: Examination
    """The one under the user's own contract, in which the faults showed."""


def _redeclared(op: Op, alternatives: Sequence[Alternative]) -> Op:
    values = dict(op.contract.conventions) | {x.entry: x.value for x in alternatives}
    conventions = sorted(item for item in values.items() if item[1] != op.standard[item[0]])
    return type(op)(replace(op.contract, conventions=tuple(conventions)))


def _other_forms(op: Op, plain: Outcome) -> Iterator[tuple[Alternative, ...]]:
    """Those that differ in one convention come first."""
    known = {(x.entry, x.value): x for x in op.alternatives(plain) if isinstance(x, Alternative)}

    def alternatives(entry: str) -> Iterator[Alternative]:
        values = op.conventions[entry]
        for value in () if isinstance(values, Open) else values:
            text = f"It takes its inputs in the form {entry}={value!r}"
            unnamed = Alternative(entry, value, "convention", entry, text)
            if value != op.declared[entry]:
                yield known.get((entry, value), unnamed)

    for count in (1, 2, 3):
        for entries in itertools.combinations(op.forms, count):
            yield from itertools.product(*map(alternatives, entries))


def opening(op: Op, call: Callable[[Trial], Outcome]) -> Opening:
    plain = call(op.case({}, keep=True))
    examination = Examination(op, [plain], call, lambda _: None)
    miss = None if plain.problem else examination.miss(plain)
    if not plain.refused and (miss is None or miss.error <= GROSS):
        return Opening(op, (), examination)
    # If it raises, it may be for the length, so the other forms get the same one.
    small = {} if miss is None else {n: x for n, x in COMPACT.items() if n in op.space.sizes}
    small = small if op.space.allows(small) else {}
    best: tuple[Alternative, ...] = ()
    most = 0 if miss is None else _outputs_right(op, call(op.case(small)))
    for found in _other_forms(op, plain):
        other = _redeclared(op, found)
        if (outcome := call(other.case(small))).fatal or most == len(op.outputs):
            break
        if (right := _outputs_right(other, outcome)) > most:
            best, most = found, right
    seen = f"On {plain.trial.name}, {plain.error or miss}. Called in that form, it is right"
    seen += "" if most == len(op.outputs) else " in part"
    faults = [
        Fault("conventions", x.kind, x.name, f"{x.text}. {seen}. {declaration(best)}", plain.trial)
        for x in best
    ]
    return Opening(_redeclared(op, best) if best else op, faults, examination)


def _outputs_right(op: Op, outcome: Outcome) -> int:
    if outcome.problem:
        return 0
    trial = outcome.trial
    misses = op.reference(trial).misses(outcome.results, op.sound_class(trial.dtype))
    return sum(miss.excess <= 1 for miss in misses.values())
