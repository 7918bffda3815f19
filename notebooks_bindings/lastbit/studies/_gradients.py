"""GDN: the error of the gradients."""

from functools import partial

from matplotlib.figure import Figure

from lastbit import cases, oracle
from lastbit._base.arrays import Array
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number
from lastbit.checker._ops.gdn.gradients import of_twin

from . import _plot
from ._plans import EAGER, Plan, spelled
from ._shared import (
    CaseLike,
    Inputs,
    distinct,
    error,
    head_errors,
    inputs_of,
    select,
    shapes,
    steps,
    with_defaults,
    worst,
)
from ._study import Study, study

INPUTS: dict[str, Inputs] = {
    "random keys": {},
    "correlated keys": {"similarity": 0.8, "decay": 0.001, "beta_range": (0.5, 1)},
    "fast decay": {"decay": 10.0},
}
TOKENS = 256
PLANS: dict[str, Plan] = {
    EAGER: {},
    "TF32 operands": {"operands": "tf32"},
    "BF16 operands": {"operands": "bfloat16"},
}
_ERROR = "worst_head_error"


def upstream_for(inputs: Inputs, seed: int) -> Array:
    return cases.random(inputs["v"].shape, seed=seed, stream="upstream", dtype=inputs["q"].dtype)


def can_follow(plan: Plan) -> bool:
    """Whether the backward twin can do all that the plan says."""
    return plan.keys() <= {"operands", "chunk_size"}


def run(inputs: Inputs, upstream: Array, plan: Plan) -> dict[str, Array]:
    case = {"use_qk_l2norm_in_kernel": False, "scale": None} | inputs
    return of_twin(case, {"out": upstream}, **plan)


def truth(inputs: Inputs, upstream: Array) -> dict[str, Array]:
    found = oracle.gated_delta_rule_backward(**inputs, grad_out=upstream, progress=False)
    return {name: x for name, x in found._asdict().items() if inputs.get(name) is not None}


@study
def gdn_gradients(
    case: CaseLike | None = None, *, seed: int = 0, progress: Progress = True
) -> Study:
    """How far each gradient is from the true one, in HF eager and with narrow operands."""
    if case is None:
        fixed = {"tokens": TOKENS, "dtype": "float32", "with_state": True, "seed": seed}
        settings: Row = {
            x: with_defaults(cases.gated_delta_rule, INPUTS[x] | fixed) for x in INPUTS
        }
        sets = {name: cases.gated_delta_rule(**x) for name, x in settings.items()}
        source = (
            f"{TOKENS} tokens of two heads of 128 in FP32, so that no cast hides an error. The "
            "mean of -g is 0.02 for the random keys, 0.001 for those of similarity 0.8, and 10 for "
            "the fast decay"
        )
    else:
        sets = {"your case": inputs_of("gated_delta_rule", case)}
        settings, source = {"case": shapes(sets["your case"])}, "your case"
    rows = []
    for name, inputs in steps(list(sets.items()), progress, "GDN gradients"):
        upstream = upstream_for(inputs, seed)
        true = truth(inputs, upstream)
        for plan in PLANS:
            found = run(inputs, upstream, PLANS[plan])
            rows += [
                {"plan": plan, "inputs": name, "gradient": of, "error": error(found[of], x)}
                | {_ERROR: max(head_errors(found[of], x, 1 if of == "initial_state" else 2))}
                for of, x in true.items()
            ]
    eager, *narrow = (worst(select(rows, plan=plan), _ERROR) for plan in PLANS)
    others = [row for row in select(rows, plan=EAGER) if row["gradient"] != eager["gradient"]]
    return Study(
        "GDN: error of the gradients",
        f"HF eager's least accurate gradient is that of {eager['gradient']}, with an error of "
        f"{number(eager[_ERROR])} on {eager['inputs']}; no other is above "
        f"{number(worst(others, _ERROR)[_ERROR])}. The error reaches "
        + listed(
            f"{number(row[_ERROR])} with {row['plan']} ({row['gradient']}, on {row['inputs']})"
            for row in narrow
        )
        + ".",
        f"The inputs are {source}. The gradients are those that autograd finds through the chunked "
        "rule for a random gradient of the output, each in its input's dtype. With narrow "
        "operands, each product's result is stored in that format too. The errors in the finding "
        "and the plot are relative L2 norms of the worst head, against the oracle.",
        settings | {"plans": spelled(PLANS), "seed": seed},
        {"errors": rows},
        {"Error of each gradient, in its worst head": partial(_draw, rows)},
    )


def _draw(rows: list[Row]) -> Figure:
    figure, panels = _plot.panels(1, len(PLANS), 3.6, sharey=True)
    for axes, plan in zip(panels, PLANS, strict=True):
        hold = _plot.log_axis(axes, "y", _plot.ERROR, _plot.column(rows, _ERROR))
        _plot.lines(axes, select(rows, plan=plan), "gradient", _ERROR, "inputs", hold, linestyle="")
        axes.set(title=plan, xlabel="the gradient of")
        names = distinct(rows, "gradient")
        axes.set_xticks(names, [name.replace("_", "\n") for name in names])
        axes.margins(x=0.12)
        axes.label_outer()
    _plot.legend(figure, len(distinct(rows, "inputs")))
    return figure
