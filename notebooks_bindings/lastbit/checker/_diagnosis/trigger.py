"""Finds what triggers a failure, by changing one factor at a time until the kernel is right.

A factor is blamed only if taking it away cures the failure.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from lastbit.checker._grading.examination import Examination
from lastbit.checker._suite.factors import Blame, Choice, Level, Setting, Settings, Size
from lastbit.checker._suite.space import SMALL
from lastbit.checker._trial import Outcome

CLEAR = 4.0
"""A failure by less than this factor can come and go with the random values."""
_BLOCKS = (2, 4, 8, 16, 32, 64, 128, 256)
_LONGEST_CHUNK = 256
# A witness of these sizes has enough different values to tell readings apart.
COMPACT = {"rows": 2, "heads": 2, "tokens": 16}

# Which condition names the finding: the one with the lowest rank.
HARD_VALUE, OPTION, SIZE, PART_OF_THE_OP = range(4)


class Condition(NamedTuple):
    factor: str
    text: str
    rank: int
    blame: Blame | None
    holds: Callable[[Setting], bool]
    features: tuple[str, ...] = ()
    edge: int = 0
    """The largest size that is right, if every larger one is wrong."""


@dataclass
class Trigger:
    """`reduced` is usual in all that the failure does not need. `minimal` is as simple as can be.
    `compact` lies between them: small, with every part of the op in use."""

    reduced: Outcome
    compact: Outcome
    minimal: Outcome
    conditions: list[Condition] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    """What is unusual about the case, and could not be taken away."""

    def matches(self, settings: Settings) -> bool:
        """`settings` has a value for every factor."""
        return all(condition.holds(settings[condition.factor]) for condition in self.conditions)

    def __str__(self) -> str:
        needed = [c.text for c in self.conditions if c.rank != SIZE]
        clauses = [f"wrong only {', and '.join(needed)}"] if needed else []
        clauses += [c.text for c in self.conditions if c.rank == SIZE]
        sentences = [f"It is {'; '.join(clauses)}."] if clauses else []
        if self.untested:
            sentences.append(f"The failure may also depend on running {', '.join(self.untested)}.")
        return " ".join(sentences)


def problem_type(outcome: Outcome) -> tuple[str, str]:
    return outcome.problem, outcome.error.partition(":")[0] if outcome.problem == "raises" else ""


class Bisection:
    """Walks from one failing case toward the usual one, and then toward the simplest."""

    def __init__(self, examination: Examination, start: Outcome) -> None:
        self.examination = examination
        self.space = examination.op.space
        self.start = start
        self.current = start
        self.conditions: list[Condition] = []
        self._cured_by: dict[str, bool | None] = {}

    @property
    def settings(self) -> Settings:
        return self.space.full(self.current.trial.settings or {})

    def reduce(self) -> Settings:
        """Puts back each factor that the failure does not need. The second pass tries those again
        that another factor had tied."""
        if self.start.trial.settings is None:
            return self.settings
        for _ in range(2):
            unusual = [n for n, usual in self.space.usual.items() if self.settings[n] != usual]
            for name in sorted(unusual, key=self._cost_without):
                # A case that must be large stays small on its other axes, which are surveyed later.
                dearer = self._cost_without(name) > max(4 * SMALL, self.space.cost(self.settings))
                if not (dearer and name in self.space.sizes):
                    self._cured_by[name] = self._cures({name: self.space.usual[name]})
        return self.settings

    def trigger(self) -> Trigger:
        reduced = self.current
        if self.start.trial.settings is None:
            return Trigger(reduced, reduced, reduced)
        untested = []
        needed = {name for _, level in self.space.levels(self.settings) for name in level.needs}
        for choice, level in list(self.space.levels(self.settings)):
            if self._cured_by[choice.name]:
                self.conditions.append(self._level_condition(choice))
            elif self._cured_by[choice.name] is None and choice.name not in needed:
                untested.append(level.text)
        if not self.space.hard(self.settings) and not self._cured_by.get("size"):
            self._survey_other_sizes()
        # A bias shows only in a large enough sample, which is no property of the fault.
        biased = not reduced.problem and self.examination.miss(reduced).flaw == "bias"
        for size in sorted(self.space.sizes.values(), key=self._relative_size):
            if not biased or self.settings[size.name] != size.usual:
                self._survey(size, least=size.usual if biased else 0)
        smallest = self.current
        larger = {n: x for n, x in COMPACT.items() if int(self.settings.get(n, x)) < x}
        for name, value in larger.items():
            if self.space.cost({**self.settings, name: value}) <= SMALL:
                self._cures({name: value})
        compact, self.current = self.current, smallest
        for name, choice in self.space.choices.items():
            simpler = choice.simplest and self.settings[name] == choice.usual != choice.simplest
            if simpler and not biased and self._cures({name: choice.simplest}):
                usual = choice.levels[0]
                holds = choice.simplest.__ne__
                self.conditions.append(
                    Condition(name, usual.text, PART_OF_THE_OP, usual.blame, holds, usual.features)
                )
        # Many a fault needs a second row, head or token, so another size says more of it.
        conditions = sorted(self.conditions, key=lambda x: (x.rank, x.edge == 1))
        return Trigger(reduced, compact, self.current, conditions, untested)

    def _cost_without(self, name: str) -> float:
        return self.space.cost({**self.settings, name: self.space.usual[name]})

    def _relative_size(self, size: Size) -> bool:
        """Sizes above the usual are surveyed last, once the others are small."""
        return int(self.settings[size.name]) > size.usual

    def _run(self, changes: Settings) -> tuple[Outcome, float] | None:
        """The outcome, and how badly it fails in the way that the start does."""
        outcome = self.examination.experiment({**self.settings, **changes})
        if outcome is None:
            return None
        if outcome.problem:
            same = problem_type(outcome) == problem_type(self.start)
            return (outcome, math.inf) if same else None
        if self.start.problem:
            return outcome, 0.0
        if self.examination.op.reference(outcome.trial).ill_conditioned:
            return None
        return outcome, self.examination.miss(outcome).excess

    def _error(self, outcome: Outcome) -> float:
        if self.start.problem:
            return float(bool(outcome.problem))
        return self.examination.miss(outcome).error if self.examination.misses(outcome) else 0

    def _is_clear(self, outcome: Outcome, excess: float) -> bool:
        """Whether it fails by enough, or by about as much as the current case, to go on from it."""
        if excess <= 1 or self.start.problem:
            return excess > 1
        now = self.examination.miss(self.current)
        if now.flaw == "not finite" != self.examination.miss(outcome).flaw:
            return False
        return excess > min(CLEAR, now.excess / 2) or self._error(outcome) >= now.error

    def _cures(self, changes: Settings) -> bool | None:
        """None if that cannot be tried. The change is kept if the case still fails clearly."""
        if (result := self._run(changes)) is None:
            return None
        outcome, excess = result
        if self._is_clear(outcome, excess):
            self.current = outcome
        return excess <= 1

    def _level_condition(self, choice: Choice) -> Condition:
        """It takes in the other levels of the same blame that fail too."""
        level = choice.level(self.settings[choice.name])
        wrong = [level]
        right: list[Level] = []
        for other in choice.levels[1:]:
            alike = other.blame == level.blame and other is not level
            if alike and (result := self._run({choice.name: other.value})):
                (wrong if result[1] > 1 else right).append(other)
        text = ", or ".join(dict.fromkeys(x.text for x in wrong[:3])) + ", among others" * (
            len(wrong) > 3
        )
        if choice.name == "size":
            more = ", ".join(x.value for x in wrong[1:])
            passed = ", ".join(x.value for x in (choice.levels[0], *right))
            text = f"{level.text} ({f'and at {more}, ' if more else ''}not at {passed})"
        values = [x.value for x in wrong]
        features = tuple(f for f in level.features if all(f in x.features for x in wrong))
        rank = HARD_VALUE if choice.hard else OPTION
        return Condition(choice.name, text, rank, level.blame, values.__contains__, features)

    def _survey_other_sizes(self) -> None:
        """The usual head or matrix size can be a trigger too, if some other one is right."""
        if (choice := self.space.choices.get("size")) is None:
            return
        results = {x.value: self._run({"size": x.value}) for x in choice.levels if x.crossed}
        tried = {value: result[1] for value, result in results.items() if result}
        wrong = [value for value, excess in tried.items() if excess > CLEAR]
        right = [value for value, excess in tried.items() if excess <= 1]
        if wrong and right and len(wrong) + len(right) == len(tried):
            text = f"wrong at the sizes {', '.join(wrong)}, right at {', '.join(right)}"
            blame = choice.levels[0].blame
            self.conditions.append(Condition("size", text, SIZE, blame, lambda x: x not in right))

    def _survey(self, size: Size, least: int) -> None:
        """Tries a ladder of sizes, states the rule that they follow, and keeps the smallest that
        fails clearly."""
        own = int(self.settings[size.name])
        limit = max(2 * SMALL, 2.1 * self.space.cost(self.settings))
        results: dict[int, tuple[Outcome, float]] = {}

        def fails(value: int) -> bool | None:
            if result := self._run({size.name: value}):
                results[value] = result
            return result and result[1] > 1

        for value in sorted({own, *size.ladder}):
            if value >= least and self.space.cost({**self.settings, size.name: value}) <= limit:
                fails(value)
        wrong = [value for value, (_, excess) in results.items() if excess > 1]
        right = [value for value in results if value not in wrong]
        if not wrong:
            return
        below = [value for value in right if value < wrong[0]]
        if below and max(results[value][1] for value in wrong) > CLEAR:
            _bisect(fails, below[-1], wrong[0])
        excesses = {value: results[value][1] for value in sorted(results)}
        errors = {value: self._error(results[value][0]) for value in excesses}
        # An error that creeps past the bound, or a bound that creeps past it, is no edge to blame.
        noise = max((errors[n] for n in right), default=0)
        least_error = min(errors[n] for n in wrong)
        clearly = statistics.median(excesses[n] for n in wrong) > CLEAR
        sharp = least_error > (2 if clearly else 30) * noise
        # One or two heads may simply hold none of the hard values.
        by_luck = (
            self.space.hard(self.settings) and not size.remainder and max(right, default=0) < 4
        )
        if right and not by_luck and (condition := _size_condition(size, excesses, sharp)):
            self.conditions.append(condition)
        clear = [value for value in excesses if self._is_clear(*results[value])]
        if clear:
            self.current = results[clear[0]][0]


def _bisect(fails: Callable[[int], bool | None], right: int, wrong: int) -> None:
    """Edges mostly lie at the ladder's own round numbers, so the sizes next to them go first."""
    guesses = [right + 1, wrong - 1]
    while wrong - right > 1:
        middle = guesses.pop(0) if guesses else (right + wrong) // 2
        if (failed := fails(middle)) is None:
            return
        right, wrong = (right, middle) if failed else (middle, wrong)


