"""Rows of figures as text and as HTML. Every cell is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TypeAlias

from .foreign import Foreign

Row: TypeAlias = dict[str, Foreign]
"""Plain values by column. A column whose name ends in "share" holds a fraction."""


def number(x: float) -> str:
    """Two significant digits, or all those before the point: 3.8e-3, 0.25, 1,200."""
    if not math.isfinite(x) or x == 0:
        return f"{x:g}"
    if 0.01 <= abs(x) < 1e6:
        return f"{x:,.0f}" if abs(x) >= 10 else f"{x:.2g}"
    digits, exponent = f"{x:.1e}".split("e")
    return f"{digits}e{int(exponent)}"


def percent(share: float) -> str:
    """Shows 0% and 100% only for none and for all."""
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}".replace(".0%", "%") if share >= 0.01 else f"{number(100 * share)}%"


def listed(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _cell(column: str, value: object) -> str:
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return percent(value) if column.endswith("share") else number(value)
    return f"{value:,}" if isinstance(value, int) else str(value)


def _grid(rows: Sequence[Mapping[str, object]]) -> tuple[list[list[str]], list[bool]]:
    """The header and the cells, and for each column whether it holds words."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[_cell(column, row.get(column)) for column in columns] for row in rows]
    words = [any(isinstance(row.get(column), str) for row in rows) for column in columns]
    return [[column.replace("_", " ") for column in columns], *cells], words


def as_text(rows: Sequence[Mapping[str, object]]) -> str:
    lines, words = _grid(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(f"{{:{'<' if w else '>'}{n}}}" for w, n in zip(words, widths, strict=True))
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def as_html(rows: Sequence[Mapping[str, object]]) -> str:
    (header, *lines), words = _grid(rows)

    def tr(tag: str, line: list[str]) -> str:
        cells = (
            f'<{tag} style="text-align:{"left" if left else "right"}">{escape(text)}</{tag}>'
            for text, left in zip(line, words, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "\n".join(tr("td", line) for line in lines)
    return f"<table><thead>{tr('th', header)}</thead><tbody>\n{body}\n</tbody></table>"
