"""Runs the suite on a kernel, and sorts its refusals of optional features from its failures."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ._kernel import Kernel
from ._op import Need, Op
from ._trial import Outcome, Trial, by_stem, difference

_EXTRA_REPEATS = 6


def run(
    kernel: Kernel, trials: Sequence[Trial], advance: Callable[[float], None]
) -> tuple[list[Outcome], dict[str, str]]:
    """The outcomes that count, and why each feature that went untested did."""
    untested = _out_of_reach(kernel, trials)
    trials = [trial for trial in trials if untested.keys().isdisjoint(trial.features)]
    outcomes = []
    for i, trial in enumerate(trials):
        outcomes.append(kernel.call(trial))
        advance((i + 1) / (2 * len(trials)))
    outcomes = _without_refusals(kernel.op, outcomes, untested)
    # Backwards, so that each case follows another one than before, and meets what that left.
    for i, outcome in enumerate(reversed(outcomes)):
        if outcome.trial.layout != "far":
            many = len(trials) == 1 or outcome.trial.family == "again"
            _repeat(kernel, outcome, _EXTRA_REPEATS if many else 1)
        advance(0.5 + (i + 1) / (2 * len(outcomes)))
    return outcomes, untested


def _repeat(kernel: Kernel, outcome: Outcome, times: int) -> None:
    for _ in range(0 if outcome.problem else times):
        again = kernel.call(outcome.trial)
        if again.fatal:
            outcome.results, outcome.problem = {}, again.problem
            outcome.error = f"{again.error}, though an earlier call on this case returned"
        elif again.problem != "not run":
            outcome.unrepeatable = again.error or difference(outcome.results, again.results)
        if again.problem or outcome.unrepeatable:
            break


def _out_of_reach(kernel: Kernel, trials: Sequence[Trial]) -> dict[str, str]:
    """The features that there is no use in trying."""
    op, untested = kernel.op, {}
    if kernel.device is None and any(trial.backward for trial in trials):
        if op.requires("gradients"):
            raise ValueError("arrays: got 'numpy', wanted 'torch' for a kernel with gradients")
        untested["gradients"] = "they need torch tensors"
    for feature, keyword in op.keywords.items():
        first = next((trial for trial in trials if feature in trial.features), None)
        if first is None or op.requires(feature) or keyword in kernel.parameters:
            continue
        # HF's own functions swallow any keyword. That is a refusal, and no claim to support it.
        without = {name: x for name, x in first.inputs.items() if name != keyword}
        results = kernel.call(first).results
        others = op.tidy(first, kernel.call(replace(first, inputs=without)).results)
        if results and not difference(results, others):
            untested[feature] = f"the kernel does not name {keyword}, and silently ignores it"
    return untested


def _without_refusals(op: Op, outcomes: list[Outcome], untested: dict[str, str]) -> list[Outcome]:
    declined = {f: why for f, why in op.declined(by_stem(outcomes)) if not op.requires(f)}
    untested.update(declined)
    served = {(f, o.trial.dtype) for o in outcomes if not o.problem for f in o.trial.features}
    kept = []
    for outcome in outcomes:
        trial = outcome.trial
        if not declined.keys().isdisjoint(trial.features) and not outcome.fatal:
            continue
        optional = [f for f in trial.features if not op.requires(f)]
        excuses = [f for f in optional if (f, trial.dtype) not in served] or [
            f for f in optional if op.features[f] is Need.PIECEMEAL
        ]
        if not outcome.refused or not excuses or trial.family == "user":
            kept.append(outcome)
        elif untested.keys().isdisjoint(excuses) and any(o.results for o in outcomes):
            in_part = any(feature == excuses[0] for feature, _ in served)
            extent = "refused in part, first" if in_part else "refused"
            untested[excuses[0]] = f"{extent} on {trial.name}: {outcome.error}"
    return kept
