"""GDN: how far prefill is from decode, one release of HF from another, and FLA from eager."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.compare import compare
from lastbit._base.profiles import FLA_PROFILE
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, number, percent

from . import _plans, _plot
from ._shared import select, steps, with_defaults
from ._study import Study, study

LENGTHS = (64, 256, 1024, 4096)
DECAY = 0.02
OTHERS: dict[str, _plans.Plan] = {
    "recurrent against chunked": {"rule": "recurrent"},
    "4.57 against 5.17": _plans.OLD_EAGER,
    "FLA against eager": {"profile": FLA_PROFILE},
}


@study
def gdn_gaps(*, seed: int = 0, progress: Progress = True) -> Study:
    """How far HF's chunked rule is from its recurrent one, 5.17 from 4.57, and eager from FLA."""
    rows = []
    for tokens in steps(LENGTHS, progress, "GDN gaps"):
        inputs = cases.gated_delta_rule(tokens=tokens, decay=DECAY, seed=seed)
        eager = _plans.run(inputs, {}, None)
        for pair, plan in OTHERS.items():
            out, state = map(compare, _plans.run(inputs, plan, None), eager)
            rows.append(
                {
                    "pair": pair,
                    "tokens": tokens,
                    "output_differing_share": out.differing_share,
                    "state_differing_share": state.differing_share,
                    "output_gap": out.rel_l2_error,
                    "state_gap": state.rel_l2_error,
                }
            )
    rule, release, fla = select(rows, tokens=LENGTHS[-1])
    return Study(
        "GDN: one implementation against another",
        f"At {LENGTHS[-1]:,} tokens, the recurrent rule that serves a model and the chunked rule "
        f"that trains it differ in {_gap(rule)}, and transformers 4.57 and 5.17 differ in "
        f"{_gap(release)}. FLA 0.6 and HF eager differ in {_gap(fla)}.",
        f"The inputs are {_plans.heads_of(inputs)}, with random keys and a mean g of -{DECAY}. "
        "Both sides of a pair have the bits that they have on Hopper, with BF16 outputs and FP32 "
        "states. A gap is the L2 norm of the difference, relative to that of the chunked rule of "
        "5.17. Releases up to 5.16 normalise q and k in BF16, and later ones in FP32. A gap of "
        "zero is not drawn.",
        with_defaults(cases.gated_delta_rule, {"tokens": LENGTHS, "decay": DECAY, "seed": seed})
        | {"plans": _plans.spelled(OTHERS)},
        {"gaps": rows},
        {"Share of differing elements, and size of the gap, by length": partial(_draw, rows)},
    )


def _gap(row: Row) -> str:
    share = percent(row["output_differing_share"])
    return f"{share} of the outputs, with states {number(row['state_gap'])} apart"


def _draw(rows: list[Row]) -> Figure:
    figure, panels = _plot.panels(2, 2, 5.4, sharex=True, sharey="row")
    parts = ("output", "state")
    gaps = [row[f"{part}_gap"] for row in rows for part in parts]
    for part, bits, norms in zip(parts, panels[:2], panels[2:], strict=True):
        _plot.lines(
            bits, rows, "tokens", f"{part}_differing_share", "pair", lambda x: np.multiply(x, 100)
        )
        bits.set(title=part.capitalize(), ylabel="elements that differ (%)", ylim=(-5, 105))
        bits.grid(color=_plot.GRID)
        hold = _plot.log_axis(norms, "y", "relative L2 gap", gaps)
        _plot.lines(norms, rows, "tokens", f"{part}_gap", "pair", hold)
        _plot.doubling_axis(norms, "sequence length (tokens)", LENGTHS)
    for axes in panels:
        axes.label_outer()
    _plot.legend(figure)
    return figure
