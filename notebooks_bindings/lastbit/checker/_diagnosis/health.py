"""Faults that show without an oracle: writes, and bits that change between calls."""

from collections.abc import Iterator

from lastbit.checker._grading.examination import Examination
from lastbit.checker._trial import UPSTREAM, Fault, Outcome, difference

_TRIED = 4


def written(examination: Examination, outcome: Outcome, *, allowed: bool) -> list[str]:
    """The overwritten inputs that the contract allows, or those that it does not."""
    op = examination.op
    asked = op.writes(outcome.trial)
    return [
        name
        for name in outcome.overwritten
        if name not in asked and allowed == (op.contract.inplace and name not in op.read_only)
    ]


def writes(examination: Examination) -> Iterator[Fault]:
    for kind, name in (("overwrite", "inputs overwritten"), ("backward", "gradient overwritten")):

        def names_in(outcome: Outcome, upstream: bool = kind == "backward") -> list[str]:
            names = written(examination, outcome, allowed=False)
            return [name for name in names if name.startswith(UPSTREAM) == upstream]

        if writers := [o for o in examination.outcomes if names_in(o)]:
            names = ", ".join(dict.fromkeys(name for o in writers for name in names_in(o)))
            text = f"The kernel wrote to {names} (it was handed copies) on {writers[0].trial.name}."
            if not examination.op.contract.inplace:
                text += " If it is meant to, declare inplace=True."
            yield Fault("health", kind, name, text, writers[0].trial, lambda o: bool(names_in(o)))
    for outcome in [o for o in examination.outcomes if o.overrun][:1]:
        text = (
            f"On {outcome.trial.name}, the kernel wrote to memory beside "
            f"{', '.join(outcome.overrun)}, in the gaps that the strides leave."
        )
        trial = outcome.trial
        yield Fault("health", "indexing", "stray write", text, trial, lambda o: bool(o.overrun))


def _changed_for_good(examination: Examination, racing: list[Outcome]) -> Fault | None:
    """A case that was right, and is now wrong with the same bits every time, shows no race."""
    right = [o for o in racing if o in examination.judged and o not in examination.failing]
    for outcome in right[:_TRIED] if examination.call else ():
        assert examination.call
        now, *again = (examination.call(outcome.trial) for _ in range(4))
        steady = not any(o.problem or difference(now.results, o.results) for o in again)
        if steady and examination.is_wrong(now):
            text = (
                f"Results depend on earlier calls, as through a cache that is not renewed. "
                f"{outcome.trial.name} was right at first. After the other cases it is wrong, and "
                f"alike on every call: {examination.miss(now)}. No case shows it alone."
            )
            return Fault("health", "carry", "stale inputs", text, None)
    return None


def races(examination: Examination) -> Iterator[Fault]:
    for outcome in examination.family("again", examination.judged):
        control = examination.by_name.get(outcome.trial.control)
        if control and control.results and not outcome.unrepeatable:
            outcome.unrepeatable = difference(control.results, outcome.results)
    if racing := [o for o in examination.outcomes if o.unrepeatable]:
        if changed := _changed_for_good(examination, racing):
            examination.settle(o for o in examination.open if not o.problem)
            yield changed
            return
        first = min(racing, key=lambda o: o.trial.elements)
        if any(o in examination.open for o in racing):
            # A pattern among such failures would be chance.
            examination.settle(o for o in examination.open if not o.problem)
        text = (
            f"The same input gives other bits on another call, in {len(racing)} of "
            f"{len(examination.outcomes)} cases. On {first.trial.name}, {first.unrepeatable}."
        )
        # It is not shrunk: a smaller case would show a rare race more rarely still.
        yield Fault("health", "race", "not repeatable", text, first.trial)
