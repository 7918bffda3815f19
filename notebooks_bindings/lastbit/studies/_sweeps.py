"""GDN: FLA's arithmetic against key similarity, and KDA's gates against the rate of decay."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

from lastbit import cases
from lastbit._base.profiles import FLA_PROFILE
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number

from . import _plans, _plot, _safety
from ._plans import EAGER, Plan
from ._shared import Inputs, peaks, select, steps, with_defaults
from ._study import Study, study

_ERRORS = ("worst_head_output_error", "worst_head_state_error")
_FLA: dict[str, Plan] = {
    EAGER: {},
    "FLA, chunked": {"profile": FLA_PROFILE},
    "FLA, recurrent": {"profile": FLA_PROFILE, "rule": "recurrent"},
}
_KDA: dict[str, Plan] = {
    EAGER: {},
    "HF eager, recurrent": {"rule": "recurrent"},
    "BF16 operands": {"operands": "bfloat16"},
    "BF16 state, chunked": {"state": "bfloat16"},
    "BF16 state, recurrent": {"rule": "recurrent", "state": "bfloat16"},
}


def _sweep(
    plans: dict[str, Plan], fixed: Inputs, swept: str, values: Sequence[float], progress: Progress
) -> tuple[list[Row], Row]:
    """A row for each value of one of the generator's keywords and each plan, and the settings."""
    rows = []
    for x in steps(values, progress, f"GDN by {swept}"):
        keywords: Inputs = {**fixed, swept: x}
        found, _ = _plans.measure(cases.gated_delta_rule(**keywords), plans, None)
        rows += [{"plan": row["plan"], swept: x} | row for row in found]
    settings = with_defaults(cases.gated_delta_rule, fixed) | {swept: values}
    return rows, settings | {"plans": _plans.spelled(plans), **_safety.SETTINGS}


def _finding(rows: list[Row], swept: str) -> str:
    highest = peaks(rows, "plan", "worst_head_state_error")
    words = "the state's error peaks at " + listed(
        f"{number(row['worst_head_state_error'])} ({row['plan']})" for row in highest
    )
    for plan in (row["plan"] for row in highest):
        if unsafe := select(rows, plan=plan, safe=False):
            words += f". Not safe: {plan}, at a {swept} of "
            words += listed(f"{row[swept]:g}" for row in unsafe)
    return words + ("." if select(rows, safe=False) else ". All are safe throughout.")


@study
def gdn_fla(*, seed: int = 0, progress: Progress = True) -> Study:
    """How accurate FLA's own bits are beside HF eager's, as the keys of a head grow alike."""
    fixed = {"tokens": 512, "decay": 0.001, "seed": seed}
    rows, settings = _sweep(_FLA, fixed, "similarity", (0.0, 0.5, 0.8, 0.9, 0.99), progress)
    return Study(
        "GDN: FLA's arithmetic",
        f"As the keys grow alike, {_finding(rows, 'similarity')}",
        "The inputs are {tokens} tokens of {heads} heads of {key_size} in BF16, with a mean g of "
        "-{decay}. ".format(**settings)
        + f"FLA is the profile {FLA_PROFILE}, which has the bits of FLA's kernels on Hopper. The "
        "chunked kernels multiply BF16 operands on tensor cores, and the recurrent one works in "
        "FP32. FLA's outputs include their cast to BF16, and HF eager's is taken before it. "
        f"{_safety.MEANING}",
        settings,
        {"errors": rows},
        {"Error of the worst head, by key similarity": partial(_draw, rows, "similarity")},
    )


@study
def gdn_channel_gates(*, seed: int = 0, progress: Progress = True) -> Study:
    """The error of the rule with a gate for each channel, as in KDA, from slow decay to fast."""
    fixed = {"tokens": 256, "key_size": 64, "channel_gates": True, "seed": seed}
    rows, settings = _sweep(_KDA, fixed, "decay", (1e-3, 1e-2, 0.1, 1.0, 10.0), progress)
    return Study(
        "GDN: a gate for each channel (KDA)",
        f"With a gate for each channel, {_finding(rows, 'decay')}",
        "The inputs are {tokens} tokens of {heads} heads of {key_size} in BF16, with random keys. "
        "Decay is the mean of -g. ".format(**settings)
        + "The chunked rule takes each decay as the exp of a difference of running sums of g, so "
        "it never overflows, but those sums round more coarsely as they grow. Outputs are taken "
        f"before their cast. {_safety.MEANING}",
        settings,
        {"errors": rows},
        {"Error of the worst head, by decay": partial(_draw, rows, "decay")},
    )


def _draw(rows: list[Row], swept: str) -> Figure:
    figure, panels = _plot.panels(1, 2, 3.9)
    scale = [row[name] for row in rows for name in _ERRORS] + [_safety.least_limit("bfloat16")]
    for axes, name, title in zip(panels, _ERRORS, ("Output", "Final state"), strict=True):
        hold = _plot.log_axis(axes, "y", _plot.ERROR, scale)
        _plot.lines(axes, rows, swept, name, "plan", hold)
        axes.axhline(_safety.least_limit("bfloat16"), label="limit", **_plot.GUIDE)
        axes.set(title=title, xlabel="key similarity (cosine)")
        if swept == "decay":
            axes.set(xscale="log", xlabel="decay (mean of -g per token)")
    _plot.legend(figure)
    return figure
