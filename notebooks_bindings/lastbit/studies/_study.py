"""What every study returns, and how it is shown."""

import base64
import functools
import io
import json
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from html import escape
from typing import ParamSpec

import matplotlib.style
from matplotlib.figure import Figure

from lastbit._base.host import in_default_environment
from lastbit._base.tabular import Row, as_html, as_text

OPEN_ROWS, OPEN_COLUMNS = 12, 8  # only the first table starts unfolded, and only if it is no larger
MOST_ROWS = 250  # a longer one is only named
_VERDICTS = {"Safe": "#00704f", "Safe only alone": "#9a5b00", "Not safe": "#c01818"}


@dataclass(frozen=True, repr=False, eq=False)
class Study:
    """A finding, and the figures behind it.

    Attributes:
        title, method: Text for people.
        finding: A sentence, or a few on lines of their own, computed from the tables.
        settings: The seed, and what else decides the inputs.
        tables: Each is a list of dicts of plain values, as `pandas.DataFrame` takes it.
        name: That of the function in `lastbit.studies` that makes it.
        notes: The sentences of the finding that say what could not be judged.
    """

    title: str
    finding: str
    method: str
    settings: Row
    tables: dict[str, list[Row]]
    _plots: Mapping[str, Callable[[], Figure]] = field(default_factory=dict)
    name: str = field(default="", kw_only=True)
    notes: tuple[str, ...] = field(default=(), kw_only=True)

    def figures(self) -> dict[str, Figure]:
        """New matplotlib figures, by caption."""
        return {caption: draw() for caption, draw in self._plots.items()}

    def __repr__(self) -> str:
        parts = [self.title, "\n".join(textwrap.fill(x, 100) for x in self.finding.split("\n"))]
        for name, rows in self.tables.items():
            short = len(rows) <= 5 * OPEN_ROWS
            parts.append(as_text(rows) if short else f"tables[{name!r}] has {len(rows):,} rows.")
        parts.append(textwrap.shorten(f"Settings: {json.dumps(self.settings, default=str)}", 2000))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        with matplotlib.style.context("default"):  # the host's may need LaTeX, or hide a label
            figures = [_figure(caption, figure) for caption, figure in self.figures().items()]
        lines = self.finding.split("\n")
        shown = map(_line, lines) if len(lines) > 1 else [f"<b>{escape(self.finding)}</b>"]
        settings = (f"{key}: {json.dumps(x, default=str)}" for key, x in self.settings.items())
        source = f" of <code>lastbit.studies.{self.name}</code>" if self.name else ""
        parts = [
            f"<h2>{escape(self.title)}</h2>",
            '<p class="finding">' + "\n".join(shown) + "</p>",
            *figures,
            f'<p class="method">{escape(self.method)}</p>',
            *(_table(*table, i == 0) for i, table in enumerate(self.tables.items())),
            f'<details><summary>Settings{source}</summary><pre style="white-space:pre-wrap">'
            + "\n".join(map(escape, settings))
            + "</pre></details>",
        ]
        return "\n".join(parts)


Arguments = ParamSpec("Arguments")


def study(function: Callable[Arguments, Study]) -> Callable[Arguments, Study]:
    """Runs a study in the default floating-point environment, and gives its result its name."""

    @functools.wraps(function)
    def named(*args: Arguments.args, **keywords: Arguments.kwargs) -> Study:
        return replace(function(*args, **keywords), name=function.__name__)

    return in_default_environment(named)


def _line(text: str) -> str:
    """A verdict at its start stands out."""
    start, colon, rest = map(escape, text.partition(":"))
    if start in _VERDICTS:
        start = f'<b style="color:{_VERDICTS[start]}">{start}</b>'
    return f'<span style="display:block;margin:.5em 0">{start}{colon}{rest}</span>'


def _figure(caption: str, figure: Figure) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "lastbit", "svg.fonttype": "path"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return (
        f'<figure><div><img src="{source}" alt="{escape(caption)}" style="max-width:100%"></div>'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def _table(name: str, rows: list[Row], first: bool) -> str:
    summary = escape(f"Table \N{LEFT DOUBLE QUOTATION MARK}{name}\N{RIGHT DOUBLE QUOTATION MARK}")
    if len(rows) > MOST_ROWS:
        return f'<p class="method">{summary} has {len(rows):,} rows, which are in the data.</p>'
    state = " open" if first and 0 < len(rows) <= OPEN_ROWS and len(rows[0]) <= OPEN_COLUMNS else ""
    return (
        f"<details{state}><summary>{summary}</summary>"
        f'<div style="overflow-x:auto">{as_html(rows)}</div></details>'
    )
