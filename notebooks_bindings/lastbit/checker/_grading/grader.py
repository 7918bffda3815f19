"""Holds each result to its precision class."""

from lastbit._base.arrays import Array
from lastbit.checker._contract import PRECISIONS
from lastbit.checker._op import Op
from lastbit.checker._reference import Errors, Miss
from lastbit.checker._trial import GRADIENT, Arrays, Outcome, Trial

from .bias import bias_of

SLACK = {"float32": 4, "float16": 8}
"""On hard values, how far a result may pass the bound of the class that it meets on ordinary ones.
That class was only inferred, and the two narrow classes overlap."""
_BEYOND_FLOAT32 = 1e-4


def _loosest(*classes: str) -> str:
    return max(classes, key=PRECISIONS.index)


class Grader:
    def __init__(self, op: Op) -> None:
        self.op = op
        self._own_classes: dict[tuple[str, str, str], str] = {}
        self._rounded: set[tuple[str, str, str]] = set()
        """The gradients that err by more than their last rounding. Every class allows that up to
        their dtype's precision, so they show no class that is tighter than their dtype."""
        self.least_bias: dict[str, float] = {}
        """For each input dtype, the smallest bias of the first output that its first case shows."""

    def own_class(self, trial: Trial, output: str) -> str:
        """The tightest class that this output has met in every ordinary case of these dtypes."""
        key = self._key(trial, output)
        own = self._own_classes.get(key, "")
        return _loosest(own, key[2]) if key in self._rounded else own

    def _key(self, trial: Trial, output: str) -> tuple[str, str, str]:
        return trial.dtype, output, self.op.result_dtype(trial, output)

    def accepted(self, trial: Trial) -> str:
        """The loosest class that passes."""
        wanted = self.op.contract.precision or self.op.sound_class(trial.dtype)
        return _loosest(wanted, self.op.classes(trial.dtype)[0])

    def misses(self, outcome: Outcome, expected: Arrays, *, learn: bool = False) -> dict[str, Miss]:
        """With `learn`, an ordinary case that passes can loosen the kernel's own classes."""
        trial, misses = outcome.trial, {}
        for name, wanted in expected.items():
            got = outcome.results.get(name)
            errors = self.op.reference(trial).errors(name, got, wanted)
            misses[name] = miss = errors if isinstance(errors, Miss) else self._miss(trial, errors)
            if miss.excess <= 1 and trial.family == "ordinary":
                if learn and miss.precision:
                    self._own_classes[self._key(trial, name)] = miss.precision
                    if name.startswith(GRADIENT) and miss.error > _BEYOND_FLOAT32:
                        self._rounded.add(self._key(trial, name))
                misses[name] = self._unless_biased(trial, miss, got, wanted, learn)
        return misses

    def held_tighter(self, trial: Trial, miss: Miss) -> bool:
        """Whether a miss fails only because the kernel does better on ordinary values."""
        accepted = self.accepted(trial)
        met = miss.precision and _loosest(miss.precision, accepted) == accepted
        return bool(met) and miss.excess > 1 and not miss.flaw

    def _miss(self, trial: Trial, errors: Errors) -> Miss:
        reference, accepted = self.op.reference(trial), self.accepted(trial)
        classes = self.op.classes(trial.dtype)
        tightest = self._own_classes.get(self._key(trial, errors.output), classes[0])
        misses: dict[str, Miss] = {}
        for precision in classes[classes.index(tightest) :]:
            misses[precision] = reference.miss(errors, precision)
            if misses[precision].excess <= 1 and misses[precision].proved:
                break
        within = [precision for precision, miss in misses.items() if miss.excess <= 1]
        allowed = [precision for precision in within if _loosest(precision, accepted) == accepted]
        if not allowed:
            return misses[accepted]._replace(precision=within[-1] if within else "")
        met = allowed[-1] if misses[allowed[-1]].proved else allowed[0]
        own = self.own_class(trial, errors.output)
        looser = own and _loosest(own, met) != own
        if looser and trial.family != "ordinary" and not self.op.contract.precision:
            miss, slack = misses[own], SLACK[own]
            if miss.excess > slack:
                excess, bound = miss.excess / slack, miss.bound * slack
                return miss._replace(excess=excess, bound=bound, precision=met)
        # A user's case that proves nothing shows no class either.
        shown = misses[met].proved or trial.family != "user"
        return misses[met]._replace(precision=met if shown else "")

    def _unless_biased(
        self, trial: Trial, miss: Miss, got: Array, wanted: Array, learn: bool
    ) -> Miss:
        name = miss.output
        may_be_float32 = self.op.contract.precision in (None, "float32")
        first = learn and name == self.op.outputs[0] and trial.dtype not in self.least_bias
        reference = self.op.reference(trial)
        bias = bias_of(reference, name, got, wanted, may_be_float32=may_be_float32, first=first)
        if bias is None:
            return miss
        if first:
            self.least_bias[trial.dtype] = bias.limit
        if (off := abs(bias.factor - 1)) <= bias.limit:
            return miss
        where = (
            f"is {bias.factor:.6g} times the true one on average, where rounding would leave it "
            f"within {bias.limit:.2g} of 1"
        )
        return Miss(name, off / bias.limit, off, bias.limit, where, "bias")
