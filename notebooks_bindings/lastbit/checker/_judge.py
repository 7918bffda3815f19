"""From a kernel's outcomes, however they were got, to its verdict."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext

from ._diagnosis import health
from ._diagnosis.diagnose import Diagnosis, declarable
from ._diagnosis.opening import Opening
from ._grading.examination import Examination
from ._invariance import Invariance
from ._kernel import Kernel
from ._parity import Parity, parity_of
from ._reference import GRADIENT_MULTIPLE, MULTIPLE, Errors, Miss, worst
from ._suite.factors import DRAW
from ._suite.space import FIRST_CROSSED_DRAW
from ._trial import Fault, Outcome
from ._verdict import (
    FAIL,
    INCONCLUSIVE,
    NOT_TESTED,
    PASS,
    Accuracy,
    Coverage,
    Finding,
    Part,
    Verdict,
)

_NEAREST = 3
"""Of how many cases the whole bound is worked out, to find the one that comes nearest to it."""
_SMALL = 2**18
"""A case with more elements is left out of that, unless it fails: its baselines take seconds."""
_NAMED = 3
MISHAP = "Through a fault of its own, the checker could not"


def judge(
    examination: Examination,
    kernel: str,
    untested: Mapping[str, str],
    finish: Callable[[Examination, Fault], Finding],
    original: Kernel | None = None,
    opening: Opening | None = None,
    measure_invariance: Callable[[], Invariance] | None = None,
) -> Verdict:
    """`finish` gives each fault its saved case. `original` is the function given as `exact=`."""
    op, diagnosis = examination.op, Diagnosis(examination)
    faults = diagnosis.faults()
    findings = [finish(opening.examination, fault) for fault in opening.faults] if opening else []
    deviates = bool(findings or diagnosis.deviations)
    parity = Parity(0, (), "the bits could not be compared", None)
    with nullcontext() if op.contract.exact else examination.attempting("compare the bits"):
        parity = parity_of(op, _compared(examination), original)
    faults += [parity.fault] if parity.fault and not deviates else []
    findings += [finish(examination, fault) for fault in faults]
    only_conventions = all(declarable(op, x) for x in diagnosis.deviations)

    invariance = Invariance({}, [])
    if measure_invariance and all(finding.part == "parity" for finding in findings):
        with examination.attempting("measure invariance"):
            invariance = measure_invariance()

    precision = {
        dtype: _class_met(examination, [o for o in examination.judged if o.trial.dtype == dtype])
        for dtype in dict.fromkeys(o.trial.dtype for o in examination.outcomes)
    }
    found = _conventions_found(examination)
    parts = {
        "health": _health_part(examination, untested),
        "conventions": _conventions_part(examination, found),
        "structure": _structure_part(examination),
        "accuracy": _accuracy_part(examination, precision, deviates and only_conventions),
        "parity": _parity_part(examination, parity, deviates),
    }
    for name in {finding.part for finding in findings}:
        names = ", ".join(dict.fromkeys(x.name for x in findings if x.part == name))
        parts[name] = Part(FAIL, True, names)
    return Verdict(
        op=op.name,
        kernel=kernel,
        cases=len(examination.outcomes) + examination.fresh_cases,
        parts=parts,
        findings=tuple(findings),
        conventions=found,
        precision=precision,
        accuracy=tuple(_accuracy_rows(examination, precision)),
        recipes=parity.recipes,
        not_tested=dict(untested),
        notes=(*_notes(examination), *invariance.notes),
        invariance=invariance.holds,
        contract=(opening.examination.op if opening else op).contract.options(),
        coverage=_coverage(examination),
    )


def _compared(examination: Examination) -> list[Outcome]:
    """The cases whose bits are compared. Unless bits are asked for, crossed ones are spared."""
    if examination.op.contract.exact:
        return examination.judged
    return _uncrossed(examination.judged) or examination.judged


def _uncrossed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [o for o in outcomes if int((o.trial.settings or {}).get(DRAW, 0)) < FIRST_CROSSED_DRAW]


def _class_met(examination: Examination, outcomes: Sequence[Outcome]) -> str | None:
    graded = [o for o in outcomes if o.trial.family != "nan"]
    met = {miss.precision for o in graded for miss in examination.as_declared(o).values()}
    if not met or "" in met:
        return None
    return max(met, key=examination.op.classes(graded[0].trial.dtype).index)


def _unproved(examination: Examination, outcome: Outcome) -> Miss | None:
    return next((x for x in examination.as_declared(outcome).values() if not x.proved), None)


def _undecided(examination: Examination, outcomes: Sequence[Outcome]) -> Part | None:
    """The part that rests on these outcomes, unless they all came and are right."""
    if not outcomes:
        return Part(NOT_TESTED, False, "no case bears on it")
    if lacking := sum(bool(o.problem) for o in outcomes):
        status = NOT_TESTED if lacking == len(outcomes) else INCONCLUSIVE
        return Part(status, True, f"no result for {lacking} of its {len(outcomes)} cases")
    if wrong := len(set(outcomes).intersection(examination.wrong)):
        return Part(
            INCONCLUSIVE, True, f"another fault spoils {wrong} of its {len(outcomes)} cases"
        )
    return None


def _health_part(examination: Examination, untested: Mapping[str, str]) -> Part:
    flawed = [o for o in examination.wrong if examination.miss(o).flaw == "not finite"]
    if flawed:
        return Part(FAIL, True, f"not finite where the oracle is, in {len(flawed)} cases")
    if any(worst(examination.as_declared(o)).flaw == "not finite" for o in examination.failing):
        return Part(INCONCLUSIVE, True, "not finite in some cases, as the faults found would cause")
    detail = "finite where the oracle is, repeatable"
    if "inputs left alone" not in untested and not examination.op.contract.inplace:
        detail += ", inputs left alone"
    return Part(PASS, True, detail)


def _plain(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Random values at the usual shape tell every convention from the others."""
    return [o for o in outcomes if o.trial.name == f"plain-{o.trial.dtype}"]


