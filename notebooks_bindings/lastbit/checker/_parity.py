"""Which known recipe a kernel matches bit for bit, or else where it first leaves eager's bits."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lastbit._base.compare import Difference, compare

from ._contract import EXACT_AS_FUNCTION
from ._kernel import Kernel
from ._op import Op
from ._trial import GRADIENT, Arrays, Fault, Outcome, Trial, difference


class Parity(NamedTuple):
    cases: int
    """How many cases the contract's recipe, or eager's, promises bits for."""
    recipes: tuple[str, ...]
    detail: str
    fault: Fault | None
    as_original: bool = False
    """It has the bits of the function given as `exact=`."""


class _Mismatch(NamedTuple):
    share: float
    trial: Trial
    output: str
    first: Difference | None
    text: str


def _mismatch(op: Op, outcome: Outcome, recipe: str) -> _Mismatch | None:
    twin = op.twin(outcome.trial, recipe)
    counted = {n: x for n, x in twin.items() if op.contract.exact or not n.startswith(GRADIENT)}
    return _mismatch_with(outcome, counted)


def _mismatch_with(outcome: Outcome, results: Arrays) -> _Mismatch | None:
    trial = outcome.trial
    for name, wanted in results.items():
        got = outcome.results.get(name)
        if got is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            kind = "missing" if got is None else f"{got.dtype} {list(got.shape)}"
            text = f"{name} is {kind}, not {wanted.dtype} {list(wanted.shape)}"
            return _Mismatch(1.0, trial, name, None, text)
        if first := (comparison := compare(got, wanted)).first:
            text = (
                f"{comparison.differing} of {comparison.count} elements of {name} differ, first at "
                f"{list(first.position)}: {first.actual:.9g}, not {first.expected:.9g}"
            )
            return _Mismatch(comparison.differing_share, trial, name, first, text)
    return None


def _first_mismatch(op: Op, outcomes: Sequence[Outcome], recipe: str) -> _Mismatch | None:
    return next((found for o in outcomes if (found := _mismatch(op, o, recipe))), None)


def _agreed(outcomes: Sequence[Outcome], mismatch: _Mismatch) -> int:
    """How many cases of its dtype came before a mismatch."""
    trials = [o.trial for o in outcomes if o.trial.dtype == mismatch.trial.dtype]
    return trials.index(mismatch.trial)


def _described(op: Op, matched: Mapping[str, list[str]], everywhere: Sequence[str]) -> str:
    if everywhere:
        return f"has the bits of {', '.join(everywhere)}: {op.recipes[everywhere[0]]}"
    some = [f"{recipes[0]} for {dtype} inputs" for dtype, recipes in matched.items() if recipes]
    return f"has the bits of {', '.join(some)}" if some else "matches no known recipe"


def _parity_with(original: Kernel, outcomes: Sequence[Outcome]) -> Parity:
    def mismatch(outcome: Outcome) -> _Mismatch | None:
        return _mismatch_with(outcome, original.call(outcome.trial).results)

    compared, failures = 0, []
    differing: list[tuple[_Mismatch, Arrays]] = []
    for outcome in sorted(outcomes, key=lambda o: o.trial.family != "ordinary"):
        theirs = original.call(outcome.trial)
        if theirs.problem:
            failures.append(f"{outcome.trial.name}: {theirs.error}")
            continue
        compared += 1
        if found := _mismatch_with(outcome, theirs.results):
            differing.append((found, theirs.results))
    detail = f"has the bits of {original.name} on {compared - len(differing)} of {compared} cases"
    if failures:
        detail += f"; {original.name} gives no result for {len(failures)} more ({failures[0]})"
    if not differing:
        return Parity(compared, (), detail, None, as_original=compared > 0)
    first, wanted = differing[0]
    evidence = f"It {detail}. On {first.trial.name}, {first.text}."
    if difference(wanted, original.call(first.trial).results):
        evidence += f" {original.name} does not repeat its own bits there."

    def shown_by(outcome: Outcome) -> bool:
        return not outcome.problem and mismatch(outcome) is not None

    fault = Fault("parity", "parity", "bits differ", evidence, first.trial, shown_by)
    return Parity(compared, (), detail, fault)


def parity_of(op: Op, outcomes: Sequence[Outcome], original: Kernel | None) -> Parity:
    if original:
        return _parity_with(original, outcomes)
    if op.contract.exact == EXACT_AS_FUNCTION:
        return Parity(0, (), "the contract asks for another function's bits: give it again", None)
    # Random values come first, since they tell recipes apart at once.
    compared = [o for o in outcomes if o.trial.family != "nan" and not o.trial.cuts]
    compared.sort(key=lambda o: o.trial.family != "ordinary")
    exact = op.contract.exact
    wanted = (exact,) if isinstance(exact, str) else op.eager_recipes
    covered = {r: [o for o in compared if op.promises(o.trial, r)] for r in op.recipes}
    matched: dict[str, list[str]] = {o.trial.dtype: [] for o in compared}
    mismatches: dict[str, _Mismatch] = {}
    for recipe, dtype in itertools.product(op.recipes, matched):
        group = [o for o in covered[recipe] if o.trial.dtype == dtype]
        if found := _first_mismatch(op, group, recipe):
            mismatches.setdefault(recipe, found)
        elif group:
            matched[dtype].append(recipe)
    recipes = tuple(r for r in op.recipes if covered[r] and r not in mismatches)
    detail = _described(op, matched, recipes)
    cases = max(len(covered[recipe]) for recipe in wanted)
    if not cases:
        why = f"{wanted[0]} promises no bits for these cases" if compared else "nothing to compare"
        return Parity(0, recipes, why, None)
    if set(wanted) & set(recipes):
        return Parity(cases, recipes, detail, None)

    missed = [recipe for recipe in wanted if recipe in mismatches]
    nearest = min(missed, key=lambda recipe: mismatches[recipe].share)
    _, trial, output, first, text = mismatches[nearest]
    if first and (explanation := op.explain_bits(trial, output, first.position, first.actual)):
        text += f". {explanation}"
    against = f"Against {nearest} ({op.recipes[nearest]}), on {trial.name}, {text}."
    if not any(matched.values()):
        # Eager's own recipe may part from it at once, and another only on some edge.
        lasting = max(mismatches, key=lambda recipe: _agreed(covered[recipe], mismatches[recipe]))
        if lasting != nearest and (count := _agreed(covered[lasting], mismatches[lasting])) > 1:
            edge = mismatches[lasting]
            detail += (
                f". It has {lasting}'s bits on {count} cases; on {edge.trial.name}, {edge.text}"
            )
    if not exact:
        return Parity(cases, recipes, f"{detail}. {against}", None)

    def shown_by(other: Outcome) -> bool:
        promised = not other.problem and op.promises(other.trial, nearest)
        return promised and all(_mismatch(op, other, recipe) for recipe in missed)

    kind, name = ("rounding", "other recipe") if matched[trial.dtype] else ("parity", "bits differ")
    fault = Fault("parity", kind, name, f"It {detail}. {against}", trial, shown_by)
    return Parity(cases, recipes, detail, fault)
