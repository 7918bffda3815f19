"""Chooses the combinations of settings that make up a suite."""

import itertools
import math
import random
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from .factors import DRAW, Choice, Factor, Level, Setting, Settings, Size

Item: TypeAlias = tuple[str, Setting]
Pair: TypeAlias = frozenset[Item]

# Costs are in units of one token of one head of 64 of the gated delta rule.
SMALL = 1500
"""A case is cut down toward this cost, on the axes that it is not about."""
LARGE = 45_000
"""No two settings are crossed above this cost."""
LARGEST = 300_000
FIRST_CROSSED_DRAW = 2
_QUICK = 3200
_LONGEST_NAME = 4
_RANDOM_CASES = 96
_ALONE = frozenset(("nan", "large_offsets"))
"""The features whose levels are in no random case."""


@dataclass(frozen=True)
class Space:
    """All the cases of an op under one contract."""

    factors: Sequence[Factor]
    cost_of: Callable[[Settings], float]
    allowed: Callable[[Settings], bool]
    """This and `cost_of` take a setting for every factor."""
    regimes: Sequence[Settings]
    """Each is covered on its own, as prefill and decode are. The first is the usual one."""
    extras: Sequence[Settings]
    """Cases that need more than two settings together."""

    @cached_property
    def usual(self) -> Settings:
        return {factor.name: factor.usual for factor in self.factors}

    @cached_property
    def choices(self) -> dict[str, Choice]:
        return {factor.name: factor for factor in self.factors if isinstance(factor, Choice)}

    @cached_property
    def sizes(self) -> dict[str, Size]:
        """In the order in which they are cut down."""
        return {factor.name: factor for factor in self.factors if isinstance(factor, Size)}

    @cached_property
    def _unusual(self) -> dict[Item, Level]:
        return {(n, x.value): x for n, choice in self.choices.items() for x in choice.levels[1:]}

    def full(self, settings: Settings) -> Settings:
        return {**self.usual, **settings}

    def departures(self, settings: Settings) -> Settings:
        """The settings that are not the usual ones, in the factors' order."""
        usual = {**self.usual, DRAW: 0}
        return {n: settings[n] for n, value in usual.items() if settings.get(n, value) != value}

    def cost(self, settings: Settings) -> float:
        return self.cost_of(self.full(settings))

    def allows(self, settings: Settings) -> bool:
        for name, value in settings.items():
            if name in self.choices:
                if all(level.value != value for level in self.choices[name].levels):
                    return False
            elif (name != DRAW and name not in self.sizes) or (
                name != DRAW and not self.sizes[name].ladder and value != self.usual[name]
            ):
                return False
        return self.allowed(self.full(settings))

    def levels(self, settings: Settings) -> Iterator[tuple[Choice, Level]]:
        """Those that are not the usual ones."""
        for name, choice in self.choices.items():
            if level := self._unusual.get((name, settings.get(name, ""))):
                yield choice, level

    def features(self, settings: Settings) -> list[str]:
        return [feature for _, level in self.levels(settings) for feature in level.features]

    def hard(self, settings: Settings) -> list[str]:
        """The factors that are set to hard values."""
        return [choice.name for choice, _ in self.levels(settings) if choice.hard]

    def mild(self, settings: Settings) -> Settings:
        """The same shapes with ordinary values."""
        hard = self.hard(settings)
        return {name: value for name, value in settings.items() if name not in hard}

    def without(self, settings: Settings, features: Collection[str]) -> Settings:
        """The nearest case that needs none of these features."""
        dropped = [
            choice.name
            for choice, level in self.levels(settings)
            if any(feature in features for feature in level.features)
        ]
        return {name: value for name, value in settings.items() if name not in dropped}

    def regime(self, settings: Settings) -> int:
        return max(i for i, own in enumerate(self.regimes) if own.items() <= settings.items())

    def name(self, settings: Settings) -> str:
        words = [f"{n}-{x}" for n, x in self.departures(settings).items() if n != "dtype"]
        if words == [f"{DRAW}-1"]:
            return "calm"
        if len(words) > _LONGEST_NAME and settings.get(DRAW):
            return f"crossed-{zlib.crc32(' '.join(words).encode()):08x}"
        return "-".join(words) or "plain"

    def fitted(self, settings: Settings) -> Settings | None:
        """With what its levels need, and small on its other axes; None if there is no such case."""
        needs = {n: x for _, level in self.levels(settings) for n, x in level.needs.items()}
        case = {**needs, **settings}
        if not self.allows(case):
            return None
        for name, size in self.sizes.items():
            value, free = size.usual, name not in case
            while free and value > size.least and self.cost(case) > SMALL:
                value = max(value // 2, size.least)
                if self.allowed(self.full({**case, name: value})):
                    case[name] = value
        return case

    def singles(self, quick: bool) -> list[Settings]:
        """The cases that depart from the usual one in one way, in each regime; and the extras."""
        wanted: list[Settings] = [{DRAW: 1}]
        wanted += [{n: x.value} for n, choice in self.choices.items() for x in choice.levels[1:]]
        for name, size in self.sizes.items():
            wanted += [{name: value} for value in size.ladder]
        for regime in self.regimes[1:]:
            wanted += [{**regime, name: value} for name, value in self._crossed(regime)]
        wanted += self.extras
        least = self._cost_fitted({})  # it is large where the contract fixes the heads
        limit = LARGEST if not quick else _QUICK if least <= SMALL else 3 * least
        cases = [case for case in map(self.fitted, wanted) if case and self.cost(case) <= limit]
        distinct = {tuple(self.departures(case).items()): None for case in [{}, *cases]}
        return [dict(items) for items in distinct]

    def crossings(self, seed: int) -> list[Settings]:
        """A covering array, and then small random cases, in which three or more settings meet.

        In each regime of the array, every hard value meets every crossed shape, and every two
        crossed shapes meet under ordinary values, which cannot hide what they do."""
        cases = [case for regime in self.regimes for case in self._covering(regime, seed)]
        rng, limit = random.Random(seed), max(SMALL, self._cost_fitted({}))
        cases += [self._random_case(rng, limit) for _ in range(_RANDOM_CASES)]
        return [
            self.departures({**case, DRAW: FIRST_CROSSED_DRAW + i}) for i, case in enumerate(cases)
        ]

    def random_cases(self, seed: int) -> Iterator[Settings]:
        """Fresh ones without end, both small and large."""
        rng = random.Random(f"fresh {seed}")
        for draw in itertools.count(10_000):
            limit = self._limit / rng.choice((1, 4, 16))
            yield self.departures({**self._random_case(rng, limit), DRAW: draw})

    def _random_case(self, rng: random.Random, limit: float) -> Settings:
        """With sizes off the ladders, and at most one hard value, since two hide one another."""
        wanted = dict(rng.choice([*self.regimes, {}]))
        for factor in rng.sample(self.factors, len(self.factors)):
            values: Sequence[Setting] = ()
            if isinstance(factor, Size) and factor.ladder:
                largest = math.log(max(factor.ladder))
                values = [round(math.exp(rng.uniform(0, largest))) for _ in range(3)]
            elif isinstance(factor, Choice) and not (factor.hard and self.hard(wanted)):
                levels = [x.value for x in factor.levels[1:] if _ALONE.isdisjoint(x.features)]
                chance = 0.5 / self._hard_factors if factor.hard else 0.4
                values = [rng.choice(levels)] if levels and rng.random() < chance else ()
            for value in values:
                if self._cost_fitted({factor.name: value, **wanted}) <= limit:
                    wanted.setdefault(factor.name, value)
                    break
        return self.fitted(wanted) or wanted

    @cached_property
    def _hard_factors(self) -> int:
        return max(sum(choice.hard for choice in self.choices.values()) - 1, 1)  # NaNs aside

    @cached_property
    def _limit(self) -> float:
        return max(LARGE, 2 * self._cost_fitted({}))

    def _cost_fitted(self, settings: Settings) -> float:
        case = self.fitted(settings)
        return math.inf if case is None else self.cost(case)

    def _crossed(self, regime: Settings) -> list[Item]:
        """The settings to cross in a regime, other than those that mark a regime."""
        items: list[Item] = []
        for factor in self.factors:
            if isinstance(factor, Choice):
                items += [(factor.name, x.value) for x in factor.levels[1:] if x.crossed]
            else:
                items += [(factor.name, x) for x in factor.crossed if x != factor.usual]
        marks = [item for own in self.regimes for item in own.items()]
        return [item for item in items if item[0] not in regime and item not in marks]

    def _covering(self, regime: Settings, seed: int) -> Iterator[Settings]:
        """Greedy: each case starts from the dearest pair left, and takes in cheaper ones."""
        items = self._crossed(regime)
        random.Random(seed).shuffle(items)
        hard = {item for item in items if self.hard(dict([item]))}
        costs = {
            (a, b): self._cost_fitted({**regime, **dict([a, b])})
            for a, b in itertools.combinations(items, 2)
            if a[0] != b[0] and not {a, b} <= hard
        }
        pairs = sorted((p for p in costs if costs[p] <= self._limit), key=lambda p: -costs[p])
        for with_hard in (False, True):
            wanted = [pair for pair in pairs if hard.isdisjoint(pair) != with_hard]
            left = {frozenset(pair) for pair in wanted}
            for pair in wanted:
                if frozenset(pair) in left:
                    limit = max(1.5 * costs[pair], 2 * SMALL)
                    case = self._grown({**regime, **dict(pair)}, items, left, limit)
                    left -= set(map(frozenset, itertools.combinations(case.items(), 2)))
                    yield case

    def _grown(
        self, start: Settings, items: Sequence[Item], left: Collection[Pair], limit: float
    ) -> Settings:
        """Adds the setting that covers most pairs that are `left`, while any covers one."""
        case = dict(start)
        gains = {x: sum(frozenset((x, other)) in left for other in case.items()) for x in items}
        while gains and gains[best := max(gains, key=gains.__getitem__)]:
            del gains[best]
            if best[0] not in case and self._cost_fitted({**case, best[0]: best[1]}) <= limit:
                case[best[0]] = best[1]
                gains = {x: gain + (frozenset((x, best)) in left) for x, gain in gains.items()}
        return self.fitted(case) or case