def _conventions_found(examination: Examination) -> dict[str, object]:
    """Those that a case could have shown to be otherwise."""
    op, reading = examination.op, examination.reading
    readable = any(o not in examination.wrong for o in _plain(examination.judged))
    features = {None, *(f for o in examination.judged for f in o.trial.features)}
    shown = [entry for entry in op.conventions if readable and op.shown_with.get(entry) in features]
    return {e: reading[e] for e in op.conventions if e in shown or reading[e] != op.declared[e]}


def _conventions_part(examination: Examination, found: Mapping[str, object]) -> Part:
    told = {e: value for e, value in found.items() if not (e.endswith("_factor") and value == 1)}
    detail = ", ".join(f"{entry} {value}" for entry, value in told.items())
    return _undecided(examination, _plain(examination.outcomes)) or Part(PASS, True, detail)


def _structure_part(examination: Examination) -> Part:
    space = examination.op.space

    def shows(outcome: Outcome) -> list[str]:
        settings = outcome.trial.settings or {}
        texts = [size.shows for name, size in space.sizes.items() if int(settings.get(name, 0)) > 1]
        return [text for text in texts + [x.shows for _, x in space.levels(settings)] if text]

    ordinary = _uncrossed(examination.family("ordinary", examination.outcomes))
    outcomes = list(filter(shows, ordinary))
    held = dict.fromkeys(text for outcome in outcomes for text in shows(outcome))
    return _undecided(examination, outcomes) or Part(PASS, True, ", ".join(held))


def _accuracy_part(
    examination: Examination, precision: Mapping[str, str | None], only_conventions: bool
) -> Part:
    outcomes = [o for o in examination.outcomes if o.trial.family != "nan"]
    failing = [o for o in examination.failing if o.trial.family != "nan"]
    wrong = [o for o in examination.wrong if o.trial.family != "nan"]
    if wrong or (failing and not only_conventions):
        return Part(FAIL, True, f"{len(failing)} of {len(outcomes)} cases exceed the bound")
    if only_conventions:
        return Part(INCONCLUSIVE, True, "right only under the conventions found; declare them")
    if undecided := _undecided(examination, outcomes):
        return undecided
    judged = set(examination.judged)
    empty = [o for o in outcomes if o not in judged or _unproved(examination, o)]
    if len(empty) == len(outcomes) or examination.family("user", empty):
        names = [o.trial.name for o in examination.family("user", empty) or empty]
        return Part(INCONCLUSIVE, True, f"nothing is proved by {_listed(names)}")
    classes = ", ".join(f"{met} for {dtype} inputs" for dtype, met in precision.items() if met)
    multiple = f"{MULTIPLE} times"
    if any(o.trial.backward for o in outcomes):
        multiple += f" (gradients {GRADIENT_MULTIPLE})"
    detail = f"within {multiple} the error of sound algorithms"
    return Part(PASS, True, f"{detail}; class {classes}" if classes else detail)


