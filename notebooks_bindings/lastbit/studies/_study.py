"""What every study returns, and how it is shown."""

import base64
import io
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from html import escape

import matplotlib.style
from matplotlib.figure import Figure

from lastbit._base.tabular import Row, as_html, as_text

OPEN_ROWS = 20  # only the first table starts unfolded, and only if it is no longer
MOST_ROWS = 250  # a longer one is only named


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """A finding, and the figures behind it."""

    title: str
    finding: str
    """A sentence, or a few on lines of their own, computed from the tables."""
    method: str
    settings: Row
    """The seed, and what else decides the inputs."""
    tables: dict[str, list[Row]]
    """Each is a list of dicts of plain values, as `pandas.DataFrame` takes it."""
    _plots: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)

    def figures(self) -> dict[str, Figure]:
        """New matplotlib figures, by caption."""
        return {caption: draw() for caption, draw in self._plots.items()}

    def __repr__(self) -> str:
        parts = [self.title, "\n".join(textwrap.fill(x, 100) for x in self.finding.split("\n"))]
        for name, rows in self.tables.items():
            short = len(rows) <= 3 * OPEN_ROWS
            parts.append(as_text(rows) if short else f"tables[{name!r}] has {len(rows):,} rows.")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        with matplotlib.style.context("default"):  # the host's may need LaTeX, or hide a label
            figures = [_figure(caption, figure) for caption, figure in self.figures().items()]
        finding = f"<strong>{escape(self.finding)}</strong>"
        parts = [
            f"<h2>{escape(self.title)}</h2>",
            f'<p class="finding" style="white-space:pre-line">{finding}</p>',
            *figures,
            f'<p class="method">{escape(self.method)}</p>',
            *(_table(*table, i == 0) for i, table in enumerate(self.tables.items())),
        ]
        return "\n".join(parts)


def _figure(caption: str, figure: Figure) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "lastbit", "svg.fonttype": "path"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return (
        f'<figure><img src="{source}" alt="{escape(caption)}" style="max-width:100%">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def _table(name: str, rows: list[Row], first: bool) -> str:
    summary = escape(f"Table \N{LEFT DOUBLE QUOTATION MARK}{name}\N{RIGHT DOUBLE QUOTATION MARK}")
    if len(rows) > MOST_ROWS:
        return f"<p>{summary} has {len(rows):,} rows: see <code>tables</code> in the data.</p>"
    state = " open" if first and len(rows) <= OPEN_ROWS else ""
    return (
        f"<details{state}><summary>{summary}</summary>"
        f'<div style="overflow-x:auto">{as_html(rows)}</div></details>'
    )
