"""Plots of a `Tally`: the error by case and head, and along the tokens of the worst head."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from lastbit._base.tabular import Row

from . import _plot
from ._safety import STATE, STRETCH, Tally, Trace, excess, head_of

_OVER = "#FF2B2B"
_MOST_LABELS = 34
_LABEL_LENGTH = 30


def plots(
    tally: Tally, subjects: Sequence[str], cases: list[Row], noun: str = "head"
) -> dict[str, Callable[[], Figure]]:
    """By caption. `noun` is what a head is called."""
    found: dict[str, Callable[[], Figure]] = {}
    judged = [name for name in subjects if name in tally.traces]
    judged.sort(key=lambda name: excess(tally.traces[name].row) <= 1)  # the failures first
    if cells := {name: tally.heads(name) for name in judged}:
        caption = f"The error at the worst place of each case and {noun}. A cross is over the limit"
        found[caption] = partial(_draw_map, cells, cases, noun)
    traces = {name: tally.traces[name] for name in cells}
    if over := {name: x for name, x in traces.items() if excess(x.row) > 1 and len(x.errors) > 1}:
        caption = "The error along the tokens, at the worst place that is over the limit"
        found[caption] = partial(_draw_traces, over)
    return found


def _grid(count: int, height: float) -> tuple[Figure, list[Axes]]:
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    figure, panels = _plot.panels(down, across, down * height + 0.3, sharey=True)
    for axes in panels[count:]:
        axes.remove()
    return figure, panels[:count]


def _label(case: Row) -> str:
    """The end of a name tells layers apart. A character that the font may lack becomes "?"."""
    name = "".join(c if " " <= c <= "~" else "?" for c in case["case"])
    return name if len(name) <= _LABEL_LENGTH else "..." + name[3 - _LABEL_LENGTH :]


def _draw_map(cells: dict[str, list[Row]], cases: list[Row], noun: str) -> Figure:
    every = [row for rows in cells.values() for row in rows]
    count, heads = len(cases), 1 + max(_plot.column(every, "head"))
    figure, panels = _grid(len(cells), 1.3 + 0.2 * min(count, _MOST_LABELS))
    errors = np.clip([x for x in _plot.column(every, "error") if x > 0] or [1], 1e-8, 1)
    top = math.ceil(math.log10(errors.max()))
    colours = LogNorm(10.0 ** min(math.floor(math.log10(errors.min())), top - 1), 10.0**top)
    for axes, (subject, rows) in zip(panels, cells.items(), strict=True):
        values = np.full((count, heads), np.nan)
        for row in rows:
            values[row["number"] - 1, row["head"]] = row["error"]
        image = _plot.heatmap(axes, values, None, colours, None)
        over = [row for row in rows if excess(row) > 1]
        x, y = _plot.column(over, "head"), np.array(_plot.column(over, "number")) - 1
        axes.scatter(x, y, min(36, 600 / max(count, heads)), _OVER, marker="x", linewidths=1.2)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.set(xlabel=noun, xlim=(-0.5, heads - 0.5), ylim=(count - 0.5, -0.5))
        axes.set_title(textwrap.fill(subject, 32), size=10)
    ticks = range(0, count, math.ceil(count / _MOST_LABELS))
    for axes in panels:
        axes.set_yticks(ticks, [_label(cases[i]) for i in ticks], size=8.5, **_plot.AS_TYPED)
    slim = 6 * figure.get_figheight()  # as wide in a tall figure as in a low one
    figure.colorbar(image, ax=panels, label=_plot.ERROR, extend="max", pad=0.015, aspect=slim)
    return figure


def _draw_traces(traces: dict[str, Trace]) -> Figure:
    figure, panels = _grid(len(traces), 2.9)
    scale = np.concatenate(
        [x for trace in traces.values() for x in (*trace[1:], [trace.row["error"]])]
    )
    for axes, (subject, (row, errors, limits)) in zip(panels, traces.items(), strict=True):
        hold = _plot.log_axis(axes, "y", _plot.ERROR, scale)
        edges = STRETCH * np.arange(len(errors) + 1)
        axes.stairs(hold(errors), edges, baseline=None, label="error", linewidth=2)
        axes.stairs(hold(limits), edges, baseline=None, label="limit", **_plot.GUIDE)
        if row["part"] == STATE:
            at_end = edges[-1:], hold([row["error"]])
            axes.plot(*at_end, label=STATE, clip_on=False, **_plot.marks(2, filled=True))
        place = f"{_label(row)}, {head_of(row)}"
        title = "\n".join(textwrap.fill(x, 40) for x in (subject, place))
        axes.set_title(title, size=9.5, **_plot.AS_TYPED)
        axes.set(xlabel="token", xlim=(0, edges[-1]))
        if not axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel("")
    _plot.legend(figure)
    return figure