def _parity_part(examination: Examination, parity: Parity, deviates: bool) -> Part:
    required = bool(examination.op.contract.exact)
    if deviates:
        return Part(INCONCLUSIVE, required, "the faults found change the results")
    status = PASS if parity.recipes or parity.as_original else INCONCLUSIVE
    return Part(status if parity.cases else NOT_TESTED, required, parity.detail)


def _accuracy_rows(
    examination: Examination, precision: Mapping[str, str | None]
) -> Iterator[Accuracy]:
    graded: dict[tuple[str, str], list[tuple[Miss, Outcome]]] = {}
    for outcome in examination.judged:
        for name, miss in examination.as_declared(outcome).items():
            if outcome.trial.family != "nan" and miss.proved:
                graded.setdefault((outcome.trial.dtype, name), []).append((miss, outcome))
    for (dtype, name), misses in graded.items():
        rows = []
        small = [(x, o) for x, o in misses if x.excess > 1 or o.trial.elements <= _SMALL]
        for miss, outcome in sorted(small or misses, key=lambda pair: -pair[0].excess)[:_NEAREST]:
            met = precision[dtype] or examination.grader.accepted(outcome.trial)
            reference = examination.op.reference(outcome.trial)
            errors = reference.errors(name, outcome.results.get(name), reference.truth[name])
            if miss.excess <= 1 and isinstance(errors, Errors):
                miss = reference.miss(errors, met, whole=True)
            row = Accuracy(dtype, name, met, miss.error, miss.bound, outcome.trial.name, miss.where)
            rows.append((miss.excess, row))
        yield max(rows, key=lambda pair: pair[0])[1]


def _coverage(examination: Examination) -> Coverage:
    largest: dict[str, int] = {}
    for outcome in examination.judged:
        for noun, size in examination.op.reach(outcome.trial).items():
            largest[noun] = max(size, largest.get(noun, 0))
    return Coverage(largest, dict(examination.grader.least_bias))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
    return ", ".join(names[:_NAMED]) + more


def _notes(examination: Examination) -> Iterator[str]:
    op = examination.op
    for step, error in examination.mishaps.items():
        yield f"{MISHAP} {step} ({error})"
    for name, why in list(examination.ill_conditioned.items())[:_NAMED]:
        yield f"Ill-conditioned, and not held against the kernel: {name} ({why})"
    if rest := list(examination.ill_conditioned)[_NAMED:]:
        yield f"Ill-conditioned too: {_listed(rest)}"
    unproved = {o.trial.name: x for o in examination.judged if (x := _unproved(examination, o))}
    if unproved:
        name, miss = next(iter(unproved.items()))
        yield (
            f"Some tiles of {_listed(list(unproved))} prove nothing, since sound algorithms lose "
            f"the result there too. On {name}, {miss}"
        )
    allowed = [
        n for o in examination.outcomes for n in health.written(examination, o, allowed=True)
    ]
    if allowed:
        yield f"It overwrote {', '.join(dict.fromkeys(allowed))}, as declared; it was handed copies"
    ordinary = examination.family("ordinary", examination.judged)
    other_dtypes = {
        f"{name} as {x.dtype} for {o.trial.dtype} inputs"
        for o in _plain(ordinary)
        for name, x in o.results.items()
        if x.dtype.name != op.result_dtype(o.trial, name)
    }
    if other_dtypes:
        yield f"It returns {', '.join(sorted(other_dtypes))}"
    for plain in _plain(ordinary):
        own = [o for o in ordinary if o.trial.dtype == plain.trial.dtype]
        usual, met = _class_met(examination, [plain]), _class_met(examination, own)
        if usual == "float32" and met not in (None, usual):
            name = next(o.trial.name for o in own if _class_met(examination, [o]) == met)
            yield f"{plain.trial.name} meets the {usual} class, but {name} only the {met} class"
