"""From a kernel's outcomes, however they were got, to its verdict."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from . import _health
from ._bounds import GRADIENT_MULTIPLE, MULTIPLE
from ._examination import Examination
from ._kernel import Kernel
from ._op import Op
from ._parity import Parity, parity_of
from ._symptoms import faults_of
from ._trial import RELATIONS, Fault, Outcome
from ._verdict import FAIL, INCONCLUSIVE, NOT_TESTED, PASS, Accuracy, Finding, Part, Verdict

_PROPERTIES = {
    "causal": "causal",
    "rows": "rows independent",
    "heads": "heads independent",
    "split": "split equals whole",
    "packed": "packed equals separate",
    "pool": "only the named slots written",
    "flag": "flags have their effect",
    "strides": "strides do not matter",
    "far": "64-bit offsets",
}


def judge(
    op: Op,
    kernel: str,
    outcomes: Sequence[Outcome],
    untested: Mapping[str, str],
    finish: Callable[[Examination, Fault], Finding],
    advance: Callable[[float], None],
    original: Kernel | None = None,
) -> Verdict:
    """`finish` gives each fault its saved case. `original` is the function given as `exact=`."""
    examination = Examination(op, outcomes, advance)
    faults = faults_of(examination)
    parity = parity_of(op, examination.judged, original)
    faults += [parity.fault] if parity.fault else []
    precision = {
        dtype: examination.class_met(o for o in examination.judged if o.trial.dtype == dtype)
        for dtype in dict.fromkeys(o.trial.dtype for o in examination.outcomes)
    }
    found = _conventions_found(examination)
    parts = {
        "health": _health_part(examination, untested),
        "conventions": _conventions_part(examination, found),
        "structure": _structure_part(examination),
        "accuracy": _accuracy_part(examination, precision),
        "parity": _parity_part(examination, parity),
    }
    for name in {fault.part for fault in faults}:
        names = ", ".join(dict.fromkeys(fault.name for fault in faults if fault.part == name))
        parts[name] = Part(FAIL, True, names)
    return Verdict(
        op=op.name,
        kernel=kernel,
        cases=len(examination.outcomes),
        parts=parts,
        findings=tuple(finish(examination, fault) for fault in faults),
        conventions=found,
        precision=precision,
        accuracy=tuple(_accuracy_rows(examination, precision)),
        recipes=parity.recipes,
        not_tested=dict(untested),
        notes=tuple(_notes(examination, precision)),
        contract=op.contract.options(),
    )


def _undecided(examination: Examination, outcomes: Sequence[Outcome]) -> Part | None:
    """The part that rests on these outcomes, unless they all came and are right."""
    if not outcomes:
        return Part(NOT_TESTED, False, "no case bears on it")
    if lacking := sum(bool(o.problem) for o in outcomes):
        status = NOT_TESTED if lacking == len(outcomes) else INCONCLUSIVE
        return Part(status, True, f"no result for {lacking} of its {len(outcomes)} cases")
    if wrong := sum(o in examination.wrong for o in outcomes):
        return Part(
            INCONCLUSIVE, True, f"another fault spoils {wrong} of its {len(outcomes)} cases"
        )
    return None


def _health_part(examination: Examination, untested: Mapping[str, str]) -> Part:
    flawed = [o for o in examination.wrong if examination.miss(o).flaw == "not finite"]
    if flawed:
        return Part(FAIL, True, f"not finite where the oracle is, in {len(flawed)} cases")
    if any(m.flaw == "not finite" for ms in examination.misses.values() for m in ms.values()):
        return Part(INCONCLUSIVE, True, "not finite in some cases, as the faults found would cause")
    detail = "finite where the oracle is, repeatable"
    if "inputs left alone" not in untested and not examination.op.contract.inplace:
        detail += ", inputs left alone"
    return Part(PASS, True, detail)


def _conventions_found(examination: Examination) -> dict[str, object]:
    """Those that a probe could have shown to be otherwise."""
    op = examination.op
    probes = examination.family("probe", examination.judged)
    deviating = {deviation.alternative.entry for deviation in examination.reader.deviations}
    readable = bool(probes) and not any(o in examination.wrong for o in probes)
    features = {f for o in examination.judged for f in o.trial.features}
    return {
        entry: examination.reader.reading[entry]
        for entry in op.conventions
        if entry in deviating or (readable and op.shown_with.get(entry) in (None, *features))
    }


def _conventions_part(examination: Examination, found: Mapping[str, object]) -> Part:
    probes = examination.family("probe", examination.outcomes)
    detail = ", ".join(f"{entry} {value}" for entry, value in found.items())
    return _undecided(examination, probes) or Part(PASS, True, detail)


def _structure_part(examination: Examination) -> Part:
    outcomes = [o for o in examination.outcomes if o.trial.family in _PROPERTIES]
    held = [text for family, text in _PROPERTIES.items() if examination.family(family, outcomes)]
    return _undecided(examination, outcomes) or Part(PASS, True, ", ".join(held))


def _accuracy_part(examination: Examination, precision: Mapping[str, str | None]) -> Part:
    op = examination.op
    outcomes = [o for o in examination.outcomes if o.trial.family != "nan"]
    own = [o for o in outcomes if o.trial.family not in RELATIONS] or outcomes
    failing = [o for o in own if o in examination.misses]
    deviations = [deviation.alternative for deviation in examination.reader.deviations]
    if failing:
        if any(o in examination.wrong for o in own) or any(
            a.kind != "convention" for a in deviations
        ):
            return Part(FAIL, True, f"{len(failing)} of {len(own)} cases exceed the bound")
        return Part(INCONCLUSIVE, True, "right only under the conventions found; declare them")
    if undecided := _undecided(examination, own):
        return undecided
    if not any(o in examination.tightest for o in own):
        return Part(INCONCLUSIVE, True, "every case is ill-conditioned")
    classes = ", ".join(f"{met} for {dtype} inputs" for dtype, met in precision.items() if met)
    multiple = f"{MULTIPLE} times"
    if op.differentiable and any(o.trial.backward for o in own):
        multiple += f" (gradients {GRADIENT_MULTIPLE})"
    detail = f"within {multiple} the error of sound algorithms"
    return Part(PASS, True, f"{detail}; class {classes}" if classes else detail)


def _parity_part(examination: Examination, parity: Parity) -> Part:
    required = bool(examination.op.contract.exact)
    if examination.reader.deviations and not required:
        return Part(INCONCLUSIVE, False, "the faults found change the results")
    status = PASS if parity.recipes or parity.as_original else INCONCLUSIVE
    return Part(status if parity.cases else NOT_TESTED, required, parity.detail)


def _accuracy_rows(
    examination: Examination, precision: Mapping[str, str | None]
) -> Iterator[Accuracy]:
    rows: dict[tuple[str, str], tuple[float, Accuracy]] = {}
    for outcome in examination.judged:
        trial = outcome.trial
        met = precision[trial.dtype] or examination.accepted(trial)
        for name, miss in examination.misses_of(outcome, met).items():
            if miss.excess > rows.get((trial.dtype, name), (-1.0,))[0] and trial.family != "nan":
                row = Accuracy(
                    trial.dtype, name, met, miss.error, miss.bound, trial.name, miss.where
                )
                rows[trial.dtype, name] = miss.excess, row
    return (row for _, row in rows.values())


def _notes(examination: Examination, precision: Mapping[str, str | None]) -> Iterator[str]:
    op = examination.op
    for name, why in examination.ill_conditioned.items():
        yield f"Ill-conditioned, and not held against the kernel: {name} ({why})"
    allowed = [
        n for o in examination.outcomes for n in _health.written(examination, o, allowed=True)
    ]
    if allowed:
        yield f"It overwrote {', '.join(dict.fromkeys(allowed))}, as declared; it was handed copies"
    other_dtypes = {
        f"{name} as {x.dtype} for {o.trial.dtype} inputs"
        for o in examination.ordinary()
        for name, x in o.results.items()
        if x.dtype.name != op.result_dtype(o.trial, name)
    }
    if other_dtypes:
        yield f"It returns {', '.join(sorted(other_dtypes))}"
    for dtype, met in precision.items():
        usual = examination.class_met(examination.ordinary(dtype))
        if met and usual == op.classes(dtype)[0] != met and not examination.misses:
            loosest = (o for o in examination.judged if o.trial.dtype == dtype)
            name = next(o.trial.name for o in loosest if examination.tightest[o] == met)
            yield f"Ordinary {dtype} cases meet the {usual} class, but {name} only the {met} class"
