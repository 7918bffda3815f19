"""GDN: the error of the gradients."""

from functools import partial

from matplotlib.figure import Figure

from lastbit import cases, oracle
from lastbit._base.host import in_default_environment
from lastbit._base.profiles import parity_unwarned
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, number
from lastbit._ops.gdn.backward import chunk_gated_delta_rule_backward

from . import _plot
from ._shared import CaseLike, Inputs, distinct, error, inputs_of, shapes, steps, worst
from ._study import Study

INPUTS: dict[str, Inputs] = {
    "random keys": {},
    "correlated keys": {"similarity": 0.8, "decay": 0.001, "beta_range": (0.5, 1)},
    "fast decay": {"decay": 10.0},
}
TOKENS = 512


@in_default_environment
def gdn_gradients(
    case: CaseLike | None = None, *, seed: int = 0, progress: Progress = True
) -> Study:
    """How far each of HF eager's gradients is from the true one, for a random upstream gradient."""
    if case is None:
        generate = partial(cases.gated_delta_rule, tokens=TOKENS, dtype="float32", seed=seed)
        sets = {name: generate(**x, with_state=True) for name, x in INPUTS.items()}
        settings: Row = INPUTS | {"tokens": TOKENS, "seed": seed}
        source = (
            f"{TOKENS} tokens of two heads of 128 in FP32, so that no cast hides an error. The "
            "mean of -g is 0.02 for the random keys, 0.001 for those of similarity 0.8, and 10 for "
            "the fast decay"
        )
    else:
        sets = {"your case": inputs_of("gated_delta_rule", case)}
        settings, source = {"case": shapes(sets["your case"]), "seed": seed}, "your case"
    rows = []
    for name, inputs in steps(list(sets.items()), progress, "GDN gradients"):
        upstream = cases.random(inputs["v"].shape, seed=seed, dtype=inputs["q"].dtype)
        true = oracle.gated_delta_rule_backward(**inputs, grad_out=upstream, progress=False)
        with parity_unwarned():  # outside the envelope the class of error is the same
            found = chunk_gated_delta_rule_backward(**inputs, grad_out=upstream)
        rows += [
            {"inputs": name, "gradient": of, "error": error(x, getattr(true, of))}
            for of, x in found._asdict().items()
            if x is not None
        ]
    peak = worst(rows, "error")
    others = worst((row for row in rows if row["gradient"] != peak["gradient"]), "error")
    return Study(
        "GDN: error of the gradients",
        f"HF eager's least accurate gradient is that of {peak['gradient']}, with an error of "
        f"{number(peak['error'])} on {peak['inputs']}; no other is above "
        f"{number(others['error'])}.",
        f"The inputs are {source}. The gradients are those that autograd finds through the chunked "
        "rule, each in its input's dtype. Errors are relative L2 norms against the oracle.",
        settings,
        {"errors": rows},
        {"Error of each gradient": partial(_draw, rows)},
    )


def _draw(rows: list[Row]) -> Figure:
    figure, [axes] = _plot.panels(1, 1, 3.4)
    hold = _plot.log_axis(axes, "y", _plot.ERROR, _plot.column(rows, "error"))
    _plot.lines(axes, rows, "gradient", "error", "inputs", hold, linestyle="")
    axes.set_xlabel("the gradient of")
    _plot.legend(figure, len(distinct(rows, "inputs")))
    return figure
