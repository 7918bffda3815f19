"""Runs the suite on a kernel, and sorts its refusals of optional features from its failures."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ._kernel import Kernel, without_bulk
from ._op import Need, Op
from ._suite.factors import Settings
from ._trial import Outcome, Trial, difference

_EXTRA_REPEATS = 6


class Run:
    """An optional feature's first case decides, in each regime, whether the kernel has it."""

    def __init__(self, kernel: Kernel, op: Op) -> None:
        self.kernel = kernel
        self.op = op
        self.untested: dict[str, str] = {}
        """Why each feature that went untested, or did so in part, did."""
        self._refused: set[tuple[str, int]] = set()
        self._served: set[tuple[str, int | str]] = set()
        """Features, with the regimes and with the dtypes in which a case has returned."""
        self._undecided: dict[tuple[str, int], Outcome] = {}
        """Refusals that are failures if their feature turns out to be served."""
        self._took: dict[tuple[str, str, int], bool] = {}
        """For each factor, level and regime, whether the first such case returned."""

    def suite(self, own: Sequence[Trial], advance: Callable[[float], None]) -> list[Outcome]:
        """The outcomes that count, of the suite and of the user's own cases."""
        op = self.op
        self._leave_out_what_is_out_of_reach()
        total = 2 * len(op.singles) + 2 * len(op.crossings) + 1
        singles = []
        for i, settings in enumerate(op.singles):
            singles.append(self._outcome(settings))
            advance(i / total)
        singles += [o for key, o in self._undecided.items() if key in self._served]
        outcomes = [o for o in singles if o] + [self.kernel.call(trial) for trial in own]
        # Backwards, so that each case follows another one than before, and meets what that left.
        for outcome in reversed(outcomes):
            if op.worth_more_calls(outcome.trial):
                repeat(self.kernel, outcome, _EXTRA_REPEATS if outcome is outcomes[0] else 1)
        if outcomes[0].problem:  # nothing can be learnt from harder cases yet
            return outcomes
        for i, settings in enumerate(op.crossings):
            outcomes += self._crossed(settings, keep=True)
            advance(2 * (len(op.singles) + i) / total)
        return outcomes

    def fresh(self, seconds: float) -> Iterator[Outcome]:
        """Random cases, until the time is up."""
        deadline = time.monotonic() + seconds
        for settings in self.op.space.random_cases(self.op.contract.seed):
            if time.monotonic() >= deadline:
                return
            yield from self._crossed(settings, keep=False)

    def _crossed(self, settings: Settings, *, keep: bool) -> list[Outcome]:
        """What the kernel refuses is taken out, so that the other settings still meet."""
        space, regime = self.op.space, self.op.space.regime(settings)
        refused = [feature for feature, own in self._refused if own == regime]
        for left_out in (refused, self._optional(settings)):
            nearest = space.without(settings, left_out)
            if space.allows(nearest) and (outcome := self._outcome(nearest, keep=keep)):
                return [outcome]
        return []

    def _optional(self, settings: Settings) -> list[str]:
        features = dict.fromkeys(self.op.space.features(settings))
        return [feature for feature in features if not self.op.requires(feature)]

    def _outcome(self, settings: Settings, *, keep: bool = True) -> Outcome | None:
        """None if the kernel goes without a feature that the case needs, as it may."""
        op, optional = self.op, self._optional(settings)
        regime = op.space.regime(settings)
        if any((feature, regime) in self._refused for feature in optional):
            return None
        outcome = without_bulk(op, self.kernel.call(trial := op.case(settings, keep=keep)))
        if outcome.accident and self._claims(settings):
            return outcome
        for choice, level in op.space.levels(settings):
            self._took.setdefault((choice.name, level.value, regime), not outcome.problem)
        piecemeal = [f for f in optional if op.features[f] is Need.PIECEMEAL]
        new = [f for f in optional if (f, regime) not in self._served and f not in piecemeal]
        if not outcome.problem:
            for feature in new + piecemeal:
                if why := op.declines(feature, outcome, self.kernel.call):
                    self._leave_out(feature, why)
                    return None
            self._served.update((f, key) for f in optional for key in (regime, trial.dtype))
        if not outcome.refused:
            return outcome
        if new and not all(level.decides for _, level in op.space.levels(settings)):
            self._undecided[new[0], regime] = outcome
            return None
        if new and not piecemeal:
            self._refused.add((new[0], regime))
        in_this_dtype = [f for f in optional if (f, trial.dtype) not in self._served]
        together = optional if len(optional) > 1 else []
        if not (excuses := new or piecemeal or in_this_dtype or together):
            return outcome
        in_part = any(feature == excuses[0] for feature, _ in self._served)
        why = f"refused{' in part, first' * in_part} on {trial.name}: {outcome.error}"
        if not in_part and "unexpected keyword argument" in outcome.error:
            why = "refused, for a keyword that the kernel does not take"
        self.untested.setdefault(excuses[0], why)
        return None

    def _claims(self, settings: Settings) -> bool:
        """Whether the kernel has taken each optional level of a case before, or names its keyword.
        It may then still refuse the case, but an accident is no refusal."""
        op, regime = self.op, self.op.space.regime(settings)
        optional = set(self._optional(settings))
        named = {f for f, keyword in op.keywords.items() if keyword in self.kernel.parameters}
        # Autograd goes through many a kernel by chance, and only on some of its paths.
        return "gradients" not in optional and all(
            self._took.get((choice.name, level.value, regime))
            or optional.intersection(level.features) <= named
            for choice, level in op.space.levels(settings)
        )

    def _leave_out(self, feature: str, why: str) -> None:
        self.untested[feature] = why
        self._refused.update((feature, regime) for regime in range(len(self.op.regimes)))

    def _leave_out_what_is_out_of_reach(self) -> None:
        op, kernel = self.op, self.kernel

        def first_with(feature: str) -> Settings | None:
            return next((s for s in op.singles if feature in op.space.features(s)), None)

        if kernel.device is None and first_with("gradients"):
            if op.requires("gradients"):
                raise ValueError("arrays: got 'numpy', wanted 'torch' for a kernel with gradients")
            self._leave_out("gradients", "they need torch tensors")
        for feature, keyword in op.keywords.items():
            settings = first_with(feature)
            if settings is None or op.requires(feature) or keyword in kernel.parameters:
                continue
            # HF's own functions swallow any keyword. That is a refusal, and no claim to support it.
            first = op.case(settings, keep=True)
            without = {name: x for name, x in first.inputs.items() if name != keyword}
            results = kernel.call(first).results
            others = op.tidy(first, kernel.call(replace(first, inputs=without)).results)
            if results and not difference(results, others):
                why = f"the kernel does not name {keyword}, and silently ignores it"
                self._leave_out(feature, why)


def repeat(kernel: Kernel, outcome: Outcome, times: int = _EXTRA_REPEATS) -> None:
    for _ in range(0 if outcome.problem else times):
        again = kernel.call(outcome.trial)
        if again.fatal:
            outcome.results, outcome.problem = {}, again.problem
            outcome.error = f"{again.error}, though an earlier call on this case returned"
        elif again.problem != "not run":
            outcome.unrepeatable = again.error or difference(outcome.results, again.results)
        if again.problem or outcome.unrepeatable:
            break