# Rules of remainders, for a size n and a block b. Each text completes "a number of tokens that".
_REMAINDERS: tuple[tuple[str, Callable[[int, int], bool]], ...] = (
    ("is no multiple of {}", lambda b, n: n % b != 0),
    ("is above {0} and no multiple of {0}", lambda b, n: n % b != 0 and n > b),
    ("is a multiple of {}", lambda b, n: n % b == 0),
    ("leaves 1 over a multiple of {}", lambda b, n: n % b == 1),
    ("is 1 above a multiple of {}", lambda b, n: n % b == 1 and n > 1),
    ("is no power of two", lambda _, n: n & (n - 1) != 0),
)


def _size_condition(size: Size, excesses: Mapping[int, float], sharp: bool) -> Condition | None:
    """The simplest rule that tells the wrong sizes from the right ones."""
    wrong = [value for value, excess in excesses.items() if excess > 1]
    right = [value for value in excesses if value not in wrong]
    uneven = size.remainder or size.blame

    def condition(text: str, blame: Blame | None, rule: Callable[[int], bool]) -> Condition:
        edge = right[-1] if sharp and right[-1] < wrong[0] else 0
        holds = (lambda value: rule(int(value))) if sharp else (lambda _: True)
        return Condition(size.name, text, SIZE, blame if sharp else None, holds, edge=edge)

    if right[-1] < wrong[0]:
        text = f"right up to {_said(size, right[-1])}, wrong from {wrong[0]}"
        blame: Blame | None = size.blame
        if size.chunked and right[-1] <= _LONGEST_CHUNK:  # most faults need a second token
            blame = size.chunked if right[-1] > 2 else None
        if not sharp:
            text += ", as the error grows past the bound"
        return condition(text, blame, lambda n: n > right[-1])
    if not sharp:
        return None
    if wrong[-1] < right[0]:
        text = f"wrong up to {_said(size, wrong[-1])}, right from {right[0]}"
        blame = Blame("indexing", "size of 1") if wrong == [1] else uneven
        return condition(text.replace("up to 1 ", "with 1 "), blame, lambda n: n < right[0])
    for block, (text, remainder) in itertools.product(_BLOCKS, _REMAINDERS):
        rule = partial(remainder, block)
        if all(map(rule, wrong)) and not any(map(rule, right)):
            whole = size.chunked and "is a multiple" in text
            blame = Blame("indexing", "whole chunks") if whole else uneven
            text = f"wrong only with {size.phrase.format('a number of')} that {text.format(block)}"
            return condition(text, blame, rule)
    listed = ", ".join(map(str, wrong[:8])) + ", ..." * (len(wrong) > 8)
    text = f"wrong with {size.phrase.format(listed)}, right with {', '.join(map(str, right[:12]))}"
    return condition(text, uneven, lambda n: n >= wrong[0] and n not in right)


def _said(size: Size, value: int) -> str:
    text = size.phrase.format(value)
    return text.removesuffix("s") if value == 1 else text
