"""GDN: error against length."""

from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number

from . import _kernel, _plans, _plot
from ._plans import EAGER, Plan
from ._shared import (
    KERNEL,
    CaseLike,
    distinct,
    inputs_of,
    ratio,
    select,
    shapes,
    steps,
    with_defaults,
    worst,
)
from ._study import Study, study

PLANS: dict[str, Plan] = {
    EAGER: {},
    "HF eager, recurrent": {"rule": "recurrent"},
    "HF 4.57 eager": _plans.OLD_EAGER,
    "BF16 operands": {"operands": "bfloat16"},
    "BF16 state, chunked": {"state": "bfloat16"},
    "BF16 state, recurrent": {"rule": "recurrent", "state": "bfloat16"},
}
_OUTPUT, _STATE = "worst_head_output_error", "worst_head_state_error"


@study
def gdn_length(
    case: CaseLike | None = None,
    *,
    kernel: _kernel.Kernel = None,
    seed: int = 0,
    progress: Progress = True,
) -> Study:
    """Output and state error on ever longer starts of one sequence: a case's first, if given."""
    several = False
    if case is None:
        settings = _kernel.fitting("gated_delta_rule", kernel)
        settings |= {"tokens": 8192, "decay": 0.001, "seed": seed}
        settings = with_defaults(cases.gated_delta_rule, settings)
        inputs = cases.gated_delta_rule(**settings)
        source = f"{_plans.heads_of(inputs)}, with random keys and a mean g of -{settings['decay']}"
    else:
        whole = inputs_of("gated_delta_rule", case)
        inputs = _plans.first_tokens(whole)
        several = inputs["v"].size < whole["v"].size
        settings, source = {"case": shapes(inputs)}, "the first sequence of your case"
    lengths = [inputs["q"].shape[1]]
    while lengths[0] >= 64:
        lengths.insert(0, lengths[0] // 4)

    rows, casts = [], []
    for tokens in steps(lengths, progress, "GDN against length"):
        start = _plans.first_tokens(inputs, tokens)
        found, true = _plans.measure(start, PLANS, kernel)
        rows += [{"plan": row["plan"], "tokens": tokens} | row for row in found]
        casts.append({"tokens": tokens, "output_error": _plans.cast_error(start, true)})
    return Study(
        "GDN: error against length",
        _finding(rows) + " Only the case's first sequence was run." * several,
        f"The inputs are {source}. Errors are those of the worst head, against the oracle. The "
        "plans' outputs are taken in FP32, before the cast to the inputs' dtype, whose own cost is "
        "the dashed line; a kernel's output includes its cast. Plans are chunked unless they say "
        "otherwise.",
        settings | {"plans": _plans.spelled(PLANS)},
        {"errors": rows, "cast alone": casts},
        {"Error of the worst head, by length": partial(_draw, rows, casts)},
    )


def _finding(rows: list[Row]) -> str:
    def ends(plan: str) -> tuple[float, float]:
        errors = _plot.column(select(rows, plan=plan), _STATE)
        return errors[0], errors[-1]

    def change(plan: str) -> str:
        return "from {} to {}".format(*map(number, ends(plan)))

    plans = distinct(rows, "plan")
    if len(rows) == len(plans):
        errors = listed(f"{number(row[_STATE])} ({row['plan']})" for row in rows)
        return f"The case is too short to show a trend. Its state error is {errors}."
    steepest = max(plans, key=lambda plan: ratio(*reversed(ends(plan))))
    peak = worst(rows, _STATE)
    return (
        f"Between {rows[0]['tokens']:,} and {rows[-1]['tokens']:,} tokens, HF eager's state error "
        f"goes {change(EAGER)}"
        + (f", and your kernel's {change(KERNEL)}" if KERNEL in plans else "")
        + f"; the steepest trend is that of \N{LEFT DOUBLE QUOTATION MARK}{steepest}"
        f"\N{RIGHT DOUBLE QUOTATION MARK}, {change(steepest)}. The largest error is "
        f"{number(peak[_STATE])} ({peak['plan']})."
    )


def draw_panel(axes: Axes, rows: list[Row], name: str, scale: list[float]) -> None:
    hold = _plot.log_axis(axes, "y", _plot.ERROR, scale)
    _plot.lines(axes, rows, "tokens", name, "plan", hold)
    _plot.doubling_axis(axes, "sequence length (tokens)", distinct(rows, "tokens"))


def _draw(rows: list[Row], casts: list[Row]) -> Figure:
    figure, (output, state) = _plot.panels(1, 2, 4.2)
    cast = _plot.column(casts, "output_error")
    scale = cast + _plot.column(rows, _OUTPUT) + _plot.column(rows, _STATE)
    draw_panel(output, rows, _OUTPUT, scale)
    draw_panel(state, rows, _STATE, scale)
    output.plot(_plot.column(casts, "tokens"), cast, label="the cast alone", **_plot.GUIDE)
    output.set_title("Output")
    state.set_title("Final state")
    _plot.legend(figure, 4)
    return figure
