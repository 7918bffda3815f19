"""The headline table as a study."""

from collections.abc import Sequence
from dataclasses import asdict

from lastbit._base import timing
from lastbit._base.tabular import listed, number
from lastbit._evidence import headline as _table

from ._study import Study


def headline() -> Study:
    """Parity with HF eager, error and time at Qwen3.5's shapes, on the GPU if there is one."""
    return of_rows(_table.measure())


def of_rows(rows: Sequence[_table.Row]) -> Study:
    apart = [row.op for row in rows if row.differing != 0]
    if apart:
        parity = f"lastbit's bits differ from HF eager's for {listed(apart)}"
    else:
        parity = f"all {sum(row.elements for row in rows):,} results have HF eager's Hopper bits"
    gains = [gain for row in rows if (gain := row.speed_up())]
    speed = (
        f", at {number(min(gains))} to {number(max(gains))} times eager's speed"
        if len(gains) == len(rows)
        else ""
    )
    return Study(
        "Parity, error and time",
        f"On this {rows[0].device}, {parity}{speed}.",
        "The shapes are Qwen3.5's. Eager's bits are those of a Hopper GPU, taken live or from a "
        "recording; where they differ from a recording, which is a hash, there is no count. The "
        "error is that of the first result, against the oracle. Eager is timed on the same device. "
        "A time is the median of three rounds, and its spread is the share by which the furthest "
        f"round is off. These inputs do not depend on the report's seed. {_table.untimed(rows)}",
        {"shapes": {row.op: row.shape for row in rows}, "largest_spread": timing.AGREEMENT},
        {"as printed": _table.cells(rows), "headline": list(map(asdict, rows))},
        name="headline",
    )
