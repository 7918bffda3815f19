"""Which sections a report has, in order, and which it lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from lastbit import cases, studies
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed
from lastbit._evidence import headline
from lastbit._ops.registry import SPECS
from lastbit._ops.spec import Keywords
from lastbit.studies import Study, _kernel, _layer, _map, _plans, _safety, _what_if
from lastbit.studies._shared import select

from .request import INVERSE, OPS, RULE, Request

Section: TypeAlias = Callable[[Progress], Study]

_STAND_INS: dict[str, Mapping[str, Keywords]] = {
    "rope": {"random values": {}},
    RULE: _what_if.INPUTS,
    INVERSE: {"random keys": {}, "correlated keys": {"similarity": 0.8}},
}


def _generated(op: str, asked: Request) -> list[cases.Case]:
    """They stand in for the user's cases, where there is only a plan or a kernel."""
    kernel = asked.kernels.get(op)
    if kernel and op not in _STAND_INS:
        return [cases.Case(op, "generated values", _kernel.usual_case(op, kernel, asked.seed))]
    if not (kernel or (op == RULE and asked.plans)):
        return []
    fitting = {} if op == INVERSE else _kernel.fitting(op, kernel)
    generate = partial(SPECS[op].generate, seed=asked.seed, **fitting)
    return [cases.Case(op, f"generated {x}", generate(**_STAND_INS[op][x])) for x in _STAND_INS[op]]


def _section(study: Callable[..., Study], *arguments: object, **keywords: object) -> Section:
    return lambda progress: study(*arguments, **keywords, progress=progress)


def _key(op: str) -> str:
    return {RULE: "your_gdn", INVERSE: "your_inverse"}.get(op, f"your_{op}")


def yours(asked: Request) -> dict[str, Section]:
    """The sections on the user's cases, plans and kernels."""
    found: dict[str, Section] = {}
    for op in OPS:
        if not (given := asked.cases[op] or _generated(op, asked)):
            continue
        study: Callable[..., Study] = studies.inverse_cases
        if op == RULE:
            study = partial(studies.gdn_cases, gradients=asked.gradients)
        elif op != INVERSE:
            study = partial(studies.layer_cases, op)
        plans = asked.plans if op == RULE else ()
        found[_key(op)] = _section(study, given, *plans, kernel=asked.kernels.get(op))
    if asked.plans:
        costs = _section(studies.what_if, *asked.plans, together=True, seed=asked.seed)
        title = "Your plans, on generated inputs"
        found["your_plans"] = lambda progress: replace(costs(progress), title=title)
    return found


def survey(asked: Request) -> dict[str, Section]:
    seeded = partial(_section, seed=asked.seed)
    kernel = asked.kernels.get
    return {
        "rope_rounding": seeded(studies.rope_rounding, kernel=kernel("rope")),
        "rope_angles": seeded(studies.rope_angles, asked.config, layer_type=asked.layer_type),
        "layer_ops": seeded(studies.layer_ops),
        "gdn_length": seeded(studies.gdn_length, kernel=kernel(RULE)),
        "gdn_gaps": seeded(studies.gdn_gaps),
        "gdn_fla": seeded(studies.gdn_fla),
        "gdn_channel_gates": seeded(studies.gdn_channel_gates),
        "gdn_map": seeded(studies.gdn_map, kernel=kernel(RULE)),
        "gdn_stages": seeded(studies.gdn_stages),
        "gdn_gradients": seeded(studies.gdn_gradients),
        "what_if": seeded(studies.what_if),
        "inverse": seeded(studies.inverse, kernel=kernel(INVERSE)),
    }


def _warnings(name: str, plan: _plans.Plan, done: Mapping[str, Study]) -> Iterator[str]:
    """Where a plan that is safe on the user's cases has failed on other inputs."""
    for study in (done[key] for key in ("your_plans", "what_if") if key in done):
        unsafe = select(study.tables["errors"], safe=False)
        failing = {row["plan"]: study.settings["plans"][row["plan"]] for row in unsafe}
        if how := "alone" if plan in failing.values() else _plans.failure_of(plan, failing):
            yield (
                f"On generated inputs, though, the plan {name} fails {how}: see "
                f"\N{LEFT DOUBLE QUOTATION MARK}{study.title}\N{RIGHT DOUBLE QUOTATION MARK}."
            )
            return


