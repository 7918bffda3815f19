"""GDN: what a plan of precisions and methods costs."""

import textwrap
from functools import partial

from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.compare import compare
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, number

from . import _plans, _plot, _safety
from ._plans import EAGER, Plan
from ._safety import Tally
from ._shared import (
    CaseLike,
    Inputs,
    distinct,
    inputs_of,
    select,
    shapes,
    steps,
    with_defaults,
    worst,
)
from ._study import Study, study

SURVEY: tuple[Plan, ...] = (
    *({stage: x} for stage in _plans.STAGE_KEYS for x in ("tf32", "float16", "bfloat16")),
    *({"chunk_size": size} for size in (16, 32, 128, 256)),
    *({"inverse_method": x} for x in ("substitution", "doubling", "squaring", "newton_schulz")),
    *({"rule": "recurrent", "state": x} for x in ("tf32", "float16", "bfloat16")),
    *(
        {"inverse_method": x} | other
        for x in ("doubling", "newton_schulz")
        for other in ({"chunk_size": 128}, {"chunk_size": 256}, {"operands": "tf32"})
    ),
    {"operands": "bfloat16", "product": "tensor_core"},
)
FEW = 6  # plans, of which the finding speaks one by one
INPUTS: dict[str, Inputs] = {
    "random keys": {"tokens": 1024},
    "correlated keys": {"tokens": 1024, "similarity": 0.8, "decay": 0.001, "beta_range": (0.5, 1)},
}


@study
def what_if(
    *plans: Plan,
    case: CaseLike | None = None,
    seed: int = 0,
    progress: Progress = True,
    together: bool = False,
) -> Study:
    """What each plan for a GDN kernel would cost in accuracy, beside HF eager.

    Args:
        plans: Dicts of `lastbit.simulate.gated_delta_rule`'s keywords: `state`, `operands`,
            `accumulate` and `inverse` ("float32", "tf32", "float16" or "bfloat16"),
            `inverse_method`, `product`, `chunk_size`, `rule` and `profile`. What a plan leaves out
            is as in HF eager. With no plan, each choice is changed alone, then in telling pairs.
        together: Also try the plans in pairs and all at once, and a narrow state at every token.
    """
    named = _plans.named((_plans.together(plans) if together else plans) or SURVEY)
    if case is None:
        sets = {name: cases.gated_delta_rule(**x, seed=seed) for name, x in INPUTS.items()}
        settings: Row = {
            name: with_defaults(cases.gated_delta_rule, x | {"seed": seed})
            for name, x in INPUTS.items()
        } | {"seed": seed}
        source = (
            "{tokens:,} tokens of two heads of 128 in BF16; the correlated keys have similarity "
            "{similarity}, a mean g of -{decay} and beta from {beta_range[0]} to {beta_range[1]}"
        ).format(**INPUTS["correlated keys"])
    else:
        sets = {"your case": inputs_of("gated_delta_rule", case)}
        settings, source = {"case": shapes(sets["your case"])}, "your case"
    tally, rows, casts = Tally(), list[Row](), []
    for index, (name, inputs) in enumerate(steps(list(sets.items()), progress, "what if"), 1):
        true, eager = _plans.truth(inputs), _plans.run(inputs, {})
        limits, bits = _plans.limits(tally, inputs, true, eager), eager[0].astype(inputs["q"].dtype)
        casts.append({"inputs": name, "output_error": _plans.cast_error(inputs, true)})
        for plan in named:
            result = _plans.run(inputs, named[plan])
            _plans.judge(
                tally, plan, {"number": index, "case": name, "sequence": 0}, limits, result
            )
            moved = compare(result[0].astype(bits.dtype), bits).differing_share
            errors = _plans.errors_in(tally, plan, index)
            rows.append({"plan": plan, "inputs": name} | errors | {"differing_share": moved})
    rows.sort(key=lambda row: list(named).index(row["plan"]))
    cast = worst(casts, "output_error")["output_error"]
    answers = _plans.answers(tally, named, plans or SURVEY)
    return Study(
        "What if: the cost of a plan",
        "\n".join([*_finding(rows, answers, cast), *tally.note()]),
        f"The inputs are {source}. Errors are relative L2 norms against the oracle, the output's "
        "before its cast to the inputs' dtype. The differing share counts the outputs that, once "
        "cast, are not HF eager's to the bit. Narrow formats round to nearest even; a kernel that "
        "truncates may lose more. The chunked rule rounds a narrow state once a chunk, and the "
        f"recurrent rule once a token, as a server does. {_safety.MEANING} So a plan can be unsafe "
        "where its error over a whole head, which the plot shows, is under the limit.",
        settings | {"plans": _plans.spelled(named), **_safety.SETTINGS},
        {"errors": rows, "cast alone": casts, "verdicts": answers},
        {"Error of the worst head, by plan. A filled mark is not safe": partial(_draw, rows, cast)},
    )


def _finding(rows: list[Row], answers: list[Row], cast: float) -> list[str]:
    eager = worst(select(rows, plan=EAGER), "worst_head_output_error")["worst_head_output_error"]
    beside = (
        f"{EAGER}'s output error is {number(eager)} in its worst head, and the cast to the inputs' "
        f"dtype adds {number(cast)}."
    )
    if len(answers) <= FEW:
        return [*map(_safety.in_words, answers), beside]
    mixed = [row["subject"] for row in answers if row["fails_in"]]
    unsafe = [row for row in select(answers, safe=False) if not row["fails_in"]]
    words = [
        f"Of {len(answers)} plans, {len(select(answers, safe=True))} are safe on these inputs in "
        f"every combination that was run, and {len(unsafe)} are not safe. {beside}"
    ]
    if unsafe:
        words.append(_safety.in_words(max(unsafe, key=_safety.excess)))
    if mixed:
        words.append(f"Safe alone, but not in every combination: {'; '.join(mixed)}.")
    return words


def _draw(rows: list[Row], cast: float) -> Figure:
    plans = distinct(rows, "plan")
    labels = [textwrap.fill(plan, 44) for plan in plans]
    lines = 1 + max(label.count("\n") for label in labels)
    figure, panels = _plot.panels(1, 2, 1.7 + len(plans) * (0.08 + 0.16 * lines), sharey=True)
    names = ("worst_head_output_error", "worst_head_state_error")
    scale = [cast, *(row[name] for row in rows for name in names)]
    for axes, name in zip(panels, names, strict=True):
        hold = _plot.log_axis(axes, "x", _plot.ERROR, scale)
        for index, inputs in enumerate(distinct(rows, "inputs")):
            own = select(rows, inputs=inputs)
            errors = hold(_plot.column(own, name))
            axes.plot(errors, range(len(plans)), label=inputs, **_plot.marks(2 * index))
            unsafe = [i for i, row in enumerate(own) if row["safe"] is False]
            axes.plot(errors[unsafe], unsafe, **_plot.marks(2 * index, filled=True))
    output, state = panels
    output.axvline(cast, label="the cast alone", **_plot.GUIDE)
    output.set_yticks(range(len(plans)), labels)
    output.set(title="Output", ylabel="plan", ylim=(len(plans) - 0.5, -0.5))
    state.set_title("Final state")
    _plot.legend(figure)
    return figure
