"""Turns failures into faults, each with a name that rests on an experiment.

The simplest failure that is left is cut down to its trigger. If some reading explains it, and no
case refutes that reading, all other cases are judged under it from then on. Otherwise the fault
accounts for the failures that share its trigger. Then the next failure is taken up.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lastbit.checker._contract import PRECISIONS
from lastbit.checker._grading.examination import Examination
from lastbit.checker._op import Inquiry, Label, Op
from lastbit.checker._readings import Alternative, Open
from lastbit.checker._reference import worst
from lastbit.checker._suite.common import VALUE_RANGE
from lastbit.checker._suite.factors import DRAW, Blame
from lastbit.checker._trial import GRADIENT, Arrays, Fault, Outcome

from . import contents, dependence, health, symptoms
from .fitting import Explanation, explain
from .trigger import (
    CLEAR,
    HARD_VALUE,
    OPTION,
    PART_OF_THE_OP,
    SIZE,
    Bisection,
    Trigger,
    problem_type,
)

_MAX_INQUIRIES = 10
_SLIGHT = 0.1
"""A loss of precision accounts for the errors below this, wherever they are."""
_UNEXPLAINED = Blame("unexplained", "unexplained")
_PART_OF_KIND = {
    "convention": "conventions",
    "formula": "conventions",
    "flag": "structure",
    "carry": "structure",
    "causality": "structure",
    "indexing": "structure",
}
_FLAWS = {
    "missing": Label("flag", "result missing", "A result that was asked for does not come"),
    "shape": Label("interface", "wrong shape", "A result has the wrong shape"),
    "NaN spreads": Label("indexing", "NaN spreads", "A NaN reaches another row or head"),
}


def declarable(op: Op, alternative: Alternative) -> bool:
    allowed = op.conventions.get(alternative.entry, ())
    if isinstance(allowed, Open):
        return allowed.accepts(alternative.value)
    return alternative.value in allowed


def declaration(conventions: Iterable[Alternative]) -> str:
    values = {alternative.entry: alternative.value for alternative in conventions}
    return f"If that is intended, declare conventions={values}."


def _sentences(*texts: str) -> str:
    return " ".join(text if text.endswith(".") else f"{text}." for text in texts if text)


class Diagnosis:
    def __init__(self, examination: Examination) -> None:
        self.examination = examination
        self.op = examination.op
        self.deviations: list[Alternative] = []
        """Those that hold in every case."""
        self._faults: list[Fault] = []
        self._explained: list[int] = []
        self._triggers: list[tuple[Outcome, Trigger, int]] = []
        """For each fault that has one: its first failure, its trigger and its index."""

    def faults(self) -> list[Fault]:
        """The one that accounts for most failures comes first."""
        examination = self.examination
        for detector in (self._unreadable, health.writes, health.races, self._signs):
            before = len(examination.open)
            for fault in detector(examination):
                self._record(fault, before - len(examination.open))
                before = len(examination.open)
        with examination.attempting("find every trigger"):
            self._inquire()
        if examination.open and examination.mishaps:
            first = examination.open[0]
            seen = f"On {first.trial.name}, {first.error or examination.miss(first)}."
            part = "health" if first.problem else "accuracy"
            self._record(Fault(part, *_UNEXPLAINED, seen, first.trial), len(examination.open))
        order = sorted(range(len(self._faults)), key=lambda i: -self._explained[i])
        return [self._finished(i) for i in order]

    def _inquire(self) -> None:
        examination, inquiries = self.examination, 0
        while examination.open:
            start = min(examination.open, key=self._priority)
            before = len(examination.open)
            if self._faults and self._is_fringe(start):
                examination.settle([start])
                continue
            if inquiries == _MAX_INQUIRIES:
                break
            bisection = Bisection(examination, start)
            if (known := self._known(start, bisection)) is not None:
                examination.settle([start])
                self._explained[known] += 1
                continue
            inquiries += 1
            trigger = bisection.trigger()
            explanation = None
            with examination.attempting("fit a reading"):
                explanation = None if start.problem else explain(examination, trigger)
            if explanation and explanation.everywhere:
                faults = [self._deviation(x, explanation, None) for x in explanation.alternatives]
                examination.adopt(explanation.reading)
                self.deviations += explanation.alternatives
                for fault in faults:
                    self._record(fault, before - len(examination.open))
                continue
            if start.problem:
                fault = self._problem(trigger)
            elif explanation:
                fault = self._deviation(explanation.alternatives[0], explanation, trigger)
            else:
                fault = self._failure(trigger)
            examination.settle([start, *self._accounted_for(start, trigger, fault)])
            index = self._record(fault, before - len(examination.open))
            self._triggers.append((start, trigger, index))

    def _priority(self, outcome: Outcome) -> tuple[bool, bool, bool, int]:
        """Clear failures of simple cases come first. A NaN says less than a wrong number."""
        settings = outcome.trial.settings
        miss = None if outcome.problem else self.examination.miss(outcome)
        faint = miss is not None and miss.excess < CLEAR
        unusual = len([name for name in settings or () if name != DRAW])
        vague = miss is None or miss.flaw not in ("", "bias")
        return settings is None, faint, vague, unusual

    def _is_fringe(self, outcome: Outcome) -> bool:
        """A failure this near the bound, beside a fault that has its name, is not worth another."""
        named = any(self._explained)
        return named and not outcome.problem and self.examination.miss(outcome).excess < 2

    def _known(self, start: Outcome, bisection: Bisection) -> int | None:
        """The fault whose trigger is what remains of a failure, once it has been reduced."""
        settings = bisection.reduce()
        for other, trigger, index in self._triggers:
            with_settings = start.trial.settings is not None and other.trial.settings is not None
            alike = problem_type(other) == problem_type(start)
            if alike and with_settings and trigger.matches(settings):
                return index
        return None

    def _accounted_for(self, start: Outcome, trigger: Trigger, fault: Fault) -> Iterator[Outcome]:
        for outcome in self.examination.open:
            if problem_type(outcome) != problem_type(start):
                continue
            settings = outcome.trial.settings
            if settings is None or start.trial.settings is None:
                shared = start.trial.settings is None or not trigger.conditions
            else:
                shared = trigger.matches(self.op.space.full(settings))
            if shared or (fault.kind.startswith("narrow") and self._is_slight(outcome)):
                yield outcome

    def _is_slight(self, outcome: Outcome) -> bool:
        return not outcome.problem and self.examination.miss(outcome).error < _SLIGHT

    def _record(self, fault: Fault, explained: int) -> int:
        """A name is given once. What else earns it is added to its evidence."""
        for i, known in enumerate(self._faults):
            if known.name == fault.name and known.kind == fault.kind != "unexplained":
                self._explained[i] += explained
                if known.evidence.count("\n") < 2:
                    self._faults[i] = replace(known, evidence=f"{known.evidence}\n{fault.evidence}")
                return i
        self._faults.append(fault)
        self._explained.append(explained)
        return len(self._faults) - 1

    def _finished(self, index: int) -> Fault:
        fault, count = self._faults[index], self._explained[index]
        if count < 2:
            return fault
        share = f"It accounts for {count} failures in {len(self.examination.outcomes)} cases."
        return replace(fault, evidence=f"{fault.evidence} {share}")

    # Faults that need no trigger

    def _unreadable(self, examination: Examination) -> Iterator[Fault]:
        examination.settle(o for o in examination.open if o.problem == "not run")
        if group := [o for o in examination.open if o.problem == "unreadable output"]:
            examination.settle(group)
            count = f"{len(group)} of {len(examination.outcomes)} cases"
            errors = "".join(f"\n{outcome.error}" for outcome in group)
            text = f"No result for {count}:{errors}"
            yield Fault("health", "interface", "unreadable output", text, None)

    def _signs(self, examination: Examination) -> Iterator[Fault]:
        """What shows in the first ordinary cases of each dtype, whether they pass or not."""
        ordinary = examination.family("ordinary", examination.judged)
        firsts = {o.trial.dtype: o for o in reversed(ordinary)}
        if len(ordinary) > 1 and ordinary[1] in examination.open:
            stale = ordinary[1].trial.settings == {DRAW: 1} and ordinary[0] not in examination.open
            label = None
            with examination.attempting("look for stale inputs"):
                label = symptoms.stale_inputs(examination, *ordinary[:2]) if stale else None
            if label:
                examination.settle(examination.open)
                yield Fault("health", label.kind, label.name, _sentences(label.text), None)

        def sign(outcome: Outcome) -> Label | None:
            return self.op.sign(outcome) or symptoms.truncation(examination, outcome)

        for outcome in reversed(firsts.values()):
            if label := sign(outcome):
                examination.settle(
                    o
                    for o in examination.open
                    if self._is_slight(o) or (label.kind == "narrow state" and _is_hard(o))
                )
                text = _sentences(f"On {outcome.trial.name}, {label.text}")
                trial = outcome.trial
                yield Fault(
                    "accuracy", label.kind, label.name, text, trial, lambda o: bool(sign(o))
                )
                return

    # Faults with a trigger

    def _deviation(
        self, alternative: Alternative, explanation: Explanation, trigger: Trigger | None
    ) -> Fault:
        """With a trigger, the deviation holds only there."""
        witness, blame = explanation.witness, Blame(alternative.kind, alternative.name)
        after = self.examination.under(witness, explanation.reading)
        misses = self.examination.misses(witness)
        miss = worst(
            {n: x for n, x in misses.items() if n in after and after[n].excess <= 1} or misses
        )
        seen = f"On {witness.trial.name}, {miss}. That explains the error"
        short_range = blame.kind == "narrow arithmetic" and "bfloat16" not in str(alternative.value)
        if short_range and miss.error > _SLIGHT and _is_hard(witness):
            blame = VALUE_RANGE  # the narrow format's range is lost, and not only its precision
        if trigger:
            text = ". ".join(x.text for x in explanation.alternatives)
            blame = _local_blame(blame, trigger)
            evidence = _sentences(text, str(trigger), seen, self._lacks(trigger))
        elif declarable(self.op, alternative):
            evidence = _sentences(alternative.text, seen, declaration([alternative]))
        else:
            evidence = _sentences(alternative.text, seen, alternative.remedy)
        part = _PART_OF_KIND.get(blame.kind, "accuracy")
        return Fault(part, *blame, evidence, witness.trial, precision=self._held_to(witness))

    def _held_to(self, outcome: Outcome) -> str:
        """The kernel's own class, if the outcome fails only by that."""
        grader, miss = self.examination.grader, self.examination.miss(outcome)
        held = grader.held_tighter(outcome.trial, miss)
        return grader.own_class(outcome.trial, miss.output) if held else ""

    def _problem(self, trigger: Trigger) -> Fault:
        outcome = trigger.minimal
        blame = Blame("interface", outcome.problem)
        for condition in trigger.conditions:
            if condition.blame and condition.blame.kind == "backward":
                blame = condition.blame
        when = str(trigger).replace("is wrong", "fails").replace("wrong", "failing")
        text = f"No result for {outcome.trial.name}: {outcome.error}"
        served = [o.trial.dtype for o in self.examination.outcomes if not o.problem]
        remedy = self._lacks(trigger)
        if served and outcome.trial.dtype not in served:
            dtypes = list(dict.fromkeys(served))
            remedy = f"If it is meant for some dtypes only, declare dtypes={dtypes}"
        limits = {"size": "sizes", "heads": "heads", "tokens": "max_tokens or token_multiple"}
        for condition in () if remedy else trigger.conditions:
            if (keywords := limits.get(condition.factor, "")).partition(" ")[0] in self.op.limits:
                remedy = f"If it is meant to have that limit, declare it with {keywords}"
        if outcome.problem == "hangs":
            remedy = _sentences("If it only needs longer, as to compile, raise timeout", remedy)
        return Fault("health", *blame, _sentences(text, when, remedy), outcome.trial)

    def _failure(self, trigger: Trigger) -> Fault:
        examination, outcome = self.examination, trigger.reduced
        miss, label, where = examination.miss(outcome), Label(*_blame_of(trigger), ""), ""
        with examination.attempting("describe a failure"):
            where = symptoms.where(examination, outcome)
            label = self._label(trigger)
            label = self._described(label, trigger)
        remedy = self._lacks(trigger)
        if (own := self._held_to(outcome)) not in ("", miss.precision):
            remedy = (
                f"On ordinary values it meets the {own} class, which is why it is held to that. "
                f"If less is intended, declare precision={miss.precision!r}"
            )
        evidence = _sentences(
            label.text,
            str(trigger),
            f"On {outcome.trial.name}, {miss}",
            where,
            remedy,
        )
        unmeasured = miss.flaw and miss.flaw != "bias" and label.kind != "backward"
        part = _PART_OF_KIND.get(label.kind, "health" if unmeasured else "accuracy")
        minimal = trigger.minimal
        flaw, precision = examination.miss(minimal).flaw, self._held_to(minimal)

        def shown_by(smaller: Outcome) -> bool:
            alike = examination.is_wrong(smaller) and examination.miss(smaller).flaw == flaw
            # A replay knows no class of the kernel's but the one that is saved with the case.
            return alike and self._held_to(smaller) in ("", precision)

        return Fault(part, label.kind, label.name, evidence, minimal.trial, shown_by, precision)

    def _label(self, trigger: Trigger) -> Label:
        examination, outcome = self.examination, trigger.reduced
        miss = examination.miss(outcome)
        blames = [condition for condition in trigger.conditions if condition.blame]
        by_value = bool(blames) and blames[0].rank == HARD_VALUE

        def fits(expected: Arrays) -> bool:
            return worst(examination.grader.misses(outcome, expected)).excess <= 1

        blamed = [condition.factor for condition in trigger.conditions]
        inquiry = Inquiry(outcome, miss, blamed, examination.reading, fits, examination.call)
        # Of a far case, the checker has seen only the last rows or slots.
        if outcome.trial.layout != "far" and (label := self.op.inspect(inquiry)):
            return label
        if miss.output.startswith(GRADIENT):
            label = symptoms.gradient_label(examination, outcome)
            own = [c.blame for c in blames if c.blame and c.blame.kind == "backward"]
            return Label(*own[0], label.text) if own else label
        if miss.flaw in _FLAWS and (not blames or miss.flaw != "shape"):
            return _FLAWS[miss.flaw]
        if not miss.flaw and miss.precision and not (by_value or self._held_to(outcome)):
            met = {examination.miss(o).precision for o in examination.wrong} | {miss.precision}
            loosest = max(met - {""}, key=PRECISIONS.index)
            text = (
                f"The errors are those of the {loosest} class, which is looser than the contract's"
            )
            return Label("narrow arithmetic", "precision class", text)
        if miss.flaw == "bias":
            return Label(
                "formula", "bias", "Its errors do not average out, as those of rounding do"
            )
        by_call = bool(blames) and blames[0].rank <= OPTION
        if not (miss.flaw or by_call) and (label := symptoms.sees_the_future(examination, outcome)):
            return label
        return Label(*_blame_of(trigger), "")

    def _described(self, label: Label, trigger: Trigger) -> Label:
        """Adds what the results hold and depend on, which names a fault that has no trigger."""
        seen = contents.labels(self.examination, trigger.reduced)
        if not label.text or label.kind == "backward":
            seen += dependence.labels(self.examination, trigger.reduced)
        triggered = any(c.blame and c.rank < PART_OF_THE_OP for c in trigger.conditions)
        kind, name, _ = seen[0] if seen and not (label.text or triggered) else label
        text = _sentences(label.text, *(x.text for x in seen))
        return Label(
            kind, name, text or "No known fault accounts for this" * (kind == "unexplained")
        )

    def _lacks(self, trigger: Trigger) -> str:
        """The declaration that would leave the failing cases out."""
        supported = {*self.op.contract.supports}
        if not trigger.minimal.problem:  # nobody means to be wrong on the usual case's features
            supported.update(self.op.case({}).features)
        for condition in trigger.conditions:
            if features := [f for f in condition.features[-1:] if f not in supported]:
                return f"If it is not meant to take such cases, declare lacks={features}"
        for condition in trigger.conditions:
            if (condition.factor, condition.edge) == ("rows", 1) and trigger.minimal.problem:
                return "If it is not meant to take batches, declare lacks=['batches']"
        return ""


def _blame_of(trigger: Trigger) -> Blame:
    return next((c.blame for c in trigger.conditions if c.blame), _UNEXPLAINED)


def _local_blame(own: Blame, trigger: Trigger) -> Blame:
    """Of a slip that shows only under a trigger, which of the two says more. A path of its own, as
    for decode or for one head size, can have any slip. A slip past some edge is about that edge."""
    conditions = [c for c in trigger.conditions if c.blame and c.rank <= SIZE]
    if any(condition.rank == HARD_VALUE for condition in conditions[:1]) and conditions[1:]:
        return own
    for condition in conditions:
        assert condition.blame
        is_path = condition.factor == "size" or condition.blame.name == "size of 1"
        if (
            condition.rank == HARD_VALUE
            or (
                condition.rank == OPTION
                and (own.kind == "indexing" or condition.factor == "layout")
            )
            or (condition.rank == SIZE and not is_path and condition.edge != 1)
        ):
            return condition.blame
    return own


def _is_hard(outcome: Outcome) -> bool:
    return not outcome.problem and outcome.trial.family == "hard"
