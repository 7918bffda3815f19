"""GDN: what a plan of precisions and methods costs."""

import itertools
import textwrap
from functools import partial

from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.compare import compare
from lastbit._base.host import in_default_environment
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, number

from . import _plans, _plot
from ._plans import EAGER, Plan
from ._shared import CaseLike, Inputs, distinct, inputs_of, peaks, select, shapes, steps, worst
from ._study import Study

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
)
INPUTS: dict[str, Inputs] = {
    "random keys": {"tokens": 1024},
    "correlated keys": {"tokens": 1024, "similarity": 0.8, "decay": 0.001, "beta_range": (0.5, 1)},
}


@in_default_environment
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
            `inverse_method`, `chunk_size`, `rule` and `profile`. What a plan leaves out is as in
            HF eager. With no plan, each choice is changed alone, and then in telling pairs.
        together: Also try the plans in pairs and all at once, and a narrow state at every token.
    """
    named = _plans.named((_plans.together(plans) if together else plans) or SURVEY)
    if case is None:
        sets = {name: cases.gated_delta_rule(**x, seed=seed) for name, x in INPUTS.items()}
        settings: Row = INPUTS | {"seed": seed}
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
        _finding(rows, cast, named),
        f"The inputs are {source}. Errors are relative L2 norms against the oracle, the output's "
        "before its cast to the inputs' dtype. The differing share counts the outputs that, once "
        "cast, are not HF eager's to the bit. Narrow formats round to nearest even; a tensor core "
        "that truncates may lose more. The chunked rule rounds a narrow state once a chunk, and "
        "the recurrent rule once a token, as a server does.",
        settings,
        {"errors": rows, "cast alone": casts},
        {"Error of the output and of the final state, by plan": partial(_draw, rows, cast)},
    )


def _finding(rows: list[Row], cast: float, named: dict[str, Plan]) -> str:
    eager, *others = peaks(rows, "plan", "output_error")
    peak = worst(others or [eager], "output_error")
    cost = f"an output error of {number(peak['output_error'])} on {peak['inputs']}"
    if peak["worst_head_output_error"] > 1.5 * peak["output_error"]:
        cost += f" ({number(peak['worst_head_output_error'])} in its worst head)"
    beside = f"{EAGER} has {number(eager['output_error'])}"
    if len(others) <= 1:
        return (
            f"The plan {peak['plan']} has {cost}, where {beside} at worst, and casting the output "
            f"costs {number(cast)}."
        )
    errors = {row["plan"]: row["output_error"] for row in others}
    costly = {name: named[name] for name, x in errors.items() if not x < cast}
    cheap = [name for name in errors if name not in costly]
    mixed = [name for name in cheap if _plans.first_holding(named[name], costly)]
    finding = (
        f"Casting the output ({number(cast)}) costs more than {len(cheap) - len(mixed)} of the "
        f"{len(others)} plans do, however they were combined; the worst is {peak['plan']}, with "
        f"{cost}, where {beside} at worst."
    )
    if mixed:
        finding += f" Cheap alone, but not in every combination: {'; '.join(mixed)}."
    return finding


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
