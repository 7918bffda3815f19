"""The drawing that the studies share."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.tabular import Row

from ._shared import KERNEL, distinct, select

# Okabe and Ito's colours, which colour-blind readers can tell apart; the markers differ too.
COLOURS = ("#0072B2", "#009E73", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = (("o", 9), ("s", 4.5), ("^", 7), ("D", 4.5), ("v", 7), ("+", 9))  # none hides another
GUIDE: Keywords = {"color": "#555555", "linestyle": "--", "linewidth": 1}
GRID = "#e6e6e6"
ERROR = "relative L2 error"
AS_TYPED: Keywords = {"parse_math": False, "usetex": False}
"""For a text that holds a user's words."""


def panels(rows: int, columns: int, height: float, **options: Foreign) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def style(index: int, name: str = "") -> Keywords:
    if name == KERNEL:
        return {"color": "black", "marker": "*", "markersize": 9, "zorder": 3}
    marker, size = MARKERS[index]
    return {"color": COLOURS[index], "marker": marker, "markersize": size, "fillstyle": "none"}


def marks(index: int, *, filled: bool = False) -> Keywords:
    """A `style` with no line."""
    return style(index) | {"linestyle": "", "fillstyle": "full" if filled else "none"}


def log_axis(
    axes: Axes, which: str, label: str, values: Iterable[float]
) -> Callable[[ArrayLike], Array]:
    """Fits whole decades around the values, up to 1000, and returns what holds values to them."""
    positive = np.array([x for x in values if x > 0] or [1.0]).clip(max=1e4)
    low = 10 ** np.floor(np.log10(positive.min()))
    top = min(10 ** np.ceil(np.log10(positive.max())), 1e3)
    if positive.max() > top:
        label += "\n(1000 or more: at the edge)"
    limits = (min(low, top / 10) / 1.5, top * 1.5)
    axes.set(**{f"{which}scale": "log", f"{which}label": label, f"{which}lim": limits})
    getattr(axes, f"{which}axis").set_minor_locator(NullLocator())
    axes.grid(color=GRID)
    axes.set_axisbelow(True)
    return lambda x: np.where(np.equal(x, 0), np.nan, np.fmin(x, top))


def column(rows: Iterable[Row], name: str) -> list[Foreign]:
    return [row[name] for row in rows]


def lines(
    axes: Axes,
    rows: Sequence[Row],
    x: str,
    y: str,
    by: str,
    hold: Callable[[ArrayLike], Array] = np.asarray,
    **options: Foreign,
) -> None:
    """A line for each value in the column `by`."""
    for index, name in enumerate(distinct(rows, by)):
        own = select(rows, **{by: name})
        look = {"label": name} | style(index, name) | options
        axes.plot(column(own, x), hold(column(own, y)), **look)


def doubling_axis(axes: Axes, label: str, ticks: Sequence[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(label)


def legend(figure: Figure, columns: int = 6) -> None:
    """One legend below all the panels."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        [*entries.values()], [*entries], loc="outside lower center", ncols=columns, frameon=False
    )


def error_colours() -> LogNorm:
    return LogNorm(1e-8, 1, clip=True)


def one_digit(x: float) -> str:
    digit, _, exponent = f"{x:.0e}".partition("e")
    return f"{digit}e{int(exponent)}" if int(exponent or 0) else digit


def heatmap(
    axes: Axes,
    values: ArrayLike,
    ticks: tuple[Sequence[str], Sequence[str]] | None,
    norm: Normalize,
    text: Callable[[float], str] | None,
) -> AxesImage:
    """Cell [row][column] is at x = column, y = row. A NaN leaves its cell blank."""
    cells = np.array(values, float)
    shown = np.clip(cells, norm.vmin, norm.vmax)
    image = axes.imshow(shown, cmap="cividis", norm=norm, aspect="auto", interpolation="none")
    if ticks:
        axes.set_xticks(range(len(ticks[0])), ticks[0])
        axes.set_yticks(range(len(ticks[1])), ticks[1])
    for y, x in np.argwhere(~np.isnan(cells)):
        if text:
            ink = "black" if norm(shown[y, x]) > 0.55 else "white"
            place: Keywords = {"ha": "center", "va": "center", "in_layout": False}
            axes.text(x, y, text(cells[y, x]), color=ink, fontsize=8, **place)
    return image