def _answer(done: Mapping[str, Study], asked: Request) -> Study | None:
    judged = [op for op in OPS if _key(op) in done]
    # What is tried in the place of a plan or a kernel counts only if the user gave neither.
    wanted = [op for op in judged if op in asked.kernels or (op == RULE and asked.plans)] or judged
    rows: list[Row] = [x for op in wanted for x in done[_key(op)].tables.get("answers", ())]
    if not rows:
        return None
    rows.sort(key=_safety.rank)
    plans = done["your_gdn"].settings["plans"] if RULE in judged else {}
    words = []
    if not (asked.plans or asked.kernels):
        words.append(
            "You gave no plan and no kernel, so common shortcuts were tried on your cases."
        )
    for row in rows:
        words.append(_safety.in_words(row))
        if row["safe"] and (name := row["subject"]) in plans:
            words[-1] = " ".join([words[-1], *_warnings(name, plans[name], done)])
    words += [f"{done[_key(op)].title}. {note}" for op in wanted for note in done[_key(op)].notes]
    if lacking := [op for op in wanted if not asked.cases[op]]:
        words.append(f"Generated inputs stand in for your cases of {listed(lacking)}.")
    if asked.skipped:
        words.append(
            f"Files that were skipped, and are listed as left out: {len(asked.skipped):,}."
        )
    return Study(
        "The answer", "\n".join(words), _safety.MEANING, _safety.SETTINGS, {"answers": rows}
    )


def finished(done: dict[str, Study], asked: Request) -> dict[str, Study]:
    """With what one section takes from another, and with the answer first."""
    if "gdn_map" in done and asked.cases[RULE]:
        study = done["gdn_map"]
        dots = partial(_map.draw, study.tables["errors"], done["your_gdn"].tables["heads"])
        caption = "Your heads as dots on that map, by each case's first sequence"
        done = done | {"gdn_map": replace(study, _plots={**study._plots, caption: dots})}
    if "your_plans" in done:
        finding = done["your_plans"].finding
        for row in select(done["your_gdn"].tables["answers"], safe=False):
            plan = f": the plan {row['subject']}."
            finding = finding.replace(f"Safe{plan}", f"Safe here, but not on your cases{plan}")
        done = done | {"your_plans": replace(done["your_plans"], finding=finding)}
    answer = _answer(done, asked)
    return ({"answer": answer} if answer else {}) | done


def left_out(asked: Request, rows: Sequence[headline.Row]) -> list[str]:
    """`rows` are the headline's, of which there are none without the survey."""
    no_kernel = [op for op in OPS if op not in asked.kernels]
    no_cases = [op for op in (RULE, *_layer.TITLES) if not asked.cases[op]]
    no_stages = {*asked.cases[RULE]} - {*asked.cases[INVERSE]}
    parts = {
        "The general survey: there was --no-survey.": not rows,
        "The GPU kernels: they need a GPU, torch and a build with CUDA.": any(
            row.device == "CPU" for row in rows
        ),
        "A live comparison with HF eager: its bits come from a recording.": any(
            row.reference != "live" for row in rows
        ),
        "Eager's times: they need torch and transformers.": any(
            row.eager_microseconds is None for row in rows
        ),
        "Your model's RoPE angles: there was no --config, so Qwen3.5's stand in.": rows
        and not asked.config,
        "Your plans for a GDN kernel: there was no --plan.": not asked.plans,
        "The gradients on your cases: there was no --gradients.": asked.cases[RULE]
        and not asked.gradients,
        "The inverse on cases with a gate for each channel: lastbit has no stages for them.": (
            no_stages
        ),
        f"Your inputs of {', '.join(no_cases)}: there were no such --cases.": no_cases,
        f"Your kernel for {', '.join(no_kernel)}: there was no such --kernel.": no_kernel,
    }
    skipped = [f"The file {str(path)!r}: {reason}." for path, reason in asked.skipped.items()]
    return [part for part, missing in parts.items() if missing] + skipped
