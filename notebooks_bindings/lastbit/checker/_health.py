"""Faults that show without an oracle: exceptions, writes, and bits that change between calls."""

from collections import defaultdict
from collections.abc import Iterator

from ._examination import Examination
from ._trial import UPSTREAM, Fault, Outcome, difference

_MAX_NAMED_ERRORS = 3


def _smallest(outcomes: list[Outcome]) -> Outcome:
    return min(outcomes, key=lambda o: o.trial.elements)


def _type_of(outcome: Outcome) -> tuple[str, str]:
    return outcome.problem, outcome.error.partition(":")[0] if outcome.problem == "raises" else ""


def problems(examination: Examination) -> Iterator[Fault]:
    groups: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for outcome in examination.outcomes:
        control = examination.by_name.get(outcome.trial.control)
        if outcome.problem == "unreadable output":
            groups[outcome.problem, ""].append(outcome)
        elif (
            outcome.refused and outcome.trial.layout == "broadcast" and control and control.results
        ):
            text = f"The backward pass fails only on a gradient of stride 0: {outcome.error}"
            yield Fault("health", "backward", "broadcast gradient", text, outcome.trial)
        elif outcome.problem not in ("", "not run"):
            groups[_type_of(outcome)].append(outcome)
    for key, group in groups.items():
        count = f"{len(group)} of {len(examination.outcomes)} cases"
        if key[0] == "unreadable output":
            errors = "".join(f"\n{outcome.error}" for outcome in group)
            yield Fault("health", "interface", key[0], f"No result for {count}:{errors}", None)
            continue
        names = ", ".join(o.trial.name for o in group[:_MAX_NAMED_ERRORS])
        more = ", ..." if group[_MAX_NAMED_ERRORS:] else ""
        text = f"No result for {count} ({names}{more}): {group[0].error}"
        if key[0] == "hangs":
            text += ". If it only needs longer, as to compile, raise timeout"
        text += _hint(examination, group)

        def shown_by(outcome: Outcome, key: tuple[str, str] = key) -> bool:
            return _type_of(outcome) == key

        yield Fault("health", "interface", key[0], text, group[0].trial, shown_by)


def _hint(examination: Examination, group: list[Outcome]) -> str:
    """The declaration that would leave these cases out, if they have something in common."""
    served = [o.trial for o in examination.outcomes if not o.problem]
    dtypes = list(dict.fromkeys(trial.dtype for trial in served))
    if served and all(o.trial.dtype not in dtypes for o in group):
        return f". If it is meant for some dtypes only, declare dtypes={dtypes}."
    shared = set.intersection(*(set(o.trial.features) for o in group))
    shared -= {f for trial in served for f in trial.features} | {*examination.op.contract.supports}
    return f". If it is not meant to take them, declare lacks={sorted(shared)}." if shared else ""


def written(examination: Examination, outcome: Outcome, *, allowed: bool) -> list[str]:
    """The overwritten inputs that the contract allows, or those that it does not."""
    op = examination.op
    asked = ("initial_state",) if outcome.trial.inputs.get("inplace_state") else ()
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


def races(examination: Examination) -> Iterator[Fault]:
    for outcome in examination.family("again", examination.judged):
        control = examination.by_name.get(outcome.trial.control)
        if control and control.results and not outcome.unrepeatable:
            outcome.unrepeatable = difference(control.results, outcome.results)
    if racing := [o for o in examination.outcomes if o.unrepeatable]:
        first = _smallest(racing)
        if any(o in examination.open for o in racing):
            examination.settle(examination.open)  # a pattern among such failures would be chance
        text = (
            f"The same input gives other bits on another call, in {len(racing)} of "
            f"{len(examination.outcomes)} cases. On {first.trial.name}, {first.unrepeatable}."
        )
        # It is not shrunk: a smaller case would show a rare race more rarely still.
        yield Fault("health", "race", "not repeatable", text, first.trial)
