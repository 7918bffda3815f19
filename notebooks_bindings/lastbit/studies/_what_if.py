"""GDN: what a plan of precisions and methods costs."""

import itertools
import textwrap
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.compare import compare
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, number

from . import _plans, _plot
from ._plans import EAGER, Plan
from ._shared import CaseLike, distinct, inputs_of, select, shapes, steps, worst
from ._study import Study

SURVEY: tuple[Plan, ...] = (
    *({stage: x} for stage in _plans.STAGE_KEYS for x in ("tf32", "float16", "bfloat16")),
    *({"chunk_size": size} for size in (16, 32, 128, 256)),
    *({"inverse_method": x} for x in ("substitution", "doubling", "squaring", "newton_schulz")),
)
INPUTS: dict[str, dict[str, Any]] = {
    "random keys": {"tokens": 1024},
    "correlated keys": {"tokens": 1024, "similarity": 0.8, "decay": 0.001, "beta_range": (0.5, 1)},
}


def what_if(
    *plans: Plan, case: CaseLike | None = None, seed: int = 0, progress: Progress = True
) -> Study:
    """What each plan for a GDN kernel would cost in accuracy, beside HF eager.

    Args:
        plans: Dicts of `lastbit.simulate.gated_delta_rule`'s keywords: `state`, `operands`,
            `accumulate` and `inverse` ("float32", "tf32", "float16" or "bfloat16"),
            `inverse_method`, `chunk_size`, `rule` and `profile`. What a plan leaves out is as in
            HF eager. With no plan, each choice is changed alone.
    """
    named = _plans.named(plans or SURVEY)
    if case is None:
        sets = {name: cases.gated_delta_rule(**x, seed=seed) for name, x in INPUTS.items()}
        settings: dict[str, Any] = INPUTS | {"seed": seed}
        source = (
            "{tokens:,} tokens of two heads of 128 in BF16; the correlated keys have similarity "
            "{similarity}, a mean g of -{decay} and beta from {beta_range[0]} to {beta_range[1]}"
        ).format(**INPUTS["correlated keys"])
    else:
        sets = {"your case": inputs_of("gated_delta_rule", case)}
        settings, source = {"case": shapes(sets["your case"])}, "your case"
    true = {name: _plans.truth(inputs) for name, inputs in sets.items()}
    eager = {name: _plans.run(inputs, {}, None)[0] for name, inputs in sets.items()}
    casts = [{"inputs": x, "output_error": _plans.cast_error(sets[x], true[x])} for x in sets]

    rows = []
    for plan, name in steps(list(itertools.product(named, sets)), progress, "what if"):
        result = _plans.run(sets[name], named[plan])
        moved = compare(result[0].astype(eager[name].dtype), eager[name]).differing_share
        errors = _plans.errors(result, true[name])
        rows.append({"plan": plan, "inputs": name} | errors | {"differing_share": moved})
    cast = worst(casts, "output_error")["output_error"]
    return Study(
        "What if: the cost of a plan",
        _finding(rows, cast),
        f"The inputs are {source}. Errors are relative L2 norms against the oracle, the output's "
        "before its cast to the inputs' dtype. The differing share counts the outputs that, once "
        "cast, are not HF eager's to the bit. Narrow formats round to nearest even; a tensor core "
        "that truncates may lose more.",
        settings,
        {"errors": rows, "cast alone": casts},
        {"Error of the output and of the final state, by plan": partial(_draw, rows, cast)},
    )


def _finding(rows: list[Row], cast: float) -> str:
    peaks = [worst(select(rows, plan=plan), "output_error") for plan in distinct(rows, "plan")]
    eager, peaks = peaks[0], peaks[1:] or peaks
    peak = worst(peaks, "output_error")
    cost = f"an output error of {number(peak['output_error'])} on {peak['inputs']}"
    beside = f"{EAGER} has {number(eager['output_error'])}"
    if len(peaks) == 1:
        return (
            f"The plan {peak['plan']} has {cost}, where {beside} at worst, and casting the output "
            f"costs {number(cast)}."
        )
    cheap = sum(row["output_error"] < cast for row in peaks)
    return (
        f"Casting the output ({number(cast)}) costs more than {cheap} of the {len(peaks)} plans "
        f"do; the worst is {peak['plan']}, with {cost}, where {beside} at worst."
    )


def _draw(rows: list[Row], cast: float) -> Figure:
    plans = distinct(rows, "plan")
    labels = [textwrap.fill(plan, 44) for plan in plans]
    lines = 1 + max(label.count("\n") for label in labels)
    figure, panels = _plot.panels(1, 2, 1.7 + len(plans) * (0.08 + 0.16 * lines), sharey=True)
    scale = [cast, *_plot.column(rows, "output_error"), *_plot.column(rows, "state_error")]
    for axes, name in zip(panels, ("output_error", "state_error"), strict=True):
        hold = _plot.log_axis(axes, "x", _plot.ERROR, scale)
        for index, inputs in enumerate(distinct(rows, "inputs")):
            errors = hold(_plot.column(select(rows, inputs=inputs), name))
            axes.plot(errors, range(len(plans)), ls="", label=inputs, **_plot.style(2 * index))
    output, state = panels
    output.axvline(cast, label="the cast alone", **_plot.GUIDE)
    output.set_yticks(range(len(plans)), labels)
    output.set(title="Output", ylabel="plan", ylim=(len(plans) - 0.5, -0.5))
    state.set_title("Final state")
    _plot.legend(figure)
    return figure
