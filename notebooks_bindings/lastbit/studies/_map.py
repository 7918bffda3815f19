"""GDN: error over key similarity and decay."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number

from . import _kernel, _plans, _plot
from ._plans import EAGER, Plan
from ._shared import distinct, peaks, select, steps, with_defaults, worst
from ._study import Study, study

SIMILARITIES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
DECAYS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
TOKENS = 256
_STATE = "worst_head_state_error"
PLANS: dict[str, Plan] = {
    EAGER: {},
    "BF16 operands": {"operands": "bfloat16"},
    "FP32, repeated squaring": {"inverse_method": "squaring"},
}


@study
def gdn_map(*, kernel: _kernel.Kernel = None, seed: int = 0, progress: Progress = True) -> Study:
    """Where plans lose accuracy: over the cosine between keys, and the mean of -g."""
    settings = _kernel.fitting("gated_delta_rule", kernel)
    settings |= {"tokens": TOKENS, "seed": seed}
    rows = []
    grid = list(itertools.product(DECAYS, SIMILARITIES))
    for decay, similarity in steps(grid, progress, "GDN map"):
        place: Row = {"similarity": similarity, "decay": decay}
        inputs = cases.gated_delta_rule(**settings, **place)
        found, _ = _plans.measure(inputs, PLANS, kernel)
        rows += [{"plan": row["plan"]} | place | row for row in found]
    highest = peaks(rows, "plan", _STATE)
    peak = worst(highest, _STATE)
    return Study(
        "GDN: key similarity and decay",
        "Over the map the state error peaks at "
        + listed(f"{number(row[_STATE])} ({row['plan']})" for row in highest)
        + f", the highest at similarity {peak['similarity']:g} and decay {peak['decay']:g}.",
        f"Each cell is {TOKENS} tokens of {_plans.heads_of(inputs)}, with beta uniform on 0 to 1. "
        "Similarity is the typical cosine between two keys of a head, and decay is the mean of -g, "
        "so memory lasts about 1 / decay tokens. At the fastest decays the final state holds a "
        "token or two, and its error varies with the seed; the table has the output's too.",
        with_defaults(cases.gated_delta_rule, settings)
        | {"similarity": SIMILARITIES, "decay": DECAYS, "plans": _plans.spelled(PLANS)},
        {"peaks": highest, "errors": rows},
        {"Error of the worst head's final state, by key similarity and decay": partial(draw, rows)},
    )


def draw(rows: list[Row], heads: Sequence[Row] = ()) -> Figure:
    """Dots for `heads` take the place of the cells' figures."""
    plans = distinct(rows, "plan")
    figure, panels = _plot.panels(1, len(plans), 3.8, sharey=True)
    ticks = ([f"{x:g}" for x in SIMILARITIES], [f"{x:g}" for x in DECAYS])
    for axes, plan in zip(panels, plans, strict=True):
        cells = [_plot.column(select(rows, plan=plan, decay=x), _STATE) for x in DECAYS]
        text = None if heads else _plot.one_digit
        image = _plot.heatmap(axes, cells, ticks, _plot.error_colours(), text)
        axes.set(title=plan, xlabel="key similarity (cosine)", ylim=(-0.5, len(DECAYS) - 0.5))
        x = np.interp(_plot.column(heads, "similarity"), SIMILARITIES, range(len(SIMILARITIES)))
        decays = np.log(np.clip(_plot.column(heads, "decay"), DECAYS[0], DECAYS[-1]))
        y = np.interp(decays, np.log(DECAYS), range(len(DECAYS)))
        axes.scatter(x, y, s=18, color="white", edgecolors="black", linewidths=0.6)
    panels[0].set_ylabel("decay (mean of -g per token)")
    figure.colorbar(image, ax=panels, label=_plot.ERROR, extend="max", pad=0.015)
    return figure
